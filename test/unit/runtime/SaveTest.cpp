// A save that is killed after any of its changes leaves one whole model in the folder.

#include "runtime/state/StagedSave.h"
#include "runtime/state/Weights.h"
#include "test/unit/runtime/PlanBuilder.h"

#include <fstream>
#include <sstream>

namespace fs = std::filesystem;

namespace hp {
namespace {

class Saves : public testing::Test {
protected:
  static constexpr std::array kNames = {"a", "b", "c"};

  Saves() {
    std::string pattern = fs::temp_directory_path() / "hp-test-XXXXXX";
    root = mkdtemp(pattern.data());
    for (const char *name : kNames)
      builder.parameter({name}, {1});
  }
  ~Saves() override { fs::remove_all(root); }

  static std::string textOf(const fs::path &file) {
    return (std::ostringstream() << std::ifstream(file).rdbuf()).str();
  }

  static size_t countFiles(const fs::path &folder) {
    return std::distance(fs::directory_iterator(folder), {});
  }

  /// Each weight's bytes, the config and the tokenizer are all `model`, which has four letters.
  void stage(StagedSave &save, const std::string &model, size_t files) const {
    WeightIndex index;
    for (size_t file = 0; file < files; ++file) {
      const std::string name = files == 1 ? kWeightsFile : shardFileName(file + 1, files);
      std::vector<TensorInfo> tensors;
      std::string bytes;
      for (size_t i = file; i < kNames.size(); i += files) {
        tensors.push_back({kNames[i], c10::kFloat, {1}});
        index[kNames[i]] = name;
        bytes += model;
      }
      std::ofstream(save.pathFor(name)) << safetensorsHeader(tensors) << bytes;
    }
    if (files > 1)
      save.addIndex(index, 12);
    fs::create_directory(root / model);
    for (const char *name : {kConfigFile, "tokenizer.json"})
      std::ofstream(root / model / name) << model;
    save.addModelFiles(root / model);
  }

  /// Whose weights a reader finds. Nothing else there may be another model's.
  std::string modelIn(const fs::path &folder) {
    std::set<std::string> models;
    const WeightFiles weights(folder, builder.load());
    for (const fs::path &file : weights.paths())
      if (file.extension() == ".safetensors")
        models.insert(textOf(file).substr(fs::file_size(file) - 4));
    if (fs::exists(folder / kConfigFile))
      models.insert({textOf(folder / kConfigFile), textOf(folder / "tokenizer.json")});
    return models.size() == 1 ? *models.begin() : "a mixture";
  }

  /// Saves over a copy of `before`, and shows `visit` the folder at each moment, from the one
  /// before the first change.
  void saveOver(const fs::path &before, const std::string &model, size_t files,
                const std::function<void(const fs::path &)> &visit) {
    const fs::path folder = root / (model + " é");
    fs::remove_all(folder);
    fs::copy(before, folder);
    const std::string earlier = modelIn(folder);
    {
      StagedSave save(folder);
      stage(save, model, files);
      EXPECT_EQ(modelIn(folder), earlier);
      visit(folder);
      for (const StagedSave::Change &change : save.changes()) {
        save.apply(change);
        EXPECT_THAT(modelIn(folder), testing::AnyOf(earlier, model)) << "after " << change.name;
        visit(folder);
      }
    }
    EXPECT_EQ(modelIn(folder), model);
    EXPECT_EQ(countFiles(folder), files == 1 ? 3 : files + 3);
  }

  fs::path saved(const std::string &model, size_t files) const {
    fs::remove_all(root / "first");
    StagedSave save(root / "first");
    stage(save, model, files);
    save.commit();
    return root / "first";
  }

  fs::path root;
  PlanBuilder builder;
};

TEST_F(Saves, EveryMomentShowsOneModel) {
  for (size_t before : {1, 2, 3})
    for (size_t after : {1, 2, 3}) {
      SCOPED_TRACE(testing::Message() << after << " files over " << before);
      saveOver(saved("old.", before), "new.", after, [](const fs::path &) {});
    }
}

TEST_F(Saves, TheNextSaveTidiesUpAfterAKilledOne) {
  saveOver(saved("old.", 2), "new.", 2,
           [&](const fs::path &killed) { saveOver(killed, "last", 2, [](const fs::path &) {}); });
}

TEST_F(Saves, OneThatIsAbandonedLeavesNothing) {
  const fs::path folder = saved("old.", 2);
  {
    StagedSave save(folder);
    stage(save, "new.", 3);
  }
  EXPECT_EQ(modelIn(folder), "old.");
  EXPECT_EQ(countFiles(folder), 5U);
}

} // namespace
} // namespace hp

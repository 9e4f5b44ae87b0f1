#include "runtime/state/Weights.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/comm/World.h"
#include "runtime/executor/Values.h"
#include "runtime/state/Shard.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <format>

namespace fs = std::filesystem;

namespace hp {
namespace {

std::vector<fs::path> filesIn(const fs::path &folder, std::initializer_list<const char *> globs) {
  std::vector<fs::path> files;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder)) {
    fs::path name = entry.path().filename();
    auto matches = [&](const char *glob) { return ::fnmatch(glob, name.c_str(), FNM_PERIOD) == 0; };
    if (entry.is_regular_file() && std::ranges::any_of(globs, matches))
      files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

std::vector<fs::path> weightFilesAt(const fs::path &path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored))
    return {path};
  if (fs::exists(path / kWeightsFile, ignored))
    return {path / kWeightsFile};
  std::vector<fs::path> files = filesIn(path, {"*.safetensors"});
  if (files.empty())
    throw Error(std::format("{} holds no .safetensors file; give a folder that hp-export or --save "
                            "wrote, with weights",
                            path.string()));
  return files;
}

/// Where the files hold the first of `names` that they hold at all.
std::vector<const StoredTensor *> findAny(const std::vector<std::string> &names,
                                          const std::vector<StoredTensors> &files) {
  std::vector<const StoredTensor *> found;
  for (const std::string &name : names) {
    for (const StoredTensors &file : files)
      if (auto entry = file.find(name); entry != file.end())
        found.push_back(&entry->second);
    if (!found.empty())
      break;
  }
  return found;
}

/// Assembles a file's data on rank 0, window by window. Each rank puts its bytes into a window of
/// zeros, so a sum of integers merges them and keeps every bit.
class MergedStream {
public:
  /// `file` is null on the other ranks.
  MergedStream(int64_t totalBytes, World &world, AtomicFile *file)
      : total(totalBytes), world(world), file(file),
        window(wordsFor(std::min(totalBytes, kWindowBytes))) {}

  /// Each call's `offset` lies beyond the bytes of the one before.
  void put(int64_t offset, const std::byte *data, int64_t bytes) {
    while (bytes > 0) {
      while (offset >= start + kWindowBytes)
        advance();
      int64_t now = std::min(bytes, start + kWindowBytes - offset);
      std::memcpy(reinterpret_cast<std::byte *>(window.data()) + (offset - start), data, now);
      offset += now;
      data += now;
      bytes -= now;
    }
  }

  void finish() {
    while (start < total)
      advance();
  }

private:
  static constexpr int64_t kWindowBytes = int64_t{4} << 20;
  static int64_t wordsFor(int64_t bytes) { return (bytes + 7) / 8; }

  void advance() {
    int64_t bytes = std::min(kWindowBytes, total - start);
    Communicator &all = world.everyone();
    all.wait(all.allReduce(window.data(), window.data(), wordsFor(bytes), c10::kLong,
                           Reduction::Sum, hostStream()),
             hostStream());
    if (file)
      file->write(window.data(), bytes);
    std::ranges::fill(window, 0);
    start += bytes;
  }

  int64_t total;
  World &world;
  AtomicFile *file;
  std::vector<int64_t> window;
  int64_t start = 0;
};

} // namespace

WeightFiles::WeightFiles(const fs::path &path, const LoadedPlan &plan)
    : filePaths(weightFilesAt(path)) {
  std::vector<StoredTensors> files(filePaths.size());
  std::ranges::transform(filePaths, files.begin(), openSafetensors);
  std::vector<std::string> flaws;
  for (const StateTensor &weight : weightsOf(plan, {})) {
    std::vector<const StoredTensor *> found = findAny(weight.names, files);
    if (found.empty())
      flaws.push_back(std::format("'{}' is missing; the plan needs {}",
                                  formatList(weight.names, "' or '"), weight.str()));
    else if (found.size() > 1)
      flaws.push_back(std::format("'{}' is in both {} and {}", found[0]->name,
                                  found[0]->file->path().string(),
                                  found[1]->file->path().string()));
    else if (found[0]->shape != weight.shape || !found[0]->convertsTo(weight.dtype))
      flaws.push_back(std::format("'{}' is {}, but the plan needs {}", found[0]->name,
                                  found[0]->str(), weight.str()));
    else
      sources.emplace(weight.name, *found[0]);
  }
  if (!flaws.empty())
    throw Error(std::format("the weights in {} do not fit the plan:\n  {}\n"
                            "use those that hp-export wrote for this model, or that --save wrote",
                            path.string(), formatList(flaws, "\n  ")));
}

void WeightFiles::load(const Values &values) const {
  for (const StateTensor &weight : weightsOf(values.plan(), values.coordinates())) {
    const StoredTensor &source = sources.at(weight.name);
    std::byte *data = weight.dataIn(values);
    forEachStretch(weight.placement, values.coordinates(), weight.held, [&](const Stretch &part) {
      source.read(part.whole, part.length, weight.dtype,
                  data + part.local * c10::elementSize(weight.dtype));
    });
  }
}

void saveWhole(std::vector<StateTensor> tensors, const Values &values, World &world,
               const fs::path &path) {
  // The format allows no padding, so only this order aligns every tensor.
  std::ranges::stable_sort(tensors, std::greater(), [](const StateTensor &tensor) {
    return c10::elementSize(tensor.dtype);
  });
  int64_t total = 0;
  for (const StateTensor &tensor : tensors)
    total += tensor.bytes();
  std::unique_ptr<AtomicFile> file;
  if (world.rank() == 0) {
    std::string header = safetensorsHeader({tensors.begin(), tensors.end()});
    file = std::make_unique<AtomicFile>(path);
    file->write(header.data(), header.size());
  }

  MergedStream stream(total, world, file.get());
  int64_t offset = 0;
  for (const StateTensor &tensor : tensors) {
    auto width = static_cast<int64_t>(c10::elementSize(tensor.dtype));
    const std::byte *data = tensor.dataIn(values);
    if (tensor.isFirstReplica)
      forEachStretch(tensor.placement, values.coordinates(), tensor.held, [&](const Stretch &part) {
        stream.put(offset + part.whole * width, data + part.local * width, part.length * width);
      });
    offset += tensor.bytes();
  }
  stream.finish();
  if (file)
    file->commit();
}

void copyModelFiles(const fs::path &from, const fs::path &to) {
  std::error_code ignored;
  if (!fs::is_directory(from, ignored) || fs::equivalent(from, to, ignored))
    return;
  for (const fs::path &file :
       filesIn(from, {"*config.json", "tokenizer*", "vocab.*", "merges.txt", "*.model",
                      "*.tiktoken", "*.spm", "special_tokens_map.json", "added_tokens.json",
                      "normalizer.json", "chat_template.*"}))
    copyAtomically(file, to / file.filename());
}

} // namespace hp

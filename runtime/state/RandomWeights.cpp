#include "runtime/state/RandomWeights.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/io/Json.h"
#include "runtime/state/WeightFolder.h"

#include <nlohmann/json.hpp>

#include <format>

namespace fs = std::filesystem;

namespace hp {
namespace {

constexpr int kRecipesVersion = 1;
constexpr uint64_t kMaxRecipesBytes = uint64_t{64} << 20;
/// The root, the weights, one of them, its steps, one of those, its region, and the strides.
constexpr int kMaxRecipesNesting = 7;

/// The entry of each weight, by its first name.
nlohmann::json readRecipes(const fs::path &folder) {
  const fs::path path = folder / kRecipesFile;
  if (std::error_code ignored; !fs::exists(path, ignored))
    throw Error(std::format("random weights need {}, which does not exist; give --weights a folder "
                            "from hp-export --no-weights",
                            path.string()));
  nlohmann::json root = readJson(path, kMaxRecipesBytes, kMaxRecipesNesting);
  if (root.contains("version") && root["version"] != kRecipesVersion)
    throw Error(std::format("{} has format version {}, but this release reads version {}; export "
                            "the model again",
                            path.string(), root["version"].dump(), kRecipesVersion));
  if (!root.contains("version") || !root["weights"].is_object())
    throw Error(std::format("{} is corrupt: it lacks a version or weights; export the model again",
                            path.string()));
  return std::move(root["weights"]);
}

} // namespace

RandomWeights::RandomWeights(const fs::path &folder, const LoadedPlan &plan, uint64_t seed) {
  nlohmann::json recipes = readRecipes(folder);
  filePaths.push_back(folder / kRecipesFile);
  StoredTensors values;
  if (std::error_code ignored; fs::exists(folder / kRecipeValuesFile, ignored))
    values = openSafetensors(filePaths.emplace_back(folder / kRecipeValuesFile));

  std::vector<std::string> misfits, refused;
  for (const StateInfo &weight : describeWeights(plan)) {
    auto found = recipes.find(weight.name);
    if (found == recipes.end()) {
      misfits.push_back(
          std::format("'{}' is missing; the plan needs {}", weight.name, weight.str()));
      continue;
    }
    try {
      if (found->at("shape") != nlohmann::json(weight.shape))
        misfits.push_back(std::format("'{}' has the shape {}, but the plan needs {}", weight.name,
                                      found->at("shape").dump(), weight.str()));
      else if (found->contains("refused"))
        refused.push_back(
            std::format("'{}': {}", weight.name, found->at("refused").get<std::string>()));
      else
        entries.emplace(weight.name,
                        Entry{weight, Recipe(found->at("steps"), weight, values, seed)});
    } catch (const std::exception &flaw) {
      throw Error(std::format("{} is corrupt at '{}': {}; export the model again",
                              filePaths.front().string(), weight.name, flaw.what()));
    }
    recipes.erase(found);
  }
  if (!misfits.empty())
    throw Error(std::format("{} does not fit the plan:\n  {}\nuse the export that the plan was "
                            "compiled from",
                            filePaths.front().string(), formatList(misfits, "\n  ")));
  if (!refused.empty())
    throw Error(std::format("the initialisation of the model in {} cannot be reproduced:\n  {}\n"
                            "change it, or export the model with its weights",
                            folder.string(), formatList(refused, "\n  ")));
  for (const auto &entry : recipes.items())
    unused.push_back(entry.key());
}

void RandomWeights::load(const std::vector<StateTensor> &weights) const {
  for (const StateTensor &weight : weights) {
    auto found = entries.find(weight.name);
    if (found == entries.end() || found->second.weight.str() != weight.str())
      throw Error(std::format("{} was opened for a plan without '{}' as {}; open it for this plan",
                              filePaths.front().string(), weight.name, weight.str()));
    weight.fill(std::bind_front(&Recipe::make, &found->second.recipe));
  }
}

} // namespace hp

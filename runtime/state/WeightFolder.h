// The files of a folder of weights, in the layout of transformers.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace hp {

/// All weights in one file. transformers prefers it to an index, and so do we.
inline constexpr const char *kWeightsFile = "model.safetensors";
inline constexpr const char *kWeightIndexFile = "model.safetensors.index.json";
inline constexpr const char *kConfigFile = "config.json";
/// What hp-export --no-weights writes in place of weights.
inline constexpr const char *kRecipesFile = "initial-weights.json";
inline constexpr const char *kRecipeValuesFile = "initial-values.safetensors";

inline constexpr int64_t kDefaultShardBytes = 5'000'000'000;

/// "model-00001-of-00003.safetensors"; `number` counts from 1.
std::string shardFileName(size_t number, size_t count);
bool isShardFileName(const std::string &name);

/// For each tensor, the name of the file beside the index that holds it.
using WeightIndex = std::map<std::string, std::string>;

/// Throws hp::Error, naming the file, if it is not sound or leads out of its folder.
WeightIndex readWeightIndex(const std::filesystem::path &path);
std::string formatWeightIndex(const WeightIndex &index, int64_t totalBytes);

/// The regular files whose names match one of `globs`, sorted. A glob must spell out a leading dot.
std::vector<std::filesystem::path> filesIn(const std::filesystem::path &folder,
                                           std::initializer_list<const char *> globs);
/// The config and the tokenizer, without which from_pretrained cannot open a folder. None if
/// `folder` is not one.
std::vector<std::filesystem::path> modelFilesIn(const std::filesystem::path &folder);

} // namespace hp

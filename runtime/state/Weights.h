// Weights on disk: finding them, reading a rank's shards, and writing whole tensors.

#pragma once

#include "runtime/state/State.h"

namespace hp {

/// The one file of a saved folder. transformers prefers it to any others there, and so do we.
inline constexpr const char *kWeightsFile = "model.safetensors";

class WeightFiles {
public:
  /// `path` is a safetensors file or a folder of them. Reads only their headers, and throws one
  /// hp::Error that lists the plan's weights that are missing or do not fit.
  WeightFiles(const std::filesystem::path &path, const LoadedPlan &plan);

  const std::vector<std::filesystem::path> &paths() const { return filePaths; }
  /// Of the tensors in the files that the plan has no use for.
  const std::vector<std::string> &unusedNames() const { return unused; }
  /// Reads this rank's shards, and nothing else.
  void load(const std::vector<StateTensor> &weights) const;

private:
  std::vector<std::filesystem::path> filePaths;
  /// By the weights' first names.
  StoredTensors sources;
  std::vector<std::string> unused;
};

/// The first member writes `tensors` whole, as one safetensors file. Collective. No rank holds more
/// than a few MiB beyond its own shards, and none returns before the file is there.
void saveWhole(std::vector<StateTensor> tensors, const dtensor::DeviceMesh &mesh,
               const std::filesystem::path &path);

/// Copies the config and the tokenizer, without which from_pretrained cannot open a folder.
/// Does nothing if `from` is not a folder.
void copyModelFiles(const std::filesystem::path &from, const std::filesystem::path &to);

} // namespace hp

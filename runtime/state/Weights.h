// Weights on disk: finding them, reading a rank's shards, and writing whole tensors.

#pragma once

#include "runtime/state/WeightFolder.h"
#include "runtime/state/WeightSource.h"

namespace hp {

class WeightFiles : public WeightSource {
public:
  /// `path` is a safetensors file, an index of such files, or a folder with either. Reads only the
  /// headers, and throws one hp::Error that lists the plan's weights that are missing or do not
  /// fit.
  WeightFiles(const std::filesystem::path &path, const LoadedPlan &plan);

  /// Reads this rank's shards, and nothing else.
  void load(const std::vector<StateTensor> &weights) const override;

private:
  /// By the weights' first names.
  StoredTensors sources;
};

/// The first member writes `tensors` whole, as one safetensors file. Collective. No rank holds more
/// than a few MiB beyond its own shards, and none returns before the file is there.
void saveWhole(std::vector<StateTensor> tensors, const dtensor::DeviceMesh &mesh,
               const std::filesystem::path &path);

} // namespace hp

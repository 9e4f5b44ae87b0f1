// Where a model's first weights come from.

#pragma once

#include "runtime/state/State.h"

namespace hp {

class WeightSource {
public:
  virtual ~WeightSource() = default;

  /// The files that it reads.
  const std::vector<std::filesystem::path> &paths() const { return filePaths; }
  /// Of the tensors in them that the plan has no use for.
  const std::vector<std::string> &unusedNames() const { return unused; }
  /// Fills this rank's shards, and holds little else in memory.
  virtual void load(const std::vector<StateTensor> &weights) const = 0;

protected:
  std::vector<std::filesystem::path> filePaths;
  std::vector<std::string> unused;
};

} // namespace hp

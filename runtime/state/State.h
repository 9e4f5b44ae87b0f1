// The named tensors that outlive a step, as one rank holds them.

#pragma once

#include "runtime/io/Safetensors.h"
#include "runtime/plan/LoadedPlan.h"

namespace hp {

class Values;

/// Its TensorInfo describes the whole tensor, under its first name.
struct StateTensor : TensorInfo {
  /// Several if it is tied.
  std::vector<std::string> names;
  Placement placement;
  /// The elements of the local tensor that this rank stores.
  Run held;
  /// They lie `offset` elements into the plan's value `value`.
  uint32_t value = 0;
  int64_t offset = 0;
  /// Whether this rank is the first of those that store the same elements.
  bool isFirstReplica = true;

  std::byte *dataIn(const Values &values) const;
};

/// The parameters and the persistent buffers. All ranks list them in one order.
std::vector<StateTensor> weightsOf(const LoadedPlan &plan, const Coordinates &at);
/// The gradients of the trained parameters, which are valid between steps.
std::vector<StateTensor> gradientsOf(const LoadedPlan &plan, const Coordinates &at);

} // namespace hp

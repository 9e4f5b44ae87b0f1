// A batch of DTensors as the source of a plan's inputs.

#pragma once

#include "runtime/dtensor/DTensor.h"
#include "runtime/executor/InputSource.h"
#include "runtime/plan/LoadedPlan.h"

namespace hp::dtensor {

/// One global batch, by the names of the inputs.
using Batch = std::map<std::string, DTensor, std::less<>>;

/// What a plan asks of a DTensor.
struct TensorType {
  c10::ScalarType dtype = c10::kFloat;
  Layout layout;

  /// Says how `given`, called `name`, is not of this type on `mesh`, if it is not.
  std::optional<std::string> mismatch(const std::string &name, const DTensor &given,
                                      const DeviceMesh &mesh) const;
  /// As DTensor::str.
  std::string str(const DeviceMesh &mesh) const;
};

/// An input as a rank sees it over a whole step, all micro-batches together.
struct PlanInput {
  std::string name;
  /// Of the layouts in which the plan reads it, the one with the smallest shards.
  TensorType type;
  /// All of those layouts. Empty if the plan never reads it.
  std::vector<Layout> reads;
};

/// In the plan's order.
std::vector<PlanInput> inputsOf(const LoadedPlan &plan);

class BatchSource final : public InputSource {
public:
  /// Collective. If any rank's batch does not fit, all throw one hp::Error that lists the flaws.
  /// It redistributes now, so that no collective of its own comes between the plan's.
  BatchSource(const Batch &batch, const std::vector<PlanInput> &inputs, const DeviceMesh &mesh);

  void read(size_t input, int64_t step, const Layout &layout, const Coordinates &at,
            void *into) const override;

private:
  struct Version {
    Layout layout;
    at::Tensor local;
  };
  /// For each input, one for each of its `reads`.
  std::vector<std::vector<Version>> versions;
};

} // namespace hp::dtensor

// Runs one step of a redistribution on a rank's local tensors.

#pragma once

#include "ir/placement/Redistribution.h"
#include "runtime/comm/Communicator.h"

#include <ATen/core/Tensor.h>

namespace hp {

/// Works out what to copy and send once, so that running the step allocates nothing.
class Redistributor {
public:
  /// For the rank at `at`. `step` must pass its `check`. `group` is the ranks along its axes, in
  /// their row-major order; a local step needs none.
  Redistributor(const Step &step, Coordinates at, Communicator *group);
  ~Redistributor();
  Redistributor(Redistributor &&) noexcept;
  Redistributor &operator=(Redistributor &&) noexcept;

  /// `source` and `result` have this rank's local shapes under the step's placements, in
  /// micro-batch `microbatch`. `scratch` has room for the step's `scratchElements`.
  ///
  /// A local step takes any layouts and ends at once. Any other takes row-major tensors, and they
  /// and `scratch` belong to it until `wait` returns. An all-reduce's may be the same memory, and
  /// a direct all-gather's source may already lie in its place in the result. `stream` is the
  /// compute stream of the tensors' device.
  void start(const at::Tensor &source, const at::Tensor &result, void *scratch,
             int64_t microbatch = 0, c10::Stream stream = hostStream());
  /// Completes the result. Does nothing if no step is under way.
  void wait(c10::Stream stream = hostStream());

private:
  struct State;
  std::unique_ptr<State> state;
};

} // namespace hp

// One of a plan's kernels for a GPU, which CUDA's driver has compiled from its PTX.
//
// The driver's library is opened when the first is made, so a program needs none to start.

#pragma once

#include "runtime/plan/Plan_generated.h"

#include <span>

namespace hp {

class PtxKernel {
public:
  /// For this thread's GPU, on which libtorch must have worked already. Throws hp::Error if there
  /// is no driver, or it refuses the PTX. `table` must outlive it.
  explicit PtxKernel(const plan::KernelT &table);

  /// Enqueues it on a cudaStream_t, and does not wait.
  void launch(std::span<void *const> addresses, void *stream) const;

private:
  const plan::KernelT *table;
  void *function = nullptr;
};

} // namespace hp

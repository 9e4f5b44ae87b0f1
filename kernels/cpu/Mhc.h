// The vectorised mHC kernels, for bfloat16 and float32 streams. kernels/mhc/Reference.h defines
// what they compute. They cut their work into tasks by its shape alone, so they give the same bits
// on any number of threads.

#pragma once

#include "kernels/mhc/Boundary.h"

#include <functional>

namespace hp::kernels::cpu {

/// What the caller lends to a kernel.
class Resources {
public:
  virtual ~Resources() = default;
  /// Uninitialised memory, aligned to 64 bytes, that lasts until the kernel returns. A kernel asks
  /// once.
  virtual float *workspace(int64_t count) = 0;
  /// Calls `task` with each index below `count`, on any threads and in any order.
  virtual void forEach(int64_t count, const std::function<void(int64_t)> &task) = 0;
};

void run(const mhc::Forward<float> &call, Resources &resources);
void run(const mhc::Backward<float> &call, Resources &resources);
void run(const mhc::Collapse<float> &call, Resources &resources);
void run(const mhc::CollapseBackward<float> &call, Resources &resources);

} // namespace hp::kernels::cpu

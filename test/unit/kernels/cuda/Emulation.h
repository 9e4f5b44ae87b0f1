// The GPU on which HPEmulatedCudaKernels runs. A launch works on host memory, and has finished when
// it returns. If one of the kernel's expectations fails, it throws std::runtime_error.

#pragma once

#include "kernels/cuda/Device.h"

#include <functional>

namespace hp::kernels::cuda {

/// It has few processors, so that even in a small test a block takes several turns.
inline Device emulatedDevice{.processors = 2, .sharedBytes = size_t{227} * 1024};

/// If set, the launching thread calls it before each kernel.
inline std::function<void(void *stream)> onLaunch;

} // namespace hp::kernels::cuda

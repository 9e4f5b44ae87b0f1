// How the ops hand tensors to the kernels of cuda/.

#pragma once

#include "kernels/cuda/Kernels.h"

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

namespace hp::kernels {

inline bool takesCudaKernels(const at::Tensor &tensor) {
  return tensor.is_cuda() && tensor.numel() > 0 &&
         (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16);
}

/// The version of an op that serves a tensor of this device and dtype.
template <typename Kernel>
Kernel *kernelFor(const at::Tensor &tensor, Kernel *vector, Kernel *gpu, Kernel *reference) {
  if (tensor.is_cpu() && tensor.scalar_type() == at::kFloat)
    return vector;
  return takesCudaKernels(tensor) ? gpu : reference;
}

inline cuda::Element elementOf(const at::Tensor &tensor) {
  return tensor.scalar_type() == at::kFloat ? cuda::Element::Float32 : cuda::Element::BFloat16;
}

/// A row runs along the last dimension.
inline cuda::Rows rowsOf(const at::Tensor &dense) {
  const int64_t width = dense.dim() > 0 ? dense.size(-1) : 1;
  return {dense.const_data_ptr(), elementOf(dense), dense.numel() / width, width};
}

/// Calls `work(stream)` with the tensor's GPU as the current one. All calls into cuda/ go through
/// here, so a build without nvcc needs none of its symbols.
template <typename Work>
void onGpuOf(const at::Tensor &tensor, const Work &work) {
#ifdef HP_WITH_CUDA
  c10::DeviceGuard guard(tensor.device());
  work(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(tensor.device()).native_handle());
#else
  TORCH_CHECK(false, "a tensor is on ", tensor.device(),
              ", but this build has no CUDA kernels. Build again with nvcc on PATH");
#endif
}

} // namespace hp::kernels

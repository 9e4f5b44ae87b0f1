// What the runtime asks of the device that a rank computes on, the CPU or a GPU.
//
// It reaches a GPU only through libtorch's device-neutral interfaces, so it builds against any
// libtorch, and needs no CUDA header.

#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Stream.h>
#include <c10/util/OptionalArrayRef.h>

namespace at {
class Tensor;
} // namespace at

namespace hp {

/// It starts the driver, which does not survive a fork. So do all functions here, given a GPU.
int64_t countGpus();
/// Throws hp::Error unless each of that many ranks on this machine can have a GPU.
void requireGpus(int64_t ranks);
/// Makes it this thread's GPU.
c10::Device claimGpu(int64_t index);

/// The one stream of the CPU.
inline c10::Stream hostStream() {
  return c10::Stream(c10::Stream::DEFAULT, c10::Device(c10::kCPU));
}
/// The stream on which libtorch's ops run.
c10::Stream computeStream(c10::Device device);
/// A GPU's stream for work beside that. Its kernels get free processors first.
c10::Stream sideStream(c10::Device gpu);

/// The most that libtorch has taken of a GPU's memory. CUDA's and NCCL's own is not counted.
int64_t peakBytesOn(c10::Device gpu);

/// A tensor over memory that it does not own, and that cannot grow. Row-major without `strides`.
at::Tensor tensorAt(const void *data, c10::Device device, c10::ScalarType dtype,
                    c10::IntArrayRef shape, c10::OptionalIntArrayRef strides = {});
/// The ranges may overlap. On a GPU, these two run on the compute stream.
void copyBytes(void *to, const void *from, int64_t bytes, c10::Device device);
void fillBytes(void *data, uint8_t value, int64_t bytes, c10::Device device);

} // namespace hp

#include "runtime/device/Device.h"

#include "runtime/Error.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>
#include <format>

namespace hp {
namespace {

c10::impl::VirtualGuardImpl cuda() { return {c10::kCUDA}; }

} // namespace

int64_t countGpus() { return c10::impl::hasDeviceGuardImpl(c10::kCUDA) ? cuda().deviceCount() : 0; }

void requireGpus(int64_t ranks) {
  constexpr const char *kOnCpus = "or compile the plan with --target cpu";
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA))
    throw Error(std::format("the plan is for GPUs, but this program's libtorch has no CUDA; build "
                            "it against a CUDA build of PyTorch, {}",
                            kOnCpus));
  int64_t gpus = countGpus();
  if (gpus == 0)
    throw Error(std::format("the plan is for GPUs, but this machine shows none; check nvidia-smi "
                            "and CUDA_VISIBLE_DEVICES, {}",
                            kOnCpus));
  if (gpus < ranks)
    throw Error(std::format("{} ranks on this machine need a GPU each, but it shows {}; start the "
                            "job on more machines, or compile the plan with a smaller --mesh",
                            ranks, gpus));
}

c10::Device claimGpu(int64_t index) {
  c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  cuda().setDevice(gpu);
  return gpu;
}

c10::Stream computeStream(c10::Device device) {
  return device.is_cpu() ? hostStream() : cuda().getStream(device);
}

c10::Stream sideStream(c10::Device gpu) { return cuda().getNewStream(gpu, /*priority=*/-1); }

int64_t peakBytesOn(c10::Device gpu) {
  constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  auto statistics = c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(gpu.index());
  return statistics.reserved_bytes[kAllPools].peak;
}

at::Tensor tensorAt(const void *data, c10::Device device, c10::ScalarType dtype,
                    c10::IntArrayRef shape, c10::OptionalIntArrayRef strides) {
  return at::for_blob(const_cast<void *>(data), shape)
      .strides(strides)
      .options(at::TensorOptions(dtype).device(device))
      .target_device(device)
      .make_tensor();
}

void copyBytes(void *to, const void *from, int64_t bytes, c10::Device device) {
  if (bytes == 0 || to == from)
    return;
  if (device.is_cpu()) {
    std::memmove(to, from, bytes);
    return;
  }
  at::Tensor source = tensorAt(from, device, c10::kByte, {bytes});
  bool overlaps =
      std::abs(reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from)) < bytes;
  tensorAt(to, device, c10::kByte, {bytes}).copy_(overlaps ? source.clone() : source);
}

void fillBytes(void *data, uint8_t value, int64_t bytes, c10::Device device) {
  if (bytes == 0)
    return;
  if (device.is_cpu())
    std::memset(data, value, bytes);
  else
    tensorAt(data, device, c10::kByte, {bytes}).fill_(value);
}

} // namespace hp

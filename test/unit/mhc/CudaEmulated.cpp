#include "test/unit/kernels/cuda/Emulation.h"
#include "test/unit/mhc/CudaTestGpu.h"

#include <cstring>
#include <new>

namespace hp::kernels::mhc::cuda {

static constexpr std::align_val_t kAlignment{256};

std::vector<std::string> gpuNames() { return {"EmulatedSm80", "EmulatedSm90"}; }

/// They have their shared memory, but few processors, so that in a small test a block takes many
/// tiles.
std::string selectGpu(const std::string &name) {
  using kernels::cuda::Device, kernels::cuda::emulatedDevice;
  constexpr size_t kKibibyte = 1024;
  emulatedDevice = name == "EmulatedSm80" ? Device{7, 163 * kKibibyte} : Device{2, 227 * kKibibyte};
  return "";
}

char *allocateOnGpu(size_t bytes) { return static_cast<char *>(operator new(bytes, kAlignment)); }
void freeOnGpu(char *memory) { operator delete(memory, kAlignment); }
void copyBytes(void *to, const void *from, size_t bytes) { std::memcpy(to, from, bytes); }

} // namespace hp::kernels::mhc::cuda

#include "test/unit/mhc/CudaTestGpu.h"

#include <cuda_runtime_api.h>

#include <stdexcept>

namespace hp::kernels::mhc::cuda {

static void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(cudaGetErrorString(status));
}

std::vector<std::string> gpuNames() { return {"Gpu"}; }

std::string selectGpu(const std::string &name) {
  int major = 0;
  if (cudaError_t status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0))
    return std::string("there is no GPU: ") + cudaGetErrorString(status);
  return major >= 8 ? "" : "the GPU is older than sm_80";
}

char *allocateOnGpu(size_t bytes) {
  void *memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return static_cast<char *>(memory);
}

void freeOnGpu(char *memory) { cudaFree(memory); }

void copyBytes(void *to, const void *from, size_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

} // namespace hp::kernels::mhc::cuda

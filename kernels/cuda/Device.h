// All that the kernels ask of a GPU. Under nvcc each function is an instruction or two. Under any
// other compiler they are only declared, and the tests define them by emulation, so the kernels
// must not reach past this file to CUDA.

#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cassert>
#include <stdexcept>
#include <string>
#define HP_KERNEL(threads, blocksPerProcessor)                                                     \
  __global__ __launch_bounds__(threads, blocksPerProcessor)
#define HP_DEVICE __device__ __forceinline__
#define HP_HOST_DEVICE __host__ __device__
#define HP_PRAGMA(text) _Pragma(#text)
#define HP_UNROLL HP_PRAGMA(unroll)
#define HP_UNROLL_BY(count) HP_PRAGMA(unroll(count))
#else
#include <functional>
#define HP_KERNEL(threads, blocksPerProcessor)
#define HP_DEVICE inline
#define HP_HOST_DEVICE
#define HP_UNROLL
#define HP_UNROLL_BY(count)
#endif

namespace hp::kernels::cuda {

inline constexpr int kLanes = 32;
inline constexpr float kLog2OfE = 1.442695041F;

HP_HOST_DEVICE constexpr int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Device {
  int processors;
  /// The most that one block may ask for.
  size_t sharedBytes;
};

struct Grid {
  int64_t blocks;
  int threads;
  size_t sharedBytes = 0;
  /// The second dimension: there are `blocks` in each layer.
  int64_t layers = 1;
};

#ifndef __CUDACC__

Device currentDevice();
void emulate(const Grid &grid, void *stream, const std::function<void()> &thread);
template <typename Arguments>
void launch(void (*kernel)(Arguments), const Grid &grid, void *stream, const Arguments &arguments) {
  emulate(grid, stream, [&] { kernel(arguments); });
}

int threadIndex();
int threadsOfBlock();
int64_t blockIndex();
int64_t layerIndex();
char *sharedMemory();
void syncBlock();

/// Unless `condition` holds, fails the stream with a message, which must be a literal.
void expect(bool condition, const char *complaint);

/// Starts to copy 4 or 16 bytes from global to shared memory. If `valid` is false it writes zeros
/// and reads nothing.
template <int Bytes>
void copyAsync(void *to, const void *from, bool valid);
/// Closes a group of this thread's copies, which may be empty.
void commitCopies();
void awaitCopies(int pendingGroups);
/// Waits until at most the latest `PendingGroups` groups are unfinished.
template <int PendingGroups>
void awaitCopies() {
  awaitCopies(PendingGroups);
}

/// Rounds both to the nearest bfloat16. `first` takes the low half.
uint32_t roundToBFloat16(float first, float second);
/// To two units in the last place.
float quickDivide(float dividend, float divisor);
/// Through a power of two, so the error grows with the exponent. Subnormal results become zero.
float quickExp(float exponent);
float floatFromBits(uint32_t bits);
uint32_t bitsOfFloat(float value);

// The whole warp calls the rest together. In a fragment, lane l holds row l / 4 and columns
// 2 (l % 4) and the next of an 8 x 8 matrix: as two bfloat16 in a word, or as two floats.

float shuffleXor(float value, int laneMask);
uint32_t transpose(uint32_t fragment);
/// c[0..1] += a0 b' and c[2..3] += a1 b', on tensor cores.
void multiplyAdd(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b);

#else

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("a kernel could not start. CUDA reports: ") +
                             cudaGetErrorString(status));
}

inline Device currentDevice() {
  int device = 0, processors = 0, sharedBytes = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&sharedBytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return {processors, size_t(sharedBytes)};
}

template <typename Arguments>
void launch(void (*kernel)(Arguments), const Grid &grid, void *stream, const Arguments &arguments) {
  // The limit is the kernel's and not the launch's, so all threads of the host must agree on it.
  constexpr size_t kDefaultLimit = 48 * 1024;
  if (grid.sharedBytes > kDefaultLimit)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               int(currentDevice().sharedBytes)));
  cudaLaunchConfig_t config{dim3(grid.blocks, grid.layers), dim3(grid.threads), grid.sharedBytes,
                            cudaStream_t(stream)};
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

HP_DEVICE int threadIndex() { return threadIdx.x; }
HP_DEVICE int threadsOfBlock() { return blockDim.x; }
HP_DEVICE int64_t blockIndex() { return blockIdx.x; }
HP_DEVICE int64_t layerIndex() { return blockIdx.y; }
HP_DEVICE char *sharedMemory() {
  extern __shared__ __align__(128) char shared[];
  return shared;
}
HP_DEVICE void syncBlock() { __syncthreads(); }

HP_DEVICE void expect(bool condition, const char *complaint) {
  if (!condition)
    __assert_fail(complaint, __FILE__, __LINE__, "a kernel");
}

template <int Bytes>
HP_DEVICE void copyAsync(void *to, const void *from, bool valid) {
  auto address = uint32_t(__cvta_generic_to_shared(to));
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from),
                 "r"(valid ? 4 : 0)
                 : "memory");
}
HP_DEVICE void commitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PendingGroups>
HP_DEVICE void awaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PendingGroups) : "memory");
}

HP_DEVICE uint32_t roundToBFloat16(float first, float second) {
  uint32_t both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  return both;
}
HP_DEVICE float quickDivide(float dividend, float divisor) { return __fdividef(dividend, divisor); }
HP_DEVICE float quickExp(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent * kLog2OfE));
  return power;
}
HP_DEVICE float floatFromBits(uint32_t bits) { return __uint_as_float(bits); }
HP_DEVICE uint32_t bitsOfFloat(float value) { return __float_as_uint(value); }

HP_DEVICE float shuffleXor(float value, int laneMask) {
  return __shfl_xor_sync(~0U, value, laneMask);
}
HP_DEVICE uint32_t transpose(uint32_t fragment) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(fragment));
  return result;
}
HP_DEVICE void multiplyAdd(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 "
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}

#endif

HP_DEVICE int laneIndex() { return int(unsigned(threadIndex()) % kLanes); }
HP_DEVICE int warpIndex() { return int(unsigned(threadIndex()) / kLanes); }

HP_DEVICE double shuffleXor(double value, int laneMask) {
  float halves[2];
  memcpy(halves, &value, sizeof value);
  halves[0] = shuffleXor(halves[0], laneMask);
  halves[1] = shuffleXor(halves[1], laneMask);
  memcpy(&value, halves, sizeof value);
  return value;
}

HP_DEVICE float readLane(float value, int lane) { return shuffleXor(value, lane ^ laneIndex()); }

/// Gives each lane the sum over the lanes that differ from it by any combination of the masks.
template <int... Masks>
HP_DEVICE float sumOverLanes(float value) {
  ((value += shuffleXor(value, Masks)), ...);
  return value;
}
HP_DEVICE float sumOverWarp(float value) { return sumOverLanes<1, 2, 4, 8, 16>(value); }

} // namespace hp::kernels::cuda

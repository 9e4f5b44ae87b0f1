// Kernels in which the threads of a block share one row.

#pragma once

#include "kernels/cuda/Packs.h"

#include <algorithm>

namespace hp::kernels::cuda {

/// With the second number, a thread has 64 registers.
inline constexpr int kMostThreads = 512, kThreadsOfProcessor = 1024;
#define HP_ROW_KERNEL HP_KERNEL(kMostThreads, kThreadsOfProcessor / kMostThreads)

/// The start of shared memory belongs to reduceOverBlock.
inline constexpr size_t kReductionBytes = kMostThreads / kLanes * sizeof(double);

/// Whole warps, of which each thread gets about `packsEach` packs of a row.
template <typename T>
int threadsFor(int64_t elements, int packsEach) {
  int64_t warps = divideUp(Packs<T>{elements}.count(), int64_t{packsEach} * kLanes);
  return int(std::min<int64_t>(warps * kLanes, kMostThreads));
}

/// Calls `use(span, fetch(span))` for each of this thread's packs. `Batch` fetches are in flight
/// before the first use.
template <int Batch, typename T, typename Fetch, typename Use>
HP_DEVICE void forEachPack(const Packs<T> &packs, Fetch fetch, Use use) {
  const int stride = threadsOfBlock();
  HP_UNROLL_BY(1)
  for (int64_t index = threadIndex(); index < packs.count(); index += int64_t{Batch} * stride) {
    decltype(fetch(Span{})) fetched[Batch];
    HP_UNROLL
    for (int64_t i = 0; i < Batch; ++i)
      fetched[i] = fetch(packs[index + i * stride]);
    HP_UNROLL
    for (int64_t i = 0; i < Batch; ++i)
      if (Span span = packs[index + i * stride]; span.count > 0)
        use(span, fetched[i]);
  }
}

/// Gives every thread the combination of all threads' values, in an order that is always the same.
template <typename Value, typename Combine>
HP_DEVICE Value reduceOverBlock(Value value, Combine combine) {
  HP_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2)
    value = combine(value, shuffleXor(value, mask));
  auto *ofWarps = reinterpret_cast<Value *>(sharedMemory());
  if (laneIndex() == 0)
    ofWarps[warpIndex()] = value;
  syncBlock();
  value = ofWarps[0];
  HP_UNROLL_BY(1)
  for (int warp = 1; warp < threadsOfBlock() / kLanes; ++warp)
    value = combine(value, ofWarps[warp]);
  syncBlock();
  return value;
}

template <typename Value>
HP_DEVICE Value sumOverBlock(Value value) {
  return reduceOverBlock(value, [](Value a, Value b) { return a + b; });
}

} // namespace hp::kernels::cuda

#pragma once

#include <cstdint>

namespace hp::plan {

/// Buffers in the arena, and members in a bucket, start at multiples of this many bytes.
inline constexpr int64_t kAlignment = 64;
/// What the compiler chooses for a GPU, whose kernels are fastest at addresses like cudaMalloc's.
inline constexpr int64_t kGpuAlignment = 256;

} // namespace hp::plan

#pragma once

#include <cstdint>

namespace hp::plan {

/// Buffers in the arena, and members in a bucket, start at multiples of this many bytes.
inline constexpr int64_t kAlignment = 64;

} // namespace hp::plan

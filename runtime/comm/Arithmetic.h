// The arithmetic of reductions, on raw CPU memory.

#pragma once

#include "ir/placement/Placement.h"

#include <c10/core/ScalarType.h>

#include <span>

namespace hp {

/// Throws hp::Error if `reduction` means nothing for `dtype`.
void requireReducible(c10::ScalarType dtype, Reduction reduction);

/// Reduces two or more arrays of `count` elements, from the first to the last. `result` may be one
/// of them. 16-bit floats are summed in float32 and rounded once, and a NaN wins over any number.
void reduceTerms(std::span<const std::byte *const> terms, std::byte *result, int64_t count,
                 c10::ScalarType dtype, Reduction reduction);

/// Writes one element that leaves a sum, a maximum or a minimum as it is. For an average it is 0.
void writeIdentity(std::byte *element, c10::ScalarType dtype, Reduction reduction);

} // namespace hp

// Checks that bytes are a FlatBuffer of the plan's schema, and one that is safe to unpack.

#pragma once

#include <cstdint>
#include <span>

namespace hp::plan {

/// Relies on no other field, so that it also works for a plan of a later version. Throws
/// std::invalid_argument if there is no root table.
uint32_t versionOf(std::span<const uint8_t> bytes);

/// Throws std::invalid_argument at the first flaw.
void checkStructure(std::span<const uint8_t> bytes);

} // namespace hp::plan

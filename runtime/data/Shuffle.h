// A seeded permutation that is computed index by index, so that it takes no memory.

#pragma once

#include <cstdint>

namespace hp {

/// The sample that comes at `index`, among `count`, in epoch `epoch`.
int64_t shuffledIndex(int64_t index, int64_t count, int64_t seed, int64_t epoch);

} // namespace hp

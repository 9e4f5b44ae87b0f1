// Checks what ranks do together.

#pragma once

#include "passes/verify/Program.h"

namespace hp::verify {

/// Throws a Fault unless all ends of each group and link start the same operations in the same
/// order, and every rank reaches the end of its step: in a CUDA plan, even if starts block. `ranks`
/// are sorted by number: either all, or the first of each stage.
void checkCommunication(const std::vector<Rank> &ranks);

} // namespace hp::verify

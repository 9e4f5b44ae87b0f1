// Checks what one rank does to its memory.

#pragma once

#include "passes/verify/Program.h"

namespace hp::verify {

/// Throws a Fault if the rank disturbs a buffer that is in flight, or reads bytes that were last
/// written for another frame or micro-batch. How values share the arena itself, or one frame, is
/// left to the check of the memory plan.
void checkBuffers(const Rank &rank);

} // namespace hp::verify

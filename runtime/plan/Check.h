// Checks what the FlatBuffers verifier cannot know: indices, sizes and the arena's bounds.

#pragma once

namespace hp {

class LoadedPlan;

/// Throws std::invalid_argument at the first flaw. Ops and their arguments are left to the
/// executor, which has their schemas.
void checkPlan(const LoadedPlan &plan);

} // namespace hp

// Checks what the FlatBuffers verifier cannot know: indices, sizes and the arena's bounds.

#pragma once

namespace hp {

class LoadedPlan;

/// Throws std::invalid_argument at the first flaw. Ops' schemas are left to checkCalls.
void checkPlan(const LoadedPlan &plan);

} // namespace hp

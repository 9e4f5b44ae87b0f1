// FSDP units: the parameters that are gathered, and whose gradients are reduced, together.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hp {

struct UnitMember {
  /// "layers.2.mlp.up.weight"
  std::string name;
  int64_t bytes = 0;
};

/// Names the unit of each parameter. They come in the order of their first use.
///
/// Each repeated block is a unit. Blocks are sibling modules whose names differ in a final number,
/// and that have at least half of their parameters' names in common with another such sibling. The
/// outermost count, so the experts of a layer stay with it. The other parameters form a unit for
/// each stretch between two blocks, and a new one whenever `looseBytes` would be exceeded.
std::vector<std::string> findUnits(const std::vector<UnitMember> &parameters, int64_t looseBytes);

} // namespace hp

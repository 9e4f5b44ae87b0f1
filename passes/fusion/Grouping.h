// Decides which ops of a block run together, and when.

#pragma once

#include "passes/fusion/Group.h"

namespace hp::fusion {

struct PlacedGroup {
  Group group;
  /// The call in whose place the group runs: after all that it reads, and before all its readers.
  mlir::Operation *anchor = nullptr;
  Kernel kernel;
};

/// Groups of two calls or more. It changes nothing.
std::vector<PlacedGroup> findGroups(mlir::Block &block, const Layouts &layouts);

} // namespace hp::fusion

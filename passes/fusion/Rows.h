// Calls that reduce rows, spelled out as formulas, sums and maxima.

#pragma once

#include "passes/fusion/Calls.h"
#include "passes/fusion/Kernel.h"

namespace hp::fusion {

/// The node of one result of a call, given those of its operands. As in ATen, it is computed in
/// float32 and rounded once.
unsigned appendRowCall(mlir::OpResult result, RowCall kind, llvm::ArrayRef<unsigned> operands,
                       int64_t length, std::vector<Node> &nodes);

} // namespace hp::fusion

// Calls that run together, and the kernel that computes them.

#pragma once

#include "passes/fusion/Kernel.h"
#include "passes/memory/Layouts.h"

namespace hp::fusion {

struct Group {
  /// In order, and without the views between them.
  llvm::SmallVector<mlir::Operation *> calls;
  /// What they read of other ops, and what other ops read of them.
  llvm::SmallVector<mlir::Value> operands, results;

  /// In terms of the values in its region.
  static Group of(FusedOp op);
};

/// Nothing if no kernel can compute the group, or only by repeating much of its work.
std::optional<Kernel> describe(const Group &group, const Layouts &layouts);

/// Pairs of a result and an operand that it may lie over, in the kernel and in the calls alike.
llvm::SmallVector<int64_t> overwritesOf(const Group &group, const Kernel &kernel,
                                        const Layouts &layouts);

} // namespace hp::fusion

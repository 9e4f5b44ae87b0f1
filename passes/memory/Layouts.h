// Where each value's elements lie, on the rank with the largest shards.
//
// A root is a result with memory of its own: dense, in the order that its op's `hp.orders` gives,
// or else row-major. Every other value looks into a root.

#pragma once

#include "passes/analysis/Step.h"
#include "passes/memory/Strides.h"

namespace hp {

struct Layout : Strided {
  mlir::Value root;
  /// It holds each of the root's elements once.
  bool coversRoot = true;
};

/// The order in memory of a root's dimensions.
Order orderOf(mlir::OpResult root);

/// The number of the frame that a root lies in, from 1; 0 if it lies in the arena itself.
size_t frameOf(mlir::OpResult root);

/// Whether the op's results have memory of their own.
bool makesRoots(mlir::Operation *op);

/// Whether the op works on its operands' memory as flat arrays, or may do so.
bool needsRowMajor(mlir::Operation *op);

class Layouts {
public:
  /// Fails, with a message, where an operand's layout does not suit its op.
  static std::optional<Layouts> of(mlir::func::FuncOp step);

  /// Whether its op can take the operand, which has been added, without a copy.
  bool suits(mlir::OpOperand &operand) const;
  mlir::LogicalResult add(mlir::Operation *op);

  /// An argument of a fused group lies where the group's operand does.
  const Layout &operator[](mlir::Value value) const;

private:
  llvm::DenseMap<mlir::Value, Layout> layouts;
};

} // namespace hp

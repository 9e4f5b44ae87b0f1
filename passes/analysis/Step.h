// Questions about a training step that many passes ask.

#pragma once

#include "ir/dialect/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace hp {

/// The function's `hp.mesh`; one rank if it has none.
Mesh meshOf(mlir::func::FuncOp step);

/// Whether `hp.pinned` lists the axis, so that the parameter's type has the last word along it.
bool isPinned(ParameterOp parameter, llvm::StringRef axis);

/// Whether the op's results are its one operand's memory, read another way.
bool isView(mlir::Operation *op);

/// The uses that read `value`'s memory, directly or through views, in no particular order.
llvm::SmallVector<mlir::OpOperand *> readsOf(mlir::Value value);

/// The latest op in `value`'s block that reads its memory, or else its definition.
mlir::Operation *lastReaderOf(mlir::Value value);

/// The results of the ops that `isSource` picks, and all that is computed from them.
llvm::DenseSet<mlir::Value> dependentsOf(mlir::func::FuncOp step,
                                         llvm::function_ref<bool(mlir::Operation *)> isSource);
llvm::DenseSet<mlir::Value> dependentsOfWeights(mlir::func::FuncOp step);

void eraseDeadOps(mlir::func::FuncOp step);

/// Where in the model an op comes from. Either part may be empty.
struct Origin {
  /// "model.py:41"
  std::string line;
  /// "layers.2.norm"
  std::string module;

  explicit Origin(mlir::Location location);
  /// "model.py:41: layers.2.norm"
  std::string str() const;
};

} // namespace hp

// Questions about a training step that many passes ask.

#pragma once

#include "ir/dialect/Ops.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace hp {

/// The function's `hp.mesh`; one rank if it has none.
Mesh meshOf(mlir::func::FuncOp step);

/// 1 if the mesh has no such axis.
int64_t sizeOfAxis(mlir::func::FuncOp step, llvm::StringRef axis);

/// Whether the function's `hp.target` is "cuda".
bool targetsCuda(mlir::func::FuncOp step);

/// The type in which ranks and micro-batches sum a gradient or an activation of type `element`.
mlir::Type reductionTypeOf(mlir::func::FuncOp step, mlir::Type element);

/// Whether `hp.pinned` lists the axis, so that the parameter's type has the last word along it.
bool isPinned(ParameterOp parameter, llvm::StringRef axis);

/// Whether the op's results are its one operand's memory, read another way.
bool isView(mlir::Operation *op);

/// The value that is no view, and that this one looks into.
mlir::Value sourceOf(mlir::Value value);

/// The same view of what `copies` maps its source to. Each view on the way is made once.
mlir::Value viewAgain(mlir::Value view, mlir::IRMapping &copies, mlir::OpBuilder &builder);

/// The uses that read `value`'s memory, directly or through views, in no particular order.
llvm::SmallVector<mlir::OpOperand *> readsOf(mlir::Value value);

/// The latest op in `value`'s block that reads its memory, or else its definition.
mlir::Operation *lastReaderOf(mlir::Value value);

/// The results of the ops that `isSource` picks, and all that is computed from them.
llvm::DenseSet<mlir::Value> dependentsOf(mlir::func::FuncOp step,
                                         llvm::function_ref<bool(mlir::Operation *)> isSource);
llvm::DenseSet<mlir::Value> dependentsOfWeights(mlir::func::FuncOp step);

void eraseDeadOps(mlir::func::FuncOp step);

/// Gives an op that stands in for `from` the same `hp.task`, if there is one.
void copyTask(mlir::Operation *from, mlir::Operation *to);

/// A row of a pipeline rank's `hp.schedule`.
struct ScheduleEntry {
  /// Counts the `hp.task` ops.
  int64_t task = 0;
  /// It waits for the task's sends or receives, which an earlier entry started.
  bool finishes = false;
  int64_t microbatch = 0;
  /// Which instance of each frame it uses.
  int64_t slot = 0;
  /// The pipeline rank at the other end of a transfer, or -1.
  int64_t peer = -1;

  mlir::Attribute encode(mlir::MLIRContext *context) const;
};

/// Empty without a pipeline. Fails, with a message, on a row that makes no sense.
std::optional<std::vector<ScheduleEntry>> scheduleOf(mlir::func::FuncOp step);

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

// Which of a step's float32 values and reads may be narrow. It changes nothing in the IR.

#pragma once

#include "passes/analysis/Step.h"
#include "passes/precision/Treatments.h"

namespace hp {

struct Narrowing {
  static Narrowing of(mlir::func::FuncOp step);

  /// Parameters, and results of ops and of their views.
  llvm::DenseSet<mlir::Value> values;
  /// A narrow read of a wide value takes a cast, and so does a wide read of a narrow one.
  llvm::DenseSet<mlir::OpOperand *> reads;
};

/// Whether a product takes the operand to multiply it, rather than to add it as a mask or a bias.
bool isFactor(mlir::OpOperand &operand);

} // namespace hp

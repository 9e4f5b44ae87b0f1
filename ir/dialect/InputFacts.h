// What the exporter has found out about the inputs, for whoever feeds the plan:
//
//   module attributes {hp.inputs = {
//       labels = {role = "NextLabels", vocabularies = [array<i64: 0, 32, 101, -100>]}}}
//
// Roles and vocabularies mean what they do in runtime/plan/Plan.fbs.

#pragma once

#include "mlir/IR/BuiltinOps.h"

namespace hp {

namespace attr {
inline constexpr llvm::StringLiteral kInputs = "hp.inputs";
} // namespace attr

struct InputFacts {
  llvm::StringRef role = "Other";
  /// Each has four numbers.
  llvm::SmallVector<llvm::ArrayRef<int64_t>> vocabularies;

  /// Nothing if the entry has another form.
  static std::optional<InputFacts> decode(mlir::Attribute entry);
  static InputFacts of(mlir::ModuleOp module, llvm::StringRef input);
};

/// Whether the step measures the loss of a data set, and trains nothing.
bool isEvaluation(mlir::ModuleOp module);

} // namespace hp

// Reads IR from a file that may be truncated, corrupt or of a later version.

#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"

namespace hp {

/// Verified, and within the limits of docs/formats.md; or else null, after a diagnostic that names
/// the file.
mlir::OwningOpRef<mlir::ModuleOp> readModule(llvm::StringRef path, mlir::MLIRContext &context);

} // namespace hp

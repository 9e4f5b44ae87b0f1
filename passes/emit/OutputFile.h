#pragma once

#include "mlir/IR/MLIRContext.h"

namespace hp {

/// Writes all of `contents` or nothing: the file appears by a rename. "-" is standard output.
mlir::LogicalResult writeFile(mlir::MLIRContext *context, llvm::StringRef path,
                              llvm::StringRef contents);

} // namespace hp

// How each target divides a kernel's work. Plan.fbs gives the calling conventions.

#pragma once

#include "passes/fusion/Kernel.h"

#include "mlir/IR/BuiltinOps.h"

namespace hp::fusion {

/// Adds the function `compiled.name` to `module`, and sets `compiled.items`.
void mapToCpu(const Kernel &kernel, mlir::ModuleOp module, CompiledKernel &compiled);

/// Adds the entry `compiled.name` to `module`, and sets `compiled.grid` and `compiled.block`. Fails
/// if the grid would be larger than CUDA allows.
mlir::LogicalResult mapToCuda(const Kernel &kernel, mlir::ModuleOp module,
                              CompiledKernel &compiled);

} // namespace hp::fusion

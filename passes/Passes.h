// Constructors and registration of the passes in Passes.td.

#pragma once

#include "ir/dialect/Ops.h"
#include "passes/Options.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace hp {

#define GEN_PASS_DECL
#include "passes/Passes.h.inc"

/// Appends the whole compiler: from an export to the report and the plan.
void buildPipeline(mlir::OpPassManager &module, const CompileOptions &options);

/// Makes each pass's flag known to `mlir-opt`'s driver.
void registerPasses();

} // namespace hp

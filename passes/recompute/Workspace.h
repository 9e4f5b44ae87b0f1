// An estimate of the memory that a plan takes beside its arena, beyond that of an idle process.

#pragma once

#include "passes/analysis/Step.h"

namespace hp {

/// For one thread of the rank with the largest shards. docs/memory.md lists the terms.
int64_t workspaceBytesOf(mlir::func::FuncOp step);

} // namespace hp

// The search for the cheapest plan under a memory limit.

#pragma once

#include "mlir/Pass/PassManager.h"

#include <functional>

namespace hp {

/// `addRest` appends the passes that follow this one, up to the planning of memory. Unless
/// `mayChoose`, the limit is only checked.
std::unique_ptr<mlir::Pass> createFitMemory(int64_t limit, bool mayChoose,
                                            std::function<void(mlir::OpPassManager &)> addRest);

} // namespace hp

// Where a rank's memory goes, for the message that nothing fits.

#pragma once

#include "passes/analysis/Step.h"

namespace hp {

/// A line for each use at the moment when most is live, and for the largest tensors of that moment.
/// Each begins with a newline. The memory must have been planned.
std::string describePeak(mlir::func::FuncOp step);

} // namespace hp

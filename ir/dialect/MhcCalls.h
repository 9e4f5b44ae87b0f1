// The signatures of the hyperplan.mhc_* calls, whose many operands are easy to get wrong.

#pragma once

#include "ir/dialect/Ops.h"

namespace hp {

/// Checks each tensor's shape and element type against the streams `x`. Other calls pass.
mlir::LogicalResult verifyMhcCall(AtenOp call);

} // namespace hp

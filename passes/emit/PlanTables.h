// Turns the IR's types, constants and arguments into the plan's.

#pragma once

#include "ir/dialect/Ops.h"
#include "runtime/plan/Schema.h"

namespace hp {

/// Nothing for a type that is no element type of a plan.
std::optional<plan::DType> encodeElement(mlir::Type element);

/// Row-major, with a byte for each boolean.
std::vector<uint8_t> encodeData(mlir::DenseElementsAttr elements);

/// `operands` and `results` are numbers of the plan's values. Fails with a message.
std::optional<plan::CallT> encodeCall(AtenOp call, llvm::ArrayRef<uint32_t> operands,
                                      std::vector<int32_t> results);

} // namespace hp

// The ops of the hp dialect. Ops.td defines them.

#pragma once

#include "ir/dialect/Attributes.h"

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace hp {

struct NamedArgument {
  llvm::StringRef name;
  std::variant<mlir::Value, mlir::Attribute> value;
};

} // namespace hp

#define GET_OP_CLASSES
#include "ir/dialect/Ops.h.inc"

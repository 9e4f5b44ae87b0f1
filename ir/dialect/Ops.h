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

/// Whether the op turns one floating-point type into another, or into the same.
bool isCast(mlir::Operation *op);
/// What `value` is a cast of, or else the value itself.
mlir::Value beforeCast(mlir::Value value);
/// The value itself if it has that element type. A cast keeps the placement.
mlir::Value castTo(mlir::Type element, mlir::Value value, mlir::OpBuilder &builder,
                   mlir::Location location);

} // namespace hp

#define GET_OP_CLASSES
#include "ir/dialect/Ops.h.inc"

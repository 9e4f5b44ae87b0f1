// Element-wise calls as MLIR's arith and math, on scalars and on vectors alike.
//
// A formula works on values *in registers*: f32 for float32 and bfloat16, i1 for bool, and i32 or
// i64 for those integers. A bfloat16 value is an f32 whose low 16 bits are zero. Other element
// types have no formulas.
//
// Of the math dialect, only absf, copysign, floor, ceil, trunc, roundeven, sqrt and fma are
// emitted, which are instructions on every target. Vectors may also bring ops of the vector
// dialect, and scf.if. Nothing has fast-math flags, and a product and a sum must not be contracted.

#pragma once

#include "ir/dialect/Ops.h"

#include <optional>

namespace hp {

/// What a call computes of its inputs. Equal formulas emit equal code.
struct Formula {
  /// The call's target, such as "aten.add.Tensor". It lives as long as the context.
  llvm::StringRef name;
  /// The arguments that matter, by name. An OperandAttr gives the position of an input.
  mlir::DictionaryAttr arguments;
  /// Element types, as in the IR.
  llvm::SmallVector<mlir::Type, 3> inputs;
  mlir::Type result;
  /// The element type that the inputs are promoted to.
  mlir::Type promoted;

  bool operator==(const Formula &) const = default;
};

llvm::hash_code hash_value(const Formula &formula);

/// Which element of an operand a formula reads, for one element of the result.
struct FormulaInput {
  enum class Access {
    /// The same one, as ATen broadcasts.
    Broadcast,
    /// The operand has one dimension, which runs along dimension `index` of the result.
    Along,
    /// The operand has one dimension, and its element `index` is read throughout.
    Element,
  };
  /// Of the call. A formula may take the operands in another order.
  unsigned operand;
  Access access = Access::Broadcast;
  int64_t index = 0;
};

struct FormulaCall {
  Formula formula;
  /// In the order in which `emitFormula` takes them. Only dropout has any but Broadcast.
  llvm::SmallVector<FormulaInput, 3> inputs;
};

/// Nothing unless the call is element-wise, has one result, and can be computed as ATen does.
/// Casts and fills have formulas. Views have none.
std::optional<FormulaCall> formulaOf(AtenOp call);

/// Emits the formula at the builder's position. `inputs` and the result are in registers: scalars
/// if `lanes` is 0, and otherwise all vectors of that many lanes. No input traps, so lanes that are
/// not used may hold anything. The context must have loaded arith, math, scf and vector.
mlir::Value emitFormula(const Formula &formula, mlir::ValueRange inputs, int64_t lanes,
                        mlir::OpBuilder &builder, mlir::Location location);

/// The scalar type that holds `element` in a register; null if it has no formulas.
mlir::Type registerTypeOf(mlir::Type element);
/// The scalar type to load and store `element` as: i16 for bfloat16, i8 for bool, or else itself.
mlir::Type memoryTypeOf(mlir::Type element);

/// These take scalars or vectors. `emitToMemory` does not round: its value is an `element` already.
mlir::Value emitFromMemory(mlir::Type element, mlir::Value loaded, mlir::OpBuilder &builder,
                           mlir::Location location);
mlir::Value emitToMemory(mlir::Type element, mlir::Value value, mlir::OpBuilder &builder,
                         mlir::Location location);
/// Rounds an f32 to nearest even if `element` is bfloat16, as the result of a reduction needs.
mlir::Value emitRounding(mlir::Type element, mlir::Value value, mlir::OpBuilder &builder,
                         mlir::Location location);

/// The formula of a functional call on float32 inputs without other arguments, such as
/// "aten.exp.default" or "aten.div.Tensor": for the parts of a softmax or a norm.
Formula floatFormula(llvm::StringRef target, mlir::MLIRContext *context);

} // namespace hp

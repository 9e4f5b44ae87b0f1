// A builder with short words for indices, branches, loops and memory.

#pragma once

#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"

namespace hp::fusion {

/// Indices are never negative. A value of one lane is a scalar, and one of more is a vector.
class Writer : public mlir::ImplicitLocOpBuilder {
public:
  using Value = mlir::Value;
  using Values = llvm::SmallVector<Value>;

  Writer(mlir::ModuleOp module, unsigned indexBits);

  mlir::IntegerType indexType() const { return indices; }
  Value index(int64_t number);
  Value plus(Value left, Value right);
  Value plus(Value left, int64_t right);
  Value times(Value left, int64_t right);
  Value over(Value left, int64_t right);
  Value modulo(Value left, int64_t right);
  Value atMost(Value left, int64_t right);
  Value isBelow(Value left, int64_t right);
  Value isEqual(Value left, int64_t right);

  void when(Value condition, llvm::function_ref<void()> then,
            llvm::function_ref<void()> otherwise = nullptr);
  /// `body` takes the counter and the carried values, and returns the next ones.
  Values loop(Value begin, Value end, int64_t step, mlir::ValueRange carried,
              llvm::function_ref<Values(Value, mlir::ValueRange)> body);

  static mlir::Type withLanes(mlir::Type scalar, int64_t lanes);
  Value broadcast(Value scalar, int64_t lanes);
  /// Lane 0 is repeated to fill lanes that are added.
  Value resize(Value value, int64_t lanes);
  Value lane(Value value, int64_t position);

  Value address(Value pointer, mlir::Type element, Value position);
  Value load(mlir::Type type, Value address, int64_t alignment);
  void store(Value value, Value address, int64_t alignment);

private:
  mlir::IntegerType indices;
};

int64_t lanesOf(mlir::Value value);

} // namespace hp::fusion

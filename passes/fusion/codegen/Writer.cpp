#include "passes/fusion/codegen/Writer.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace hp::fusion {

Writer::Writer(ModuleOp module, unsigned indexBits)
    : ImplicitLocOpBuilder(module.getLoc(), module.getContext()),
      indices(getIntegerType(indexBits)) {
  setInsertionPointToEnd(module.getBody());
}

Value Writer::index(int64_t number) {
  return create<arith::ConstantOp>(getIntegerAttr(indices, number));
}
Value Writer::plus(Value left, Value right) { return createOrFold<arith::AddIOp>(left, right); }
Value Writer::plus(Value left, int64_t right) { return right ? plus(left, index(right)) : left; }
Value Writer::times(Value left, int64_t right) {
  return createOrFold<arith::MulIOp>(left, index(right));
}
Value Writer::over(Value left, int64_t right) {
  return createOrFold<arith::DivUIOp>(left, index(right));
}
Value Writer::modulo(Value left, int64_t right) {
  return createOrFold<arith::RemUIOp>(left, index(right));
}
Value Writer::atMost(Value left, int64_t right) {
  return createOrFold<arith::MinSIOp>(left, index(right));
}
Value Writer::isBelow(Value left, int64_t right) {
  return createOrFold<arith::CmpIOp>(arith::CmpIPredicate::ult, left, index(right));
}
Value Writer::isEqual(Value left, int64_t right) {
  return createOrFold<arith::CmpIOp>(arith::CmpIPredicate::eq, left, index(right));
}

void Writer::when(Value condition, function_ref<void()> then, function_ref<void()> otherwise) {
  auto branch = create<scf::IfOp>(condition, static_cast<bool>(otherwise));
  InsertionGuard guard(*this);
  setInsertionPointToStart(branch.thenBlock());
  then();
  if (otherwise) {
    setInsertionPointToStart(branch.elseBlock());
    otherwise();
  }
}

Writer::Values Writer::loop(Value begin, Value end, int64_t step, ValueRange carried,
                            function_ref<Values(Value, ValueRange)> body) {
  auto loop = create<scf::ForOp>(begin, end, index(step), carried);
  InsertionGuard guard(*this);
  setInsertionPointToStart(loop.getBody());
  Values next = body(loop.getInductionVar(), loop.getRegionIterArgs());
  // A loop that carries nothing is built with its terminator.
  if (!carried.empty())
    create<scf::YieldOp>(next);
  return loop.getResults();
}

int64_t lanesOf(Value value) {
  auto type = dyn_cast<VectorType>(value.getType());
  return type ? type.getNumElements() : 1;
}

Type Writer::withLanes(Type scalar, int64_t lanes) {
  return lanes == 1 ? scalar : VectorType::get({lanes}, scalar);
}

Value Writer::broadcast(Value scalar, int64_t lanes) {
  if (lanes == 1)
    return scalar;
  return create<vector::BroadcastOp>(withLanes(scalar.getType(), lanes), scalar);
}

Value Writer::resize(Value value, int64_t lanes) {
  int64_t present = lanesOf(value);
  if (present == lanes)
    return value;
  if (present == 1 || lanes == 1)
    return broadcast(lane(value, 0), lanes);
  SmallVector<int64_t> picks;
  for (int64_t position = 0; position < lanes; ++position)
    picks.push_back(position < present ? position : 0);
  return create<vector::ShuffleOp>(value, value, picks);
}

Value Writer::lane(Value value, int64_t position) {
  if (lanesOf(value) == 1)
    return value;
  return create<vector::ExtractOp>(value, position);
}

Value Writer::address(Value pointer, Type element, Value position) {
  return create<LLVM::GEPOp>(pointer.getType(), element, pointer, ValueRange{position});
}

Value Writer::load(Type type, Value address, int64_t alignment) {
  return create<LLVM::LoadOp>(type, address, static_cast<unsigned>(alignment));
}

void Writer::store(Value value, Value address, int64_t alignment) {
  create<LLVM::StoreOp>(value, address, static_cast<unsigned>(alignment));
}

} // namespace hp::fusion

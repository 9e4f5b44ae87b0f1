// A work item is a row, or a stretch of a long row that is not reduced. The items of the nests
// follow one another. Sizes are known, so a row's tail is a narrower access, and needs no mask.

#include "passes/fusion/codegen/Mappings.h"
#include "passes/fusion/codegen/Row.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace hp::fusion {

/// Two registers of float32, whose chains of dependent instructions overlap. Each lane has its own
/// partial result of a reduction.
static constexpr int64_t kCpuLanes = 16;
static constexpr int64_t kItemColumns = 1024;
static constexpr int64_t kStackBytes = int64_t{64} << 10;

static int64_t itemsPerRow(const Nest &nest) {
  return needsWholeRows(nest) ? 1 : llvm::divideCeilSigned(nest.sizes.back(), kItemColumns);
}

static void writeItem(Writer &writer, const Nest &nest, const RowMemory &memory, Value item) {
  int64_t length = nest.sizes.back(), pieces = itemsPerRow(nest);
  int64_t rest = length % kCpuLanes, whole = length - rest;
  Row row(writer, nest, memory, writer.over(item, pieces));
  Columns tail{writer.index(whole), rest, rest > kCpuLanes / 2 ? kCpuLanes : kCpuLanes / 2};

  while (row.hasReductionsLeft()) {
    Writer::Values partials = row.startSweep(whole ? kCpuLanes : tail.lanes);
    if (whole)
      partials = writer.loop(writer.index(0), tail.first, kCpuLanes, partials,
                             [&](Value column, ValueRange carried) {
                               return row.accumulate({column, kCpuLanes, kCpuLanes}, carried);
                             });
    if (rest)
      partials = row.accumulate(tail, partials);
    row.finishSweep(partials);
  }

  Value piece = writer.modulo(item, pieces), begin = writer.times(piece, kItemColumns);
  Value end = pieces == 1 ? tail.first : writer.atMost(writer.plus(begin, kItemColumns), whole);
  if (whole)
    writer.loop(begin, end, kCpuLanes, {}, [&](Value column, ValueRange) {
      row.storeColumns({column, kCpuLanes, kCpuLanes});
      return Writer::Values();
    });
  if (rest)
    writer.when(writer.isEqual(piece, pieces - 1), [&] { row.storeColumns(tail); });
  row.storeScalars();
}

void mapToCpu(const Kernel &kernel, ModuleOp module, CompiledKernel &compiled) {
  Writer writer(module, 64);
  Type pointer = LLVM::LLVMPointerType::get(module.getContext()), index = writer.indexType();
  auto function = writer.create<LLVM::LLVMFuncOp>(
      compiled.name, LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(module.getContext()),
                                                 {pointer, index, index}));
  function.setNoUnwind(true);
  Block *entry = function.addEntryBlock(writer);
  writer.setInsertionPointToStart(entry);
  Writer::Values pointers;
  for (size_t operand = 0; operand < kernel.operands.size(); ++operand) {
    Value slot = writer.address(entry->getArgument(0), pointer, writer.index(operand));
    pointers.push_back(writer.load(pointer, slot, sizeof(uint64_t)));
  }

  int64_t stackLeft = kStackBytes;
  for (const Nest &nest : joinNests(kernel.nests)) {
    auto allocateRow = [&]() -> Value {
      int64_t length = llvm::alignTo(nest.sizes.back(), kCpuLanes), bytes = length * sizeof(float);
      if (bytes > stackLeft)
        return nullptr;
      stackLeft -= bytes;
      OpBuilder::InsertionGuard guard(writer);
      writer.setInsertionPointToStart(entry);
      return writer.create<LLVM::AllocaOp>(pointer, writer.getF32Type(), writer.index(length), 32);
    };
    RowMemory memory{kernel.operands, pointers, nullptr, allocateRow};
    int64_t items = rowsOf(nest) * itemsPerRow(nest);
    // These two may be negative, for a range that starts or ends in an earlier nest.
    Value begin = writer.plus(entry->getArgument(1), -compiled.items);
    Value end = writer.plus(entry->getArgument(2), -compiled.items);
    begin = writer.create<arith::MaxSIOp>(begin, writer.index(0));
    writer.loop(begin, writer.atMost(end, items), 1, {}, [&](Value item, ValueRange) {
      writeItem(writer, nest, memory, item);
      return Writer::Values();
    });
    compiled.items += items;
  }
  writer.create<LLVM::ReturnOp>(ValueRange());
}

} // namespace hp::fusion

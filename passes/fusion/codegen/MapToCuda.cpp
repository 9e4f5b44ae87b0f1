// A thread takes a few adjacent columns, and its neighbour the next ones. The blocks of the nests
// follow one another. A row that must stay whole belongs to a *team*: part of a warp, a warp, or a
// block. Teams reduce by shuffles and shared memory, in a fixed order.
//
// The code comes twice: with accesses of up to 16 bytes, and for pointers that do not allow those.

#include "passes/fusion/codegen/Mappings.h"
#include "passes/fusion/codegen/Row.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <limits>
#include <numeric>

using namespace mlir;

namespace hp::fusion {
namespace {

constexpr int64_t kWarp = 32, kBlock = 256, kWidestAccess = 16, kMostThreadLanes = 8;
/// A warp keeps a row for which its threads loop at most this often.
constexpr int64_t kMostWarpRounds = 4;
constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;
constexpr const char *kWarpTotals = "warp_totals";

/// How one nest is divided.
struct Tiling {
  Tiling(const Nest &nest, ArrayRef<Type> elements) {
    for (const Node &node : nest.nodes)
      if (isAccess(node) && stepOf(node, nest) == 1)
        lanes = std::max(lanes, kWidestAccess / bytesInMemory(elements[node.operand]));
    // They divide the row, so it has no tail.
    lanes = std::gcd(std::min(lanes, kMostThreadLanes), nest.sizes.back());
    pieces = nest.sizes.back() / lanes;
    if (needsWholeRows(nest))
      team = pieces > kMostWarpRounds * kWarp
                 ? kBlock
                 : std::min<int64_t>(llvm::PowerOf2Ceil(pieces), kWarp);
    blocks = llvm::divideCeilSigned(rowsOf(nest) * (team ? team : pieces), kBlock);
  }

  /// The columns that a thread takes at once, and the number of such pieces in a row.
  int64_t lanes = 1, pieces = 0;
  /// The threads that share a row; 0 if each piece has a thread to itself.
  int64_t team = 0;
  int64_t blocks = 0;
};

/// The widest alignment that a contiguous access has everywhere, if its pointer has it.
int64_t widestAlignment(const Node &node, const Nest &nest, int64_t lanes, Type element) {
  int64_t multiple = std::gcd(lanes, node.offset);
  for (size_t dimension = 0; dimension + 1 < nest.sizes.size(); ++dimension)
    if (nest.sizes[dimension] > 1)
      multiple = std::gcd(multiple, node.strides[dimension]);
  return std::min(multiple * bytesInMemory(element), kWidestAccess);
}

int64_t largestPosition(const Nest &nest) {
  int64_t largest = nest.sizes.back() + kBlock * kMostThreadLanes;
  for (const Node &node : nest.nodes) {
    int64_t last = node.offset;
    for (auto [size, stride] : llvm::zip(nest.sizes, node.strides))
      last += (size - 1) * stride;
    largest = std::max(largest, last);
  }
  return largest;
}

class ThreadCode {
public:
  explicit ThreadCode(Writer &writer)
      : writer(writer), thread(readRegister("tid")), block(readRegister("ctaid")) {}

  /// For those blocks that are the nest's: from `firstBlock` on.
  void write(const Nest &nest, const Tiling &tiling, const RowMemory &memory, int64_t firstBlock) {
    // For an earlier block this wraps around, and is not below.
    Value ownBlock = writer.plus(block, -firstBlock);
    writer.when(writer.isBelow(ownBlock, tiling.blocks), [&] {
      Value number = writer.plus(writer.times(ownBlock, kBlock), thread);
      if (tiling.team)
        writeMember(nest, tiling, memory, number);
      else
        writePiece(nest, tiling, memory, number);
    });
  }

private:
  void writePiece(const Nest &nest, const Tiling &tiling, const RowMemory &memory, Value number) {
    writer.when(writer.isBelow(number, rowsOf(nest) * tiling.pieces), [&] {
      Row row(writer, nest, memory, writer.over(number, tiling.pieces));
      Value column = writer.times(writer.modulo(number, tiling.pieces), tiling.lanes);
      row.storeColumns({column, tiling.lanes, tiling.lanes});
    });
  }

  void writeMember(const Nest &nest, const Tiling &tiling, const RowMemory &memory, Value number) {
    // A team beyond the last row takes part in its warp's shuffles, but has no columns.
    int64_t rows = rowsOf(nest), lanes = tiling.lanes, step = tiling.team * lanes;
    Value rowNumber = writer.over(number, tiling.team), member = writer.modulo(number, tiling.team);
    Value hasRow = writer.isBelow(rowNumber, rows), begin = writer.times(member, lanes);
    Value end =
        writer.create<arith::SelectOp>(hasRow, writer.index(nest.sizes.back()), writer.index(0));
    Row row(writer, nest, memory, writer.atMost(rowNumber, rows - 1));
    while (row.hasReductionsLeft()) {
      Writer::Values partials = writer.loop(
          begin, end, step, row.startSweep(lanes), [&](Value column, ValueRange carried) {
            return row.accumulate({column, lanes, lanes}, carried);
          });
      row.finishSweep(partials, [&](Value own, Row::Combine combine) {
        return reduce(own, combine, tiling.team);
      });
    }
    writer.loop(begin, end, step, {}, [&](Value column, ValueRange) {
      row.storeColumns({column, lanes, lanes});
      return Writer::Values();
    });
    // A row's result may lie over a scalar that all members load.
    synchronize(tiling.team);
    writer.when(writer.create<arith::AndIOp>(hasRow, writer.isEqual(member, 0)),
                [&] { row.storeScalars(); });
  }

  /// Every member gets the total.
  Value reduce(Value total, Row::Combine combine, int64_t team) {
    Type number = total.getType();
    for (int64_t distance = std::min(team, kWarp) / 2; distance > 0; distance /= 2)
      total = combine(total, call("shfl.sync.bfly.f32", number,
                                  {word(-1), total, word(distance), word(kWarp - 1)}));
    if (team <= kWarp)
      return total;
    Value totals = writer.create<LLVM::AddressOfOp>(
        LLVM::LLVMPointerType::get(writer.getContext(), kSharedSpace), kWarpTotals);
    writer.when(writer.isEqual(writer.modulo(thread, kWarp), 0), [&] {
      writer.store(total, writer.address(totals, number, writer.over(thread, kWarp)),
                   sizeof(float));
    });
    synchronize(team);
    for (int64_t warp = 0; warp < kBlock / kWarp; ++warp) {
      Value term =
          writer.load(number, writer.address(totals, number, writer.index(warp)), sizeof(float));
      total = warp ? combine(total, term) : term;
    }
    // The next reduction writes the same memory.
    synchronize(team);
    return total;
  }

  void synchronize(int64_t team) {
    if (team > kWarp)
      call("barrier.cta.sync.aligned.all", {}, word(0));
    else
      call("bar.warp.sync", {}, word(-1));
  }

  Value readRegister(StringRef name) {
    Value value = call("read.ptx.sreg." + name + ".x", writer.getI32Type(), {});
    if (value.getType() == writer.indexType())
      return value;
    return writer.create<arith::ExtUIOp>(writer.indexType(), value);
  }

  Value word(int64_t number) {
    return writer.create<arith::ConstantOp>(writer.getI32IntegerAttr(static_cast<int>(number)));
  }

  Value call(const Twine &intrinsic, Type result, ValueRange arguments) {
    StringAttr name = writer.getStringAttr("llvm.nvvm." + intrinsic);
    if (result)
      return writer.create<LLVM::CallIntrinsicOp>(result, name, arguments).getResult(0);
    writer.create<LLVM::CallIntrinsicOp>(name, arguments);
    return nullptr;
  }

  Writer &writer;
  Value thread, block;
};

/// Whether each pointer has the alignment of its widest access.
Value arePointersAligned(Writer &writer, const RowMemory &memory, ArrayRef<Nest> nests) {
  std::vector<int64_t> alignments(memory.elements.size(), 1);
  for (const Nest &nest : nests) {
    int64_t lanes = Tiling(nest, memory.elements).lanes;
    for (const Node &node : nest.nodes)
      if (isAccess(node) && stepOf(node, nest) == 1)
        alignments[node.operand] =
            std::max(alignments[node.operand],
                     widestAlignment(node, nest, lanes, memory.elements[node.operand]));
  }
  Value excess = writer.index(0);
  for (auto [pointer, alignment] : llvm::zip_equal(memory.pointers, alignments)) {
    Value address = writer.create<LLVM::PtrToIntOp>(writer.indexType(), pointer);
    excess = writer.create<arith::OrIOp>(excess, writer.modulo(address, alignment));
  }
  return writer.isEqual(excess, 0);
}

} // namespace

LogicalResult mapToCuda(const Kernel &kernel, ModuleOp module, CompiledKernel &compiled) {
  constexpr int64_t kLargestInt = std::numeric_limits<int32_t>::max();
  std::vector<Nest> nests = joinNests(kernel.nests);
  int64_t blocks = 0, largest = 0;
  for (const Nest &nest : nests) {
    blocks += Tiling(nest, kernel.operands).blocks;
    largest = std::max({largest, blocks * kBlock, largestPosition(nest)});
  }
  if (blocks > kLargestInt)
    return failure();
  compiled.grid = blocks;
  compiled.block = kBlock;

  MLIRContext *context = module.getContext();
  Writer writer(module, largest > kLargestInt ? 64 : 32);
  writer.create<LLVM::GlobalOp>(LLVM::LLVMArrayType::get(writer.getF32Type(), kBlock / kWarp),
                                /*isConstant=*/false, LLVM::Linkage::Internal, kWarpTotals,
                                Attribute(), kWidestAccess, kSharedSpace);
  SmallVector<Type> parameters(kernel.operands.size(),
                               LLVM::LLVMPointerType::get(context, kGlobalSpace));
  auto function = writer.create<LLVM::LLVMFuncOp>(
      compiled.name, LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(context), parameters));
  function.setCConv(LLVM::CConv::PTX_Kernel);
  function.setConvergent(true);
  // With this bound, ptxas takes no more registers than a block of that size may have.
  Attribute bound = writer.getStrArrayAttr({"nvvm.maxntid", std::to_string(kBlock)});
  function.setPassthroughAttr(writer.getArrayAttr(bound));
  Block *entry = function.addEntryBlock(writer);
  writer.setInsertionPointToStart(entry);

  ThreadCode code(writer);
  RowMemory narrow{kernel.operands, entry->getArguments()};
  auto writeNests = [&](bool isAligned) {
    int64_t firstBlock = 0;
    for (const Nest &nest : nests) {
      Tiling tiling(nest, kernel.operands);
      auto alignmentOf = [&](const Node &node) {
        return widestAlignment(node, nest, tiling.lanes, kernel.operands[node.operand]);
      };
      RowMemory wide{narrow.elements, narrow.pointers, alignmentOf};
      code.write(nest, tiling, isAligned ? wide : narrow, firstBlock);
      firstBlock += tiling.blocks;
    }
  };
  writer.when(
      arePointersAligned(writer, narrow, nests), [&] { writeNests(true); },
      [&] { writeNests(false); });
  writer.create<LLVM::ReturnOp>(ValueRange());
  return success();
}

} // namespace hp::fusion

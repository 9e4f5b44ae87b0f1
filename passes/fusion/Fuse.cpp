// Needs: layouts.
// Guarantees: calls that one kernel can compute stand in an `hp.fused`, with the views between
// them. Every value that is left keeps its layout. No call moves across a task, a loop,
// communication or a write to state.
//
//   %0 = silu(%gate)              %up = mm(...)
//   %up = mm(...)          =>     %1 = hp.fused(%gate, %up) { silu, mul }
//   %1 = mul(%0, %up)

#include "passes/Passes.h"
#include "passes/fusion/Grouping.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_FUSE
#include "passes/Passes.h.inc"

static FusedOp createFused(const fusion::PlacedGroup &placed, const Layouts &layouts) {
  const fusion::Group &group = placed.group;
  OpBuilder builder(placed.anchor);
  const Location location = group.calls.back()->getLoc();
  auto fused = builder.create<FusedOp>(location, ValueRange(group.results).getTypes(),
                                       group.operands, DenseI64ArrayAttr());
  if (auto pairs = fusion::overwritesOf(group, placed.kernel, layouts); !pairs.empty())
    fused.setOverwrites(pairs);
  copyTask(placed.anchor, fused);

  IRMapping copies;
  Block *body = builder.createBlock(&fused.getRegion());
  for (Value operand : group.operands)
    copies.map(operand, body->addArgument(operand.getType(), location));
  for (Operation *call : group.calls) {
    for (Value operand : call->getOperands())
      viewAgain(operand, copies, builder);
    builder.clone(*call, copies);
  }
  SmallVector<Value> yielded;
  SmallVector<Attribute> orders;
  bool allRowMajor = true;
  for (Value result : group.results) {
    yielded.push_back(copies.lookup(result));
    const Order order = orderOf(cast<OpResult>(result));
    allRowMajor &= llvm::is_sorted(order);
    orders.push_back(builder.getDenseI64ArrayAttr(order));
  }
  builder.create<YieldOp>(location, yielded);
  if (!allRowMajor)
    fused->setAttr(attr::kOrders, builder.getArrayAttr(orders));
  return fused;
}

/// Moves the views whose source or reader has moved past them to just before their first reader.
static void reorderViews(Block &block) {
  llvm::SetVector<Operation *> ordered;
  auto isReady = [&](Value value) {
    return value.getParentBlock() != &block || ordered.contains(value.getDefiningOp());
  };
  auto require = [&](Value value) {
    SmallVector<Operation *> views;
    for (; !isReady(value) && isView(value.getDefiningOp()); value = views.back()->getOperand(0))
      views.push_back(value.getDefiningOp());
    ordered.insert_range(llvm::reverse(views));
  };
  for (Operation &op : block) {
    if (isView(&op) && !isReady(op.getOperand(0)))
      continue;
    op.walk([&](Operation *reader) { llvm::for_each(reader->getOperands(), require); });
    ordered.insert(&op);
  }
  for (Operation *op : ordered)
    op->moveBefore(&block, block.end());
}

/// Erases the calls that groups now hold, and the views that only they read.
static void eraseReplaced(Block &block, const DenseSet<Operation *> &replaced) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
    if (replaced.contains(&op) || (isView(&op) && op.use_empty()))
      op.erase();
}

namespace {
struct Fuse : impl::FuseBase<Fuse> {
  void runOnOperation() override {
    func::FuncOp step = getOperation();
    std::optional<Layouts> layouts = Layouts::of(step);
    if (!layouts)
      return signalPassFailure();
    SmallVector<Block *> blocks;
    step.walk([&](MicrobatchesOp loop) { blocks.push_back(loop.getBody()); });
    blocks.push_back(&step.front());

    // The layouts are those of the old values, so no use changes until all groups are made.
    std::vector<fusion::PlacedGroup> groups;
    for (Block *block : blocks)
      llvm::append_range(groups, fusion::findGroups(*block, *layouts));
    if (groups.empty())
      return markAllAnalysesPreserved();
    const auto made = llvm::map_to_vector(
        groups, [&](const fusion::PlacedGroup &placed) { return createFused(placed, *layouts); });
    DenseSet<Operation *> replaced;
    for (auto [placed, fused] : llvm::zip_equal(groups, made)) {
      for (auto [old, result] : llvm::zip_equal(placed.group.results, fused->getResults()))
        old.replaceAllUsesWith(result);
      replaced.insert_range(placed.group.calls);
    }
    for (Block *block : blocks) {
      eraseReplaced(*block, replaced);
      reorderViews(*block);
    }
  }
};
} // namespace

} // namespace hp

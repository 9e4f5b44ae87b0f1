// Needs: collectives as plain values.
// Guarantees: each that communicates is an `hp.start` and an `hp.wait`, with work between them.
// All ranks run the same order, so they start the same collectives in turn.
//
// A bucket's gather starts when the gather before it ends: one unit ahead, and no more. Any other
// collective is waited for when its result is needed. Gradient reductions, which only the optimizer
// needs, move on by one collective whenever the next one starts, so whole gradients do not pile up.
//
//   %a = all_gather %0            %0' = hp.start all_gather %0
//   compute(%a)                   %a = hp.wait %0'
//   %b = all_gather %1     =>     %1' = hp.start all_gather %1
//   compute(%b)                   compute(%a)
//                                 %b = hp.wait %1'
//                                 compute(%b)

#include "passes/Passes.h"

#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_OVERLAPCOLLECTIVES
#include "passes/Passes.h.inc"

/// Whether the collective reads the result of an `Op`, or a cast of that.
template <typename Op>
static bool reads(StartOp start) {
  return start && beforeCast(start.getSource()).getDefiningOp<Op>();
}

static void splitAndPrefetch(Block &block) {
  Operation *previousGather = nullptr;
  for (CollectiveOp op : llvm::make_early_inc_range(block.getOps<CollectiveOp>())) {
    if (!communicates(op.getStep().kind))
      continue;
    OpBuilder builder(op);
    auto start = builder.create<StartOp>(op.getLoc(), builder.getType<PendingType>(op.getType()),
                                         op.getKindAttr(), op.getSource(), op.getAxes());
    auto wait = builder.create<WaitOp>(op.getLoc(), op.getType(), start);
    op->replaceAllUsesWith(wait);
    op.erase();
    if (reads<BucketOp>(start)) {
      Operation *shard = start.getSource().getDefiningOp();
      if (previousGather && (shard->getBlock() != &block || shard->isBeforeInBlock(previousGather)))
        start->moveAfter(previousGather);
      previousGather = wait;
    }
  }
}

namespace {
/// Walks a block, holding back waits and the collectives and accumulations that follow from them.
class WaitSinker {
public:
  void run(Block &block) {
    for (Operation &op : llvm::make_early_inc_range(block)) {
      if (isa<WaitOp>(op) || (isa<StartOp, AccumulateOp>(op) && !isReady(&op))) {
        held.insert(&op);
        continue;
      }
      auto start = dyn_cast<StartOp>(op);
      if (op.hasTrait<OpTrait::IsTerminator>() || isa<MicrobatchesOp, TaskOp>(op))
        while (!held.empty())
          advance(&op);
      else if (reads<PackOp>(start))
        advance(&op);
      else if (reads<BucketOp>(start))
        releaseGathers(&op);
      for (Value operand : op.getOperands())
        release(operand.getDefiningOp(), &op);
    }
  }

private:
  bool isReady(Operation *op) const {
    return llvm::none_of(op->getOperands(),
                         [&](Value operand) { return held.contains(operand.getDefiningOp()); });
  }

  void release(Operation *op, Operation *before) {
    if (!held.remove(op))
      return;
    for (Value operand : op->getOperands())
      release(operand.getDefiningOp(), before);
    op->moveBefore(before);
  }

  void releaseIf(Operation *before, function_ref<bool(Operation *)> isDue) {
    for (Operation *op : llvm::filter_to_vector(held, isDue))
      release(op, before);
  }

  void releaseGathers(Operation *before) {
    releaseIf(before, [](Operation *op) {
      return isa<WaitOp>(op) && reads<BucketOp>(op->getOperand(0).getDefiningOp<StartOp>());
    });
  }

  /// Ends the collectives that are in flight, and starts those that waited for them.
  void advance(Operation *before) {
    releaseIf(before, [&](Operation *op) { return isReady(op); });
    releaseIf(before, [&](Operation *op) { return !isa<WaitOp>(op) && isReady(op); });
  }

  SetVector<Operation *> held;
};

struct OverlapCollectives : impl::OverlapCollectivesBase<OverlapCollectives> {
  void runOnOperation() override {
    getOperation().walk([](Block *block) {
      splitAndPrefetch(*block);
      WaitSinker().run(*block);
    });
  }
};
} // namespace

} // namespace hp

// Needs: no redistribution that communicates along the time axis.
// Guarantees: no `hp.redistribute` is left; each is the cheapest sequence of collectives.
//
//   hp.redistribute %x : [8], sum [dp(2), fsdp(2)] -> [fsdp(2) * 4]
//     =>  %y = hp.collective reduce_scatter %x along <fsdp(2)>
//         hp.collective all_reduce %y along <dp(2)>

#include "passes/Passes.h"
#include "passes/analysis/Step.h"
#include "passes/sharding/AxisStates.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_LOWERREDISTRIBUTIONS
#include "passes/Passes.h.inc"

namespace {
struct LowerRedistributions : impl::LowerRedistributionsBase<LowerRedistributions> {
  void runOnOperation() override {
    // Layers repeat, and so do their redistributions.
    DenseMap<std::pair<Type, Type>, std::vector<Step>> planned;
    WalkResult walk = getOperation().walk([&](RedistributeOp op) -> WalkResult {
      Value value = op.getSource();
      Placement from = placementOf(value), to = placementOf(op.getResult());
      if (crossesMicrobatches(from, to))
        return op.emitOpError("spans micro-batches; run --hp-loop-microbatches first");
      auto [steps, isNew] = planned.try_emplace({value.getType(), op.getType()});
      if (isNew)
        steps->second = planRedistribution(from, to);
      OpBuilder builder(op);
      for (const Step &step : steps->second) {
        value = builder.create<CollectiveOp>(op.getLoc(), value, step);
        copyTask(op, value.getDefiningOp());
      }
      op.replaceAllUsesWith(value);
      op.erase();
      return WalkResult::advance();
    });
    if (walk.wasInterrupted())
      signalPassFailure();
  }
};
} // namespace

} // namespace hp

// Needs: a loop, and a timeline.
// Guarantees: a stage reads another rank's value only through an `hp.transfer`. That goes straight
// to the reader, past any stages in between. Views are made again after it.
//
//   %h = ...        {hp.task = "forward 0"}         %h = ...              {hp.task = "forward 0"}
//   %y = f(%h)      {hp.task = "forward 2"}    =>   %h2 = hp.transfer %h  {hp.task = "forward 2"}
//                                                   %y = f(%h2)           {hp.task = "forward 2"}

#include "passes/Passes.h"
#include "passes/pipeline/Tasks.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_INSERTTRANSFERS
#include "passes/Passes.h.inc"

namespace {
struct InsertTransfers : impl::InsertTransfersBase<InsertTransfers> {
  void runOnOperation() override {
    func::FuncOp step = getOperation();
    if (sizeOfAxis(step, kPipelineAxis) == 1)
      return;
    std::optional<Deployment> deployment = Deployment::of(step);
    if (!deployment)
      return signalPassFailure();
    insertTransfers(*step.getOps<MicrobatchesOp>().begin(), *deployment,
                    [](int64_t from, int64_t to) { return from != kBlock && to != kBlock; });
    eraseDeadOps(step);
  }
};
} // namespace

} // namespace hp

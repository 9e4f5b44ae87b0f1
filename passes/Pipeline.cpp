// The order of the passes, and why each sits where it does.

#include "passes/Passes.h"

#include "mlir/Pass/PassManager.h"

namespace hp {

namespace generated {
#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"
} // namespace generated

void registerPasses() { generated::registerPasses(); }

void buildPipeline(mlir::OpPassManager &module, const CompileOptions &options) {
  module.addPass(createCheckExport());
  mlir::OpPassManager &step = module.nest<mlir::func::FuncOp>();
  step.addPass(createSimplify());

  // Placement: what each rank computes. Forward and backward follow the same rules.
  step.addPass(createApplyMesh({options.mesh, options.microbatches}));
  step.addPass(createExposeParallelism());
  step.addPass(createPlaceParameters({llvm::to_vector(options.pins)}));
  step.addPass(createPropagatePlacements({options.strict}));
  step.addPass(createInsertRedistributions());

  // Storage: what each rank keeps. It comes second because buckets hold local tensors, and
  // because `fsdp` is then no different from `dp` to the rules.
  step.addPass(createFormBuckets({options.bucketBytes}));
  if (!options.keepGathered)
    step.addPass(createRegather());
  step.addPass(createLowerHooks());
  step.addPass(createApplyOptimizer());

  // Time: the loop is formed once all reductions exist, so that it can leave the replicas'
  // all-reduce outside, and while a redistribution is still one op that it can rewrite.
  step.addPass(createLoopMicrobatches());
  step.addPass(createLowerRedistributions());
  // No placement changes from here on. This pass also checks each call against its rule.
  step.addPass(createLocalizeSizes());

  // Order and memory: layouts add the last ops, and overlap fixes the order that lifetimes follow.
  step.addPass(createAssignLayouts());
  step.addPass(createOverlapCollectives());
  step.addPass(createPlanMemory());
  step.addPass(createCheckMemory());

  step.addPass(createWriteReport({options.reportPath, /*summary=*/true, options.explain}));
  if (!options.planPath.empty())
    step.addPass(createWritePlan({options.planPath}));
}

} // namespace hp

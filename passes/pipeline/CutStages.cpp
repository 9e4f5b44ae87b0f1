// Needs: explicit redistributions, and parameters that are not in buckets yet.
// Guarantees, if the mesh has `pp`: each op that computes with weights and inputs has an `hp.task`,
// the function has the `hp.timeline` that runs them, and each parameter lists the `hp.stages` that
// read it. Each stage sums its own part of a gradient over the micro-batches, in the type for
// reductions, so gradients are reduced once a step, and those of a tied weight meet only then.
//
//   %h = mm(%x, %w0)   {hp.task = "forward 0"}
//   %y = mm(%h, %w1)   {hp.task = "forward 1"}
//   %dw1 = mm(%ht, %dy)   {hp.task = "weights 1"}

#include "passes/Passes.h"
#include "passes/pipeline/Segments.h"
#include "passes/sharding/AxisStates.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_CUTSTAGES
#include "passes/Passes.h.inc"

static void assignTasks(const Segmentation &segmentation, const schedule::Pipeline &pipeline) {
  const bool defersWeights = llvm::any_of(pipeline.timeline.ranks, [](const auto &jobs) {
    return llvm::any_of(jobs, [](const schedule::Job &job) { return job.work == Work::Weights; });
  });
  for (auto [op, position] : segmentation.positions) {
    Task task{position.work == Work::Weights && !defersWeights ? Work::Backward : position.work};
    if (position.segment != kBlock)
      task.stage = llvm::upper_bound(pipeline.cuts, static_cast<size_t>(position.segment)) -
                   pipeline.cuts.begin();
    else if (position.work != Work::Forward)
      task.work = Work::TransposedBackward;
    // The block's forward may run twice, so a sum over micro-batches is left to the first stage.
    else if (!isa<RedistributeOp>(op) ||
             !crossesMicrobatches(placementOf(op->getOperand(0)), placementOf(op->getResult(0))))
      task.work = Work::TransposedForward;
    setTask(op, task);
  }
}

/// The empty block reads the inputs of the first stage.
static void transposeInputs(func::FuncOp step) {
  for (InputOp input : llvm::to_vector(step.getOps<InputOp>())) {
    IRMapping again;
    OpBuilder builder(input);
    for (OpOperand *read : readsOf(input)) {
      if (auto task = taskOf(read->getOwner()); !task || task->stage != 0)
        continue;
      if (!again.contains(input.getResult()))
        setTask(builder.clone(*input, again), {Work::TransposedForward});
      read->set(viewAgain(read->get(), again, builder));
    }
  }
}

static int64_t stageOf(const Task &task) { return task.isTransposed() ? kBlock : task.stage; }

/// Values whose sum is `gradient`, each made by one stage.
static SmallVector<Value> termsOf(Value gradient) {
  Operation *op = gradient.getDefiningOp();
  auto call = dyn_cast<AtenOp>(op);
  auto hasItsShape = [&](Value operand) {
    return tensorTypeOf(operand).dropEncoding() == tensorTypeOf(gradient).dropEncoding();
  };
  bool isSum = isa<RedistributeOp>(op) || isCast(op) ||
               (call && call.getTarget() == "aten.add.Tensor" && op->getNumOperands() == 2 &&
                call.getInteger("alpha") == 1 && llvm::all_of(op->getOperands(), hasItsShape));
  if (!isSum || !taskOf(op))
    return {gradient};
  SmallVector<Value> terms;
  std::set<int64_t> stages;
  for (Value operand : op->getOperands())
    llvm::append_range(terms, termsOf(operand));
  for (Value term : terms)
    if (std::optional<Task> task = taskOf(sourceOf(term).getDefiningOp()))
      stages.insert(stageOf(*task));
  return stages.size() > 1 ? terms : SmallVector<Value>{gradient};
}

static void sumWithinStages(func::FuncOp step, GradientOp gradient) {
  const Placement wanted = placementOf(gradient.getValue());
  const Type element = reductionTypeOf(step, elementOf(gradient.getParameter()));
  Value total;
  for (Value term : termsOf(gradient.getValue())) {
    OpBuilder builder(gradient);
    builder.setInsertionPointAfterValue(term);
    std::optional<Task> task = taskOf(sourceOf(term).getDefiningOp());
    if (task && task->work == Work::TransposedForward) // It may run twice.
      task = Task();
    auto goOnWith = [&](Value next) {
      if (task && next != term)
        setTask(next.getDefiningOp(), *task);
      term = next;
    };
    goOnWith(castTo(element, term, builder, term.getLoc()));
    for (const Placement &placement : {wanted, wanted.without(kTimeAxis)})
      if (placementOf(term) != placement)
        goOnWith(builder.create<RedistributeOp>(term.getLoc(), placedType(term, placement), term));
    total = !total ? term
                   : OpBuilder(gradient)
                         .create<AtenOp>(gradient.getLoc(), term.getType(), "aten.add.Tensor",
                                         ArrayRef<NamedArgument>{{"self", total}, {"other", term}})
                         .getResult(0);
  }
  gradient.getValueMutable().set(total);
}

static void recordReaders(func::FuncOp step) {
  DenseMap<Operation *, std::set<int64_t>> readers;
  for (Operation &op : llvm::reverse(step.front())) {
    const std::optional<Task> task = taskOf(&op);
    const std::set<int64_t> stages = task ? std::set{stageOf(*task)} : readers.lookup(&op);
    if (isa<ParameterOp>(op))
      op.setAttr(attr::kStages, Builder(&op).getDenseI64ArrayAttr(llvm::to_vector(stages)));
    for (Value operand : op.getOperands())
      readers[operand.getDefiningOp()].insert(stages.begin(), stages.end());
  }
}

/// What the report says of the pipeline.
static DictionaryAttr describe(const Segmentation &segmentation, const schedule::Pipeline &pipeline,
                               ArrayRef<std::string> transposed, Builder builder) {
  SmallVector<Attribute> cuts;
  for (size_t cut : pipeline.cuts) {
    const Origin origin(segmentation.firstOps[cut]->getLoc());
    cuts.push_back(builder.getStringAttr(origin.module.empty() ? origin.line : origin.module));
  }
  NamedAttrList fields;
  fields.set("schedule", builder.getStringAttr(pipeline.schedule));
  fields.set("cuts", builder.getArrayAttr(cuts));
  fields.set("loop_seconds", builder.getF64FloatAttr(pipeline.seconds));
  fields.set("bubble", builder.getF64FloatAttr(pipeline.timeline.bubble()));
  fields.set("transposed", builder.getStrArrayAttr(SmallVector<StringRef>(transposed)));
  if (const std::optional<schedule::Block> &block = pipeline.block) {
    fields.set("untransposed_seconds", builder.getF64FloatAttr(pipeline.untransposedSeconds));
    fields.set("transpose_share",
               builder.getStringAttr(block->sharing == schedule::Sharing::First ? "first" : "all"));
    StringRef backward =
        block->backwardBy == schedule::BlockBackward::Owner ? "owner" : "recompute";
    fields.set("transpose_backward", builder.getStringAttr(block->isTrained ? backward : "none"));
  }
  return fields.getDictionary(builder.getContext());
}

namespace {
struct CutStages : impl::CutStagesBase<CutStages> {
  using Base::Base;

  InFlightDiagnostic error() { return emitError(UnknownLoc::get(&getContext())); }

  LogicalResult checkOptions(int64_t ranks) {
    if (ranks == 1 && (schedule != "auto" || chunks != 0 || !split.empty() || !transpose.empty()))
      return error() << "--schedule, --chunks, --split and --transpose need a pipeline; add an "
                        "axis such as pp=2 to --mesh";
    if (llvm::is_contained(split, "") || llvm::is_contained(transpose, ""))
      return error() << "--split and --transpose take names of modules, but one is empty";
    if (transpose.empty() && !(share.empty() && backward.empty()))
      return error() << "--transpose-share and --transpose-backward need --transpose MODULE";
    if (!llvm::is_contained({"", "all", "first"}, StringRef(share)))
      return error() << "--transpose-share is 'all' or 'first', not '" << share << "'";
    if (!llvm::is_contained({"", "recompute", "owner"}, StringRef(backward)))
      return error() << "--transpose-backward is 'recompute' or 'owner', not '" << backward << "'";
    return success();
  }

  FailureOr<schedule::Pipeline> plan(const Segmentation &segmentation, int64_t ranks,
                                     bool transposes) {
    schedule::Request request{.ranks = ranks,
                              .microbatches = sizeOfAxis(getOperation(), kTimeAxis),
                              .schedule = schedule,
                              .segments = segmentation.segments,
                              .cuts = segmentation.cuts};
    if (chunks != 0)
      request.chunks = chunks;
    if (transposes) {
      schedule::Block &block = request.block.emplace(segmentation.block);
      if (!share.empty())
        block.sharing = share == "all" ? schedule::Sharing::All : schedule::Sharing::First;
      if (!backward.empty())
        block.backwardBy = backward == "owner" ? schedule::BlockBackward::Owner
                                               : schedule::BlockBackward::Recompute;
    }
    try {
      return schedule::planPipeline(request);
    } catch (const std::invalid_argument &problem) {
      return error() << problem.what();
    }
  }

  /// Infinite if the model can be cut as asked only with its block.
  double secondsUntransposed(int64_t stages, int64_t ranks) {
    ScopedDiagnosticHandler silence(&getContext(), [](Diagnostic &) { return success(); });
    std::optional<Segmentation> whole = findSegments(getOperation(), stages, *split, {});
    std::optional<schedule::Pipeline> pipeline;
    if (whole)
      pipeline = plan(*whole, ranks, /*transposes=*/false);
    return pipeline ? pipeline->seconds : std::numeric_limits<double>::infinity();
  }

  LogicalResult cut(func::FuncOp step) {
    const int64_t ranks = sizeOfAxis(step, kPipelineAxis);
    if (failed(checkOptions(ranks)))
      return failure();
    if (ranks == 1)
      return success();
    int64_t stages = ranks;
    try {
      stages *= chunks > 0 ? std::min<int64_t>(chunks, 1 << 20)
                           : schedule::usualChunks(schedule).value_or(1);
    } catch (const std::invalid_argument &problem) {
      return error() << problem.what();
    }
    std::optional<Segmentation> segmentation = findSegments(step, stages, *split, *transpose);
    std::optional<schedule::Pipeline> pipeline;
    if (segmentation)
      pipeline = plan(*segmentation, ranks, /*transposes=*/!transpose.empty());
    if (!segmentation || !pipeline)
      return failure();
    // The planner can only compare with the block in one piece. Untransposed, it may be cut too.
    if (pipeline->block)
      pipeline->untransposedSeconds =
          std::min(pipeline->untransposedSeconds, secondsUntransposed(stages, ranks));

    setTimeline(step, pipeline->timeline);
    step->setAttr(attr::kPipeline, describe(*segmentation, *pipeline, *transpose, Builder(step)));
    assignTasks(*segmentation, *pipeline);
    if (transpose.size() == 1 && transpose[0] == kEmptyBlock)
      transposeInputs(step);
    for (GradientOp gradient : step.getOps<GradientOp>())
      sumWithinStages(step, gradient);
    eraseDeadOps(step);
    recordReaders(step);
    return success();
  }

  void runOnOperation() override {
    if (failed(cut(getOperation())))
      signalPassFailure();
  }
};
} // namespace

} // namespace hp

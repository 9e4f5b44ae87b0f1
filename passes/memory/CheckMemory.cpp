// Needs: planned memory.
// Guarantees, without trusting the planner: every root lies in the arena; no two that are live
// together overlap, bar an op that works in place and a gradient in its bucket; and nothing reads a
// gathered bucket after its `hp.reshard`. It changes nothing.

#include "passes/Passes.h"
#include "passes/memory/Lifetimes.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_CHECKMEMORY
#include "passes/Passes.h.inc"

namespace {
struct Placed {
  const Lifetime *lifetime = nullptr;
  int64_t offset = 0;

  int64_t limit() const { return offset + lifetime->bytes; }
};
} // namespace

/// -1 if it has none.
static int64_t offsetOf(const Lifetime &lifetime) {
  if (!lifetime.root) {
    auto scratch = lifetime.op->getAttrOfType<IntegerAttr>(attr::kScratch);
    return scratch ? scratch.getInt() : -1;
  }
  auto offsets = lifetime.op->getAttrOfType<DenseI64ArrayAttr>(attr::kOffsets);
  return offsets ? offsets[cast<OpResult>(lifetime.root).getResultNumber()] : -1;
}

static bool mayOverlap(const Lifetimes &lifetimes, const Placed &earlier, const Placed &later) {
  Operation *op = later.lifetime->op;
  auto pack = dyn_cast<PackOp>(op);
  return later.lifetime->root && llvm::any_of(op->getOpOperands(), [&](OpOperand &operand) {
           if (lifetimes.layoutOf(operand.get()).root != earlier.lifetime->root)
             return false;
           if (!pack)
             return earlier.offset == later.offset && lifetimes.canOverwrite(op, operand.get()) &&
                    lifetimes.endsAt(*earlier.lifetime, op);
           int64_t slot = pack.getOffsets()[operand.getOperandNumber()] *
                          elementBytes(pack.getType().getElementType());
           return earlier.offset == later.offset + slot &&
                  lifetimes.canBePacked(pack, operand.get());
         });
}

static LogicalResult checkOverlaps(const Lifetimes &lifetimes, int64_t arenaBytes) {
  std::vector<Placed> all, live;
  for (const Lifetime &lifetime : lifetimes.all()) {
    int64_t offset = offsetOf(lifetime);
    if (offset < 0 || offset > arenaBytes - lifetime.bytes)
      return lifetime.op->emitOpError() << "has no place in the arena of " << arenaBytes
                                        << " bytes; run --hp-plan-memory first";
    if (lifetime.bytes > 0)
      all.push_back({&lifetime, offset});
  }
  std::ranges::stable_sort(all, {}, [](const Placed &placed) { return placed.lifetime->begin; });
  for (const Placed &next : all) {
    std::erase_if(live,
                  [&](const Placed &old) { return old.lifetime->end < next.lifetime->begin; });
    for (const Placed &old : live) {
      if (old.offset >= next.limit() || next.offset >= old.limit() ||
          mayOverlap(lifetimes, old, next))
        continue;
      InFlightDiagnostic error = next.lifetime->op->emitOpError();
      error << "writes bytes " << next.offset << " to " << next.limit() << ", which are in use";
      error.attachNote(old.lifetime->op->getLoc())
          << "bytes " << old.offset << " to " << old.limit() << " belong to this op";
      return error;
    }
    live.push_back(next);
  }
  return success();
}

static LogicalResult checkReshard(const Lifetimes &lifetimes, ReshardOp reshard) {
  for (const Lifetime::Read &read : lifetimes.all()[lifetimes.indexOf(reshard.getGathered())].reads)
    if (lifetimes.timeOf(read.op) > lifetimes.timeOf(reshard))
      return read.op->emitOpError("reads a gathered bucket after its hp.reshard");
  return success();
}

namespace {
struct CheckMemory : impl::CheckMemoryBase<CheckMemory> {
  void runOnOperation() override {
    func::FuncOp step = getOperation();
    auto arena = step->getAttrOfType<IntegerAttr>(attr::kArena);
    std::optional<Lifetimes> lifetimes = Lifetimes::of(step);
    if (!lifetimes || failed(checkOverlaps(*lifetimes, arena ? arena.getInt() : 0)) ||
        step.walk([&](ReshardOp op) { return WalkResult(checkReshard(*lifetimes, op)); })
            .wasInterrupted())
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace

} // namespace hp

// Needs: planned memory.
// Guarantees, without trusting the planner: every root lies in the arena; no two that are live
// together overlap, bar an op that works in place and a gradient in its bucket; the same holds for
// the instances of frames, in the order of the schedule; and nothing reads a gathered bucket after
// its `hp.reshard`. It changes nothing.

#include "passes/Passes.h"
#include "passes/memory/Frames.h"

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
             return earlier.offset == later.offset &&
                    lifetimes.canOverwrite(later.lifetime->root, operand.get()) &&
                    lifetimes.endsAt(*earlier.lifetime, op);
           int64_t slot = pack.getOffsets()[operand.getOperandNumber()] *
                          elementBytes(pack.getType().getElementType());
           return earlier.offset == later.offset + slot &&
                  lifetimes.canBePacked(pack, operand.get());
         });
}

/// `all` share one address space of `bytes`: the arena, or a frame.
static LogicalResult checkOverlaps(const Lifetimes &lifetimes, std::vector<Placed> all,
                                   int64_t bytes) {
  for (const Placed &placed : all)
    if (placed.offset < 0 || placed.offset > bytes - placed.lifetime->bytes)
      return placed.lifetime->op->emitOpError()
             << "has no place in the arena of " << bytes << " bytes; run --hp-plan-memory first";
  std::erase_if(all, [](const Placed &placed) { return placed.lifetime->bytes == 0; });
  std::vector<Placed> live;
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

/// Instances lie in the arena above `floor`, and apart from those that are live with them.
static LogicalResult checkInstances(func::FuncOp step, ArrayRef<std::vector<Placed>> members,
                                    ArrayRef<ArrayRef<int64_t>> rows, int64_t floor,
                                    int64_t arenaBytes) {
  std::optional<std::vector<ScheduleEntry>> schedule = scheduleOf(step);
  if (!schedule)
    return failure();
  std::vector<std::pair<int64_t, PackingItem>> instances;
  for (auto [number, placed, row] : llvm::enumerate(members, rows)) {
    std::set<int64_t> tasks;
    for (const Placed &member : placed)
      tasks.insert(member.lifetime->frameTasks.begin(), member.lifetime->frameTasks.end());
    for (auto [slot, life] : instancesOf(tasks, *schedule)) {
      const int64_t offset = std::cmp_less(slot + 1, row.size()) ? row[slot + 1] : -1;
      life.bytes = row.front();
      auto clashes = [&](const std::pair<int64_t, PackingItem> &other) {
        return other.second.begin <= life.end && life.begin <= other.second.end &&
               other.first < offset + life.bytes && offset < other.first + other.second.bytes;
      };
      if (offset < floor || offset > arenaBytes - life.bytes || llvm::any_of(instances, clashes))
        return step.emitError() << "frame " << number + 1 << " has no memory of its own for slot "
                                << slot;
      instances.emplace_back(offset, life);
    }
  }
  return success();
}

static LogicalResult checkArena(func::FuncOp step, const Lifetimes &lifetimes) {
  auto arena = step->getAttrOfType<IntegerAttr>(attr::kArena);
  const int64_t arenaBytes = arena ? arena.getInt() : 0;
  SmallVector<ArrayRef<int64_t>> rows;
  if (auto frames = step->getAttrOfType<ArrayAttr>(attr::kFrames))
    llvm::append_range(rows, frames.getAsRange<DenseI64ArrayAttr>());
  std::vector<std::vector<Placed>> byFrame(rows.size() + 1);
  int64_t floor = 0;
  for (const Lifetime &lifetime : lifetimes.all()) {
    const size_t frame = lifetime.root ? frameOf(cast<OpResult>(lifetime.root)) : 0;
    if (frame == 0 ? !lifetime.frameTasks.empty() : frame > rows.size() || rows[frame - 1].empty())
      return lifetime.op->emitOpError(
          "needs one of the function's frames, as it outlasts its task");
    byFrame[frame].push_back({&lifetime, offsetOf(lifetime)});
    floor = frame == 0 ? std::max(floor, byFrame[0].back().limit()) : floor;
  }
  for (auto [frame, placed] : llvm::enumerate(byFrame))
    if (failed(checkOverlaps(lifetimes, placed, frame == 0 ? arenaBytes : rows[frame - 1].front())))
      return failure();
  return rows.empty()
             ? success()
             : checkInstances(step, ArrayRef(byFrame).drop_front(), rows, floor, arenaBytes);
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
    std::optional<Lifetimes> lifetimes = Lifetimes::of(step);
    if (!lifetimes || failed(checkArena(step, *lifetimes)) ||
        step.walk([&](ReshardOp op) { return WalkResult(checkReshard(*lifetimes, op)); })
            .wasInterrupted())
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace

} // namespace hp

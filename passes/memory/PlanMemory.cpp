// Needs: layouts, and the final order of ops.
// Guarantees: each root has a byte offset in the rank's arena (`hp.offsets`), each collective that
// needs scratch memory has its own (`hp.scratch`), and the function has the arena's size
// (`hp.arena`). Roots share memory when their lifetimes are apart, and in two more cases: an op
// that works in place takes over an operand that dies there, and a gradient is computed straight
// into its bucket.
//
//   %0 = mm(...)                {hp.offsets = [320]}
//   %1 = add(%0, ...)           {hp.offsets = [320]}
//   %2 = hp.pack %1 at [16]     {hp.offsets = [256]}

#include "passes/Passes.h"
#include "passes/memory/Lifetimes.h"
#include "passes/memory/Packing.h"
#include "runtime/plan/Alignment.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_PLANMEMORY
#include "passes/Passes.h.inc"

namespace {
/// Gathers lifetimes into groups that are placed as one buffer.
class Sharing {
public:
  struct Group {
    SmallVector<size_t, 1> members;
    bool holdsPack = false;
  };

  explicit Sharing(const Lifetimes &lifetimes) : lifetimes(lifetimes) {
    for (auto [index, lifetime] : llvm::enumerate(lifetimes.all())) {
      groups.push_back({{index}, isa<PackOp>(lifetime.op)});
      groupOf.push_back(index);
      offsetInGroup.push_back(0);
      if (auto pack = dyn_cast<PackOp>(lifetime.op))
        absorbSources(pack, index);
      else if (lifetime.root)
        overwriteOperand(lifetime.op, index);
    }
  }

  std::vector<Group> groups;
  std::vector<size_t> groupOf;
  std::vector<int64_t> offsetInGroup;

private:
  void merge(size_t from, size_t into, int64_t offset) {
    for (size_t member : std::exchange(groups[from].members, {})) {
      groupOf[member] = into;
      offsetInGroup[member] += offset;
      groups[into].members.push_back(member);
    }
  }

  void absorbSources(PackOp pack, size_t group) {
    const int64_t width = elementBytes(pack.getType().getElementType());
    for (auto [source, offset] : llvm::zip_equal(pack.getSources(), pack.getOffsets())) {
      size_t from = groupOf[lifetimes.indexOf(source)];
      if (lifetimes.canBePacked(pack, source) && !groups[from].holdsPack)
        merge(from, group, offset * width);
    }
  }

  void overwriteOperand(Operation *op, size_t group) {
    auto endsHere = [&](size_t member) { return lifetimes.endsAt(lifetimes.all()[member], op); };
    for (Value operand : op->getOperands()) {
      size_t into = groupOf[lifetimes.indexOf(operand)];
      // A part of a bucket belongs to the bucket; an all-reduce takes over all of it.
      if (lifetimes.canOverwrite(op, operand) && (!groups[into].holdsPack || isa<StartOp>(op)) &&
          offsetInGroup[lifetimes.indexOf(operand)] == 0 &&
          llvm::all_of(groups[into].members, endsHere))
        return merge(group, into, 0);
    }
  }

  const Lifetimes &lifetimes;
};
} // namespace

/// The offset of each lifetime. State comes first, so that it leaves no holes among the rest.
static Packing place(const Lifetimes &lifetimes) {
  Sharing sharing(lifetimes);
  Packing arena;
  std::vector<int64_t> groupOffsets(sharing.groups.size());
  std::vector<PackingItem> items;
  std::vector<size_t> groupOfItem;
  for (auto [index, group] : llvm::enumerate(sharing.groups)) {
    if (const Lifetime &first = lifetimes.all()[index]; first.isState) {
      groupOffsets[index] = arena.bytes;
      arena.bytes += static_cast<int64_t>(llvm::alignTo(first.bytes, plan::kAlignment));
    } else if (!group.members.empty()) {
      PackingItem item{0, first.begin, first.end};
      for (size_t member : group.members) {
        const Lifetime &lifetime = lifetimes.all()[member];
        item = {std::max(item.bytes, lifetime.bytes), std::min(item.begin, lifetime.begin),
                std::max(item.end, lifetime.end)};
      }
      items.push_back(item);
      groupOfItem.push_back(index);
    }
  }
  Packing packed = pack(items, plan::kAlignment);
  for (auto [group, offset] : llvm::zip_equal(groupOfItem, packed.offsets))
    groupOffsets[group] = arena.bytes + offset;
  arena.bytes += packed.bytes;
  for (auto [group, offset] : llvm::zip_equal(sharing.groupOf, sharing.offsetInGroup))
    arena.offsets.push_back(groupOffsets[group] + offset);
  return arena;
}

namespace {
struct PlanMemory : impl::PlanMemoryBase<PlanMemory> {
  void runOnOperation() override {
    std::optional<Lifetimes> lifetimes = Lifetimes::of(getOperation());
    if (!lifetimes)
      return signalPassFailure();
    Packing arena = place(*lifetimes);
    Builder builder(&getContext());
    getOperation()->setAttr(attr::kArena, builder.getI64IntegerAttr(arena.bytes));
    for (auto [index, lifetime] : llvm::enumerate(lifetimes->all())) {
      Operation *op = lifetime.op;
      ArrayRef<int64_t> offsets = ArrayRef(arena.offsets).drop_front(index);
      if (!lifetime.root)
        op->setAttr(attr::kScratch, builder.getI64IntegerAttr(offsets.front()));
      else if (lifetime.root == op->getResult(0))
        op->setAttr(attr::kOffsets,
                    builder.getDenseI64ArrayAttr(offsets.take_front(op->getNumResults())));
    }
  }
};
} // namespace

} // namespace hp

// Groups grow greedily: first each call joins the groups that it reads, and then groups that read
// the same tensor join. Two groups join if one can move to the other, and a kernel exists for both.
// Groups are bounded in size and in reach, so the time is linear in the block's length.

#include "passes/fusion/Grouping.h"

#include "passes/fusion/Calls.h"

using namespace mlir;

namespace hp::fusion {

static constexpr size_t kMostCalls = 48, kMostTensors = 24;
/// How many other calls may stand between the first and the last of a group. Moving a call keeps
/// its operands or its results alive for longer, and this bounds what that adds to the peak.
static constexpr int64_t kReach = 5;

/// Nothing moves across tasks, loops, communication, the end of a gathered copy or a write to
/// state.
static bool isBarrier(Operation *op) {
  if (auto collective = dyn_cast<CollectiveOp>(op))
    return communicates(collective.getStep().kind);
  return !isa<AtenOp, CopyOp, UnpackOp, ConstantOp, InputOp, SeedOp, ParameterOp, BucketOp,
              BufferOp>(op);
}

namespace {
class Grouping {
public:
  Grouping(Block &block, const Layouts &layouts) : block(block), layouts(layouts) {
    int64_t distance = 0;
    for (Operation &op : block) {
      if (isFusible(&op, layouts)) {
        numbers[&op] = groups.size();
        groups.push_back({{{&op}, {}, {}}, &op, {}});
        calls.push_back(&op);
      } else if (isBarrier(&op)) {
        distance += kReach + 1;
      } else if (isa<AtenOp>(op) && !isView(&op)) {
        ++distance;
      }
      places.try_emplace(&op, Place{static_cast<int64_t>(places.size()), distance});
    }
  }

  std::vector<PlacedGroup> run() {
    for (Operation *call : calls)
      joinProducers(call);
    DenseMap<Value, Operation *> lastReaders;
    for (Operation *call : calls) {
      const int64_t elements = elementsOf(call->getResult(0), layouts);
      for (Value operand : call->getOperands()) {
        if (elementsOf(operand, layouts) != elements || layouts[operand].isBroadcast())
          continue;
        Operation *sibling = std::exchange(lastReaders[layouts[operand].root], call);
        if (sibling && elementsOf(sibling->getResult(0), layouts) == elements)
          join(sibling, call);
      }
    }
    for (PlacedGroup &placed : groups)
      admitLoneGelu(placed);
    std::erase_if(groups, [&](const PlacedGroup &placed) { return !isWorthAKernel(placed.group); });
    return std::move(groups);
  }

private:
  struct Place {
    int64_t time = 0;
    /// The calls before it that no kernel computes. A barrier counts as more than the reach.
    int64_t distance = 0;
  };

  bool isWorthAKernel(const Group &group) const {
    auto isLarge = [&](Value value) { return elementsOf(value, layouts) > 1; };
    // A call that is still alone has neither.
    return llvm::any_of(group.operands, isLarge) || llvm::any_of(group.results, isLarge);
  }

  /// On CPUs, ATen's GELU takes several times as long as its formula, so it is a group even alone.
  void admitLoneGelu(PlacedGroup &placed) const {
    if (placed.group.calls.size() != 1)
      return;
    auto call = dyn_cast<AtenOp>(placed.anchor);
    if (!call || !call.getTarget().starts_with("aten.gelu"))
      return;
    Group group = unite(placed.group, {});
    if (group.results.empty())
      return;
    if (std::optional<Kernel> kernel = describe(group, layouts))
      placed = {std::move(group), call, std::move(*kernel)};
  }

  /// When it runs, now that groups have moved; -1 if that is before the block.
  int64_t timeOf(Operation *op) const {
    op = op ? block.findAncestorOpInBlock(*op) : nullptr;
    if (auto number = numbers.find(op); number != numbers.end())
      op = groups[number->second].anchor;
    return op ? places.at(op).time : -1;
  }

  Operation *producerOf(Value value) const { return sourceOf(value).getDefiningOp(); }

  /// One producer may stand between the call and another until it has joined, so this repeats.
  void joinProducers(Operation *call) {
    for (bool grew = true; grew;) {
      grew = false;
      for (Value operand : call->getOperands())
        if (numbers.contains(producerOf(operand)))
          grew |= join(producerOf(operand), call);
    }
  }

  Group unite(const Group &first, const Group &second) const {
    Group group;
    std::ranges::merge(
        first.calls, second.calls, std::back_inserter(group.calls),
        [&](Operation *a, Operation *b) { return places.at(a).time < places.at(b).time; });
    auto isOutside = [&](Operation *op) { return !llvm::is_contained(group.calls, op); };
    for (Operation *call : group.calls) {
      for (Value operand : call->getOperands())
        if (isOutside(producerOf(operand)) && !llvm::is_contained(group.operands, operand))
          group.operands.push_back(operand);
      for (Value result : call->getResults())
        if (llvm::any_of(readsOf(result),
                         [&](OpOperand *read) { return isOutside(read->getOwner()); }))
          group.results.push_back(result);
    }
    return group;
  }

  bool canRunAt(const Group &group, Operation *anchor) const {
    const int64_t time = places.at(anchor).time;
    auto comesLater = [&](OpOperand *read) {
      return llvm::is_contained(group.calls, read->getOwner()) || timeOf(read->getOwner()) > time;
    };
    return llvm::all_of(group.operands,
                        [&](Value operand) { return timeOf(producerOf(operand)) < time; }) &&
           llvm::all_of(group.results,
                        [&](Value result) { return llvm::all_of(readsOf(result), comesLater); });
  }

  bool join(Operation *a, Operation *b) {
    if (timeOf(a) > timeOf(b))
      std::swap(a, b);
    const size_t number = numbers.at(a);
    PlacedGroup &early = groups[number], &late = groups[numbers.at(b)];
    auto isTooFar = [&](const Group &from, const Group &to) {
      return places.at(to.calls.back()).distance - places.at(from.calls.front()).distance > kReach;
    };
    if (&early == &late || early.group.calls.size() + late.group.calls.size() > kMostCalls ||
        isTooFar(early.group, late.group) || isTooFar(late.group, early.group))
      return false;
    Group group = unite(early.group, late.group);
    Operation *anchor = canRunAt(group, early.anchor) ? early.anchor : late.anchor;
    // Others count on where a group runs, so none is formed that would be dropped later.
    if (group.results.empty() || group.operands.size() + group.results.size() > kMostTensors ||
        !isWorthAKernel(group) || !canRunAt(group, anchor))
      return false;
    std::optional<Kernel> kernel = describe(group, layouts);
    if (!kernel)
      return false;
    for (Operation *call : late.group.calls)
      numbers[call] = number;
    late = {};
    early = {std::move(group), anchor, std::move(*kernel)};
    return true;
  }

  Block &block;
  const Layouts &layouts;
  DenseMap<Operation *, Place> places;
  /// The fusible ops, and the position of each one's group.
  std::vector<Operation *> calls;
  DenseMap<Operation *, size_t> numbers;
  std::vector<PlacedGroup> groups;
};
} // namespace

std::vector<PlacedGroup> findGroups(Block &block, const Layouts &layouts) {
  return Grouping(block, layouts).run();
}

} // namespace hp::fusion

// Plans a redistribution as a shortest path.
//
// Each axis that changes is at its start, replicated on the way, or at its goal, and a step moves
// some axes on. The order matters twice over: a collective is cheaper while the tensor is small,
// and an axis cannot take its new split while another's old one is in the way. Few axes change at
// once, so the search is small, and it does not depend on their sizes.

#include "ir/placement/Redistribution.h"

#include <algorithm>
#include <cassert>
#include <set>

namespace hp {
namespace {

struct Change {
  Axis axis;
  AxisState start, goal;
};

/// Sets of changes, as bits.
using Mask = uint64_t;

struct Progress {
  /// An axis that has left its start and not arrived is replicated.
  Mask left = 0;
  Mask arrived = 0;

  auto operator<=>(const Progress &) const = default;
};

/// Compared in this order.
struct Cost {
  double elements = 0;
  int collectives = 0;
  int steps = 0;

  auto operator<=>(const Cost &) const = default;
};

/// The best known way to some progress.
struct Node {
  Cost cost;
  Progress previous;
  Step step;
};

template <typename State>
bool is(const AxisState &state) {
  return std::holds_alternative<State>(state);
}

/// A reduce-scatter would reduce a stripe that stays whole once for each member, each time in
/// another order, and the copies would differ in their last bits.
bool dividesEverything(const AxisState &state) {
  const auto *split = std::get_if<Split>(&state);
  return split && std::ranges::none_of(split->stripes, [](Stripe s) { return s.block == 0; });
}

/// Lists the axes as they appear in the more divided placement, which makes most steps direct.
void orderAxes(Step &step) {
  bool gathers = step.kind == StepKind::AllGather || step.kind == StepKind::AllToAll;
  std::vector<Axis> order = (gathers ? step.from : step.to).splitAxes();
  std::ranges::sort(step.axes, {}, [&](const Axis &axis) {
    return std::pair(std::ranges::find(order, axis) - order.begin(), std::string_view(axis.name));
  });
}

/// Joins neighbours of one kind. All-to-alls are left as the search found them: one over several
/// axes can need far more padding than one for each.
std::vector<Step> mergeNeighbours(std::vector<Step> steps) {
  std::vector<Step> merged;
  for (Step &step : steps) {
    if (merged.empty() || merged.back().kind != step.kind || step.kind == StepKind::AllToAll) {
      merged.push_back(std::move(step));
      continue;
    }
    Step &last = merged.back();
    last.axes.insert(last.axes.end(), step.axes.begin(), step.axes.end());
    last.to = std::move(step.to);
    orderAxes(last);
  }
  return merged;
}

class Search {
public:
  Search(const Placement &from, const Placement &to) : from(from), to(to) {
    std::set<Axis> axes;
    for (const Placement *placement : {&from, &to}) {
      std::ranges::move(placement->splitAxes(), std::inserter(axes, axes.end()));
      axes.insert(placement->partialAxes().begin(), placement->partialAxes().end());
    }
    for (const Axis &axis : axes) {
      Change change{axis, from.along(axis.name), to.along(axis.name)};
      if (change.start != change.goal)
        changes.push_back(std::move(change));
    }
    // Two spellings of one uneven layout differ along no single axis. Their axes start afresh.
    if (rest(from) != rest(to)) {
      changes.clear();
      for (const Axis &axis : axes)
        changes.push_back({axis, from.along(axis.name), to.along(axis.name)});
    }
    assert(changes.size() < 64 && "the product of the axes' sizes fits in 64 bits");
  }

  std::vector<Step> run() {
    Mask all = select([](const Change &) { return true; });
    Progress origin{select([](const Change &c) { return is<Replicated>(c.start); }), 0};
    nodes[origin].step.to = from;
    frontier.emplace(Cost{}, origin);
    while (!frontier.empty()) {
      Progress at = frontier.extract(frontier.begin()).value().second;
      if (at.arrived != all) {
        expand(at);
        continue;
      }
      std::vector<Step> steps;
      for (; at != origin; at = nodes[at].previous)
        steps.push_back(std::move(nodes[at].step));
      std::ranges::reverse(steps);
      return mergeNeighbours(std::move(steps));
    }
    assert(false && "replicating every axis that changes is always a way");
    return {};
  }

private:
  template <typename Predicate>
  Mask select(Predicate predicate) const {
    Mask mask = 0;
    for (size_t i = 0; i < changes.size(); ++i)
      mask |= Mask{predicate(changes[i])} << i;
    return mask;
  }

  /// Replicated along every axis that changes.
  Placement rest(Placement placement) const {
    for (const Change &change : changes)
      placement = placement.without(change.axis.name);
    return placement;
  }

  void expand(Progress at) {
    Mask split = ~at.left & select([](const Change &c) { return is<Split>(c.start); });
    Mask partial = ~at.left & select([](const Change &c) { return is<Partial>(c.start); });
    Mask replicated = at.left & ~at.arrived;
    Mask toSplit = select([](const Change &c) { return is<Split>(c.goal); });
    Mask toPartial = select([](const Change &c) { return is<Partial>(c.goal); });
    Mask scatters = select([](const Change &c) { return dividesEverything(c.goal); });

    // A slice is free and makes all that follows cheaper, so there is no point in putting it off.
    for (size_t i = 0; i < changes.size(); ++i)
      if (Mask one = replicated & toSplit & (Mask{1} << i); one && take(at, StepKind::Slice, one))
        return;
    auto takeSubsets = [&](StepKind kind, Mask candidates) {
      for (Mask subset = candidates; subset != 0; subset = (subset - 1) & candidates)
        take(at, kind, subset);
    };
    takeSubsets(StepKind::ReduceScatter, partial & scatters);
    takeSubsets(StepKind::AllToAll, split & toSplit);
    takeSubsets(StepKind::AllReduce, partial);
    takeSubsets(StepKind::AllGather, split & ~toPartial);
    // Giving up a split may make way for another. Other axes become partial last.
    Mask underWay = (split | partial | replicated);
    if (underWay == ((split | replicated) & toPartial))
      take(at, StepKind::MakePartial, underWay);
    else
      takeSubsets(StepKind::MakePartial, split & toPartial);
  }

  /// Records the step of `kind` that moves the changes in `moved`, if they fit with the others.
  bool take(Progress at, StepKind kind, Mask moved) {
    bool replicates = kind == StepKind::AllGather || kind == StepKind::AllReduce;
    Mask done = replicates ? select([](const Change &c) { return is<Replicated>(c.goal); }) : moved;
    Progress next{at.left | moved, at.arrived | (moved & done)};
    auto known = nodes.find(next);
    const Node &node = nodes[at];
    if (known != nodes.end() && known->second.cost <= node.cost)
      return true;
    std::optional<Placement> reached =
        known != nodes.end() ? known->second.step.to : placementAt(next);
    if (!reached)
      return false;

    Step step{kind, {}, node.step.to, std::move(*reached)};
    for (size_t i = 0; i < changes.size(); ++i)
      if (moved >> i & 1)
        step.axes.push_back(changes[i].axis);
    if (step.axes.size() > 1)
      orderAxes(step);
    Cost cost{node.cost.elements + static_cast<double>(step.sentElements()),
              node.cost.collectives + (communicates(kind) ? 1 : 0), node.cost.steps + 1};
    if (known != nodes.end()) {
      if (known->second.cost <= cost)
        return true;
      frontier.erase({known->second.cost, next});
    }
    nodes[next] = {cost, at, std::move(step)};
    frontier.emplace(cost, next);
    return true;
  }

  /// Works from one end by taking axes away where it can, as that never fails.
  std::optional<Placement> placementAt(Progress at) const {
    bool allLeft = at.left == select([](const Change &) { return true; });
    std::optional<Placement> placement = allLeft ? to : from;
    Mask absent = allLeft ? ~at.arrived : at.left;
    for (size_t i = 0; i < changes.size(); ++i)
      if (absent >> i & 1)
        placement = placement->without(changes[i].axis.name);
    for (size_t i = 0; !allLeft && placement && i < changes.size(); ++i)
      if (at.arrived >> i & 1)
        placement = placement->with(changes[i].axis, changes[i].goal);
    return placement;
  }

  const Placement &from, &to;
  std::vector<Change> changes;
  std::map<Progress, Node> nodes;
  std::set<std::pair<Cost, Progress>> frontier;
};

} // namespace

std::vector<Step> planRedistribution(const Placement &from, const Placement &to) {
  assert(from.shape() == to.shape());
  return from == to ? std::vector<Step>() : Search(from, to).run();
}

} // namespace hp

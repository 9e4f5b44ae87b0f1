#include "ir/placement/Redistribution.h"

#include "test/unit/placement/RandomPlacements.h"

#include <gmock/gmock.h>

#include <limits>
#include <set>

namespace hp::test {
namespace {

using testing::HasSubstr;
using testing::Optional;

const Axis kFsdp{"fsdp", 4}, kTime{"mb", 2};

/// Chunks of what a rank holds so far.
Placement split(const Placement &placement, const Axis &axis, int64_t dim) {
  const Dimension &dimension = placement.dims()[dim];
  Split chunks = Split::inChunks(dim, dimension.localSize(), axis.size);
  chunks.stripes[0].size = dimension.size();
  return placement.with(axis, chunks).value();
}

Placement partial(const Placement &placement, std::vector<Axis> axes,
                  Reduction reduction = Reduction::Sum) {
  return {placement.dims(), std::move(axes), reduction};
}

std::string plan(const Placement &from, const Placement &to) {
  std::string text;
  for (const Step &step : planRedistribution(from, to)) {
    text += (text.empty() ? "" : " ") + std::string(nameOf(step.kind));
    for (const Axis &axis : step.axes)
      text += (&axis == &step.axes.front() ? "(" : ",") + axis.name;
    text += ")";
  }
  return text;
}

/// A tensor spread over a mesh, on which steps act by their definitions.
class Simulation {
public:
  /// Values by global index.
  using Local = std::map<int64_t, double>;

  Simulation(const std::vector<Axis> &axes, const Placement &placement) {
    for (const Coordinates &at : positionsOn(axes))
      for (Local &local = locals[at]; int64_t element : elementsAt(placement, at)) {
        int64_t hash = element;
        for (const Axis &axis : placement.partialAxes())
          hash = hash * 7 + at.at(axis.name) * (element + 3);
        // Of mixed sign, and divisible by every group's size.
        local[element] = static_cast<double>((hash % 19 - 9) * 5184);
      }
  }

  /// The values at `at`, with all pending reductions done.
  Local resolved(const Placement &placement, const Coordinates &at) const {
    return reduce(groupOf(at, placement.partialAxes()), placement.reduction());
  }

  void run(const Step &step) {
    std::map<Coordinates, Local> next;
    for (const auto &[at, own] : locals) {
      std::vector<Coordinates> group = groupOf(at, step.axes);
      Local available = own;
      if (step.kind == StepKind::AllGather || step.kind == StepKind::AllToAll)
        for (const Coordinates &member : group)
          available.insert(locals.at(member).begin(), locals.at(member).end());
      if (step.kind == StepKind::ReduceScatter || step.kind == StepKind::AllReduce)
        available = reduce(group, step.from.reduction());
      for (Local &local = next[at]; int64_t element : elementsAt(step.to, at))
        local[element] = step.kind == StepKind::MakePartial
                             ? termOf(element, at, group, step.to.reduction())
                             : available.at(element);
    }
    locals = std::move(next);
  }

private:
  static std::vector<Coordinates> groupOf(const Coordinates &at, const std::vector<Axis> &axes) {
    std::vector<Coordinates> group = positionsOn(axes);
    for (Coordinates &member : group)
      member.insert(at.begin(), at.end());
    return group;
  }

  Local reduce(const std::vector<Coordinates> &group, Reduction reduction) const {
    Local result = locals.at(group.front());
    for (auto &[element, value] : result) {
      for (size_t member = 1; member < group.size(); ++member) {
        double term = locals.at(group[member]).at(element);
        value = reduction == Reduction::Max   ? std::max(value, term)
                : reduction == Reduction::Min ? std::min(value, term)
                                              : value + term;
      }
      value /= reduction == Reduction::Average ? static_cast<double>(group.size()) : 1;
    }
    return result;
  }

  /// The first member that holds an element contributes it.
  double termOf(int64_t element, const Coordinates &at, const std::vector<Coordinates> &group,
                Reduction reduction) const {
    auto holds = [&](const Coordinates &member) { return locals.at(member).contains(element); };
    if (*std::ranges::find_if(group, holds) == at)
      return locals.at(at).at(element) *
             (reduction == Reduction::Average ? static_cast<double>(group.size()) : 1);
    double infinity = std::numeric_limits<double>::infinity();
    return reduction == Reduction::Max ? -infinity : reduction == Reduction::Min ? infinity : 0;
  }

  std::map<Coordinates, Local> locals;
};

TEST(Redistribution, OneAxisTakesOneStep) {
  Placement whole({8, 8});
  Placement rows = split(whole, kDp, 0);
  Placement sums = partial(whole, {kDp});
  EXPECT_EQ(plan(rows, rows), "");
  EXPECT_EQ(plan(whole, rows), "slice(dp)");
  EXPECT_EQ(plan(whole, sums), "make_partial(dp)");
  EXPECT_EQ(plan(rows, sums), "make_partial(dp)");
  EXPECT_EQ(plan(rows, whole), "all_gather(dp)");
  EXPECT_EQ(plan(rows, split(whole, kDp, 1)), "all_to_all(dp)");
  EXPECT_EQ(plan(sums, rows), "reduce_scatter(dp)");
  EXPECT_EQ(plan(sums, whole), "all_reduce(dp)");
  EXPECT_EQ(plan(sums, partial(whole, {kDp}, Reduction::Max)), "all_reduce(dp) make_partial(dp)");
}

TEST(Redistribution, CommunicatesWhileTheTensorIsSmall) {
  Placement whole({64, 12});
  EXPECT_EQ(plan(partial(whole, {kDp, kFsdp}), split(whole, kFsdp, 0)),
            "reduce_scatter(fsdp) all_reduce(dp)");
  EXPECT_EQ(plan(partial(whole, {kDp}), split(whole, kTp, 1)), "slice(tp) all_reduce(dp)");
  EXPECT_EQ(plan(partial(split(whole, kTp, 1), {kDp}), whole), "all_reduce(dp) all_gather(tp)");
  EXPECT_EQ(plan(split(whole, kDp, 0), split(whole, kTp, 1)), "slice(tp) all_gather(dp)");
  // Here the old split is in the way of the new one.
  EXPECT_EQ(plan(split(whole, kDp, 1), split(whole, kTp, 1)), "all_gather(dp) slice(tp)");
}

TEST(Redistribution, AxesShareACollectiveInTheOrderOfTheirPieces) {
  Placement whole({64});
  Placement nested = split(split(whole, kFsdp, 0), kDp, 0);
  EXPECT_EQ(plan(whole, nested), "slice(fsdp,dp)");
  EXPECT_EQ(plan(nested, whole), "all_gather(fsdp,dp)");
  EXPECT_EQ(plan(partial(whole, {kDp, kFsdp}), nested), "reduce_scatter(fsdp,dp)");
  EXPECT_EQ(plan(partial(Placement(Shape{}), {kDp, kFsdp}), Placement(Shape{})),
            "all_reduce(dp,fsdp)");
  EXPECT_TRUE(planRedistribution(nested, whole).at(0).isDirect());
}

TEST(Redistribution, AStripeThatStaysWholeIsReducedOnce) {
  Placement whole({6});
  EXPECT_EQ(plan(partial(whole, {kDp}), whole.with(kDp, Split{0, {{4, 2}, {2, 0}}}).value()),
            "all_reduce(dp) slice(dp)");
}

TEST(Step, CountsTrafficAndScratch) {
  Placement whole({8, 12});
  Placement rows = split(whole, kFsdp, 0);
  Placement columns = split(whole, kFsdp, 1);
  Placement sums = partial(whole, {kFsdp});
  auto costs = [](StepKind kind, const Placement &from, const Placement &to) {
    Step step{kind, {kFsdp}, from, to};
    return std::pair<int, int>(step.sentElements(), step.scratchElements());
  };
  EXPECT_EQ(costs(StepKind::Slice, whole, columns), std::pair(0, 0));
  EXPECT_EQ(costs(StepKind::AllGather, rows, whole), std::pair(72, 0));
  EXPECT_EQ(costs(StepKind::AllGather, columns, whole), std::pair(72, 96));
  EXPECT_EQ(costs(StepKind::ReduceScatter, sums, rows), std::pair(72, 0));
  EXPECT_EQ(costs(StepKind::ReduceScatter, sums, columns), std::pair(72, 120));
  EXPECT_EQ(costs(StepKind::AllReduce, sums, whole), std::pair(144, 0));
  EXPECT_EQ(costs(StepKind::AllToAll, rows, columns), std::pair(18, 48));
  Placement five({5});
  EXPECT_EQ(costs(StepKind::AllGather, split(five, kFsdp, 0), five), std::pair(6, 8));
}

TEST(Step, CheckSaysWhatDoesNotFit) {
  Placement whole({8, 6});
  Placement rows = split(whole, kDp, 0);
  auto problem = [](std::vector<Axis> axes, const Placement &from, const Placement &to) {
    return Step{StepKind::AllGather, std::move(axes), from, to}.check();
  };
  EXPECT_EQ(problem({kDp}, rows, whole), std::nullopt);
  EXPECT_THAT(problem({kDp}, rows, Placement({8})), Optional(HasSubstr("shapes differ")));
  EXPECT_THAT(problem({}, rows, rows), Optional(HasSubstr("no axes")));
  EXPECT_THAT(problem({kDp}, whole, rows), Optional(HasSubstr("that change along axis 'dp'")));
  EXPECT_THAT(problem({kDp, kDp}, rows, whole), Optional(HasSubstr("twice")));
  EXPECT_THAT(problem({{"dp", 4}}, rows, whole), Optional(HasSubstr("size 4")));
  EXPECT_THAT(problem({kDp}, split(rows, kTp, 1), whole), Optional(HasSubstr("not listed")));
  EXPECT_THAT(problem({kTime}, split(whole, kTime, 0), whole), Optional(HasSubstr("in time")));
}

/// Whether the time axis can get there without communicating.
bool timeStaysLocal(const Placement &from, const Placement &to) {
  AxisState start = from.along(kTimeAxis);
  AxisState goal = to.along(kTimeAxis);
  return start == goal || std::holds_alternative<Replicated>(start) ||
         (std::holds_alternative<Split>(start) && std::holds_alternative<Partial>(goal));
}

TEST(Redistribution, RandomPlansKeepTheWholeTensor) {
  RandomPlacements random(6);
  const std::vector<std::vector<Axis>> meshes = {
      {kDp, kTp}, {kDp, kTp, kTime}, {kDp, {"cp", 2}, kTime}};
  std::set<std::pair<StepKind, bool>> seen;
  for (int trial = 0; trial < 1500; ++trial) {
    const std::vector<Axis> &axes = meshes[trial % meshes.size()];
    Shape shape = random.shape();
    Placement from = random.placement(shape, axes);
    Placement to = random.placement(shape, axes);
    if (!timeStaysLocal(from, to) || Placement(shape).localElements() > 300)
      continue;
    SCOPED_TRACE(from.str() + " -> " + to.str() + ": " + plan(from, to));

    Simulation simulation(axes, from);
    Simulation::Local whole;
    for (const Coordinates &at : positionsOn(axes))
      whole.merge(simulation.resolved(from, at));
    Placement current = from;
    std::optional<StepKind> lastKind;
    for (const Step &step : planRedistribution(from, to)) {
      ASSERT_EQ(step.from, current);
      ASSERT_EQ(step.check(), std::nullopt);
      ASSERT_TRUE(step.kind != lastKind || step.kind == StepKind::AllToAll);
      simulation.run(step);
      current = step.to;
      lastKind = step.kind;
      seen.emplace(step.kind, step.axes.size() > 1);
    }
    ASSERT_EQ(current, to);
    for (const Coordinates &at : positionsOn(axes))
      for (auto [element, value] : simulation.resolved(to, at))
        ASSERT_EQ(value, whole.at(element));
  }
  EXPECT_EQ(seen.size(), 12U) << "each kind of step, over one axis and over several";
}

} // namespace
} // namespace hp::test

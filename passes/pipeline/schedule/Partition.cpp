#include "passes/pipeline/schedule/Partition.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace hp::schedule {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

struct Costs {
  Costs(const std::vector<Segment> &segments, int64_t stages, Layout layout,
        const std::vector<double> &otherWork)
      : segments(segments), otherWork(otherWork), stages(stages), before(1) {
    for (const Segment &segment : segments)
      before.push_back(before.back() + segment.forward + segment.backward + segment.weights);
    for (int64_t stage = 0; stage < stages; ++stage)
      rank.push_back(rankOf(stage, std::ssize(otherWork), layout));
  }

  double work(int64_t begin, int64_t end) const { return before[end] - before[begin]; }

  double of(int64_t stage, int64_t begin, int64_t end) const {
    double cost = work(begin, end) + otherWork[rank[stage]] *
                                         static_cast<double>(otherWork.size()) /
                                         static_cast<double>(stages);
    if (stage > 0 && rank[stage - 1] != rank[stage])
      cost += segments[begin].transfer;
    if (stage + 1 < stages && rank[stage + 1] != rank[stage])
      cost += segments[end].transfer;
    return cost;
  }

  const std::vector<Segment> &segments;
  const std::vector<double> &otherWork;
  const int64_t stages;
  /// The work of all segments before each.
  std::vector<double> before;
  /// By stage.
  std::vector<int64_t> rank;
};

struct Partition {
  double score = 0;
  std::vector<size_t> cuts;
};

/// By dynamic programming, the partition with the lowest fold of its stages' costs, none of which
/// may exceed `bound`.
template <typename Fold>
Partition minimize(const Costs &costs, double bound, Fold fold) {
  const int64_t count = std::ssize(costs.segments), spare = count - costs.stages;
  // Stage s ends at s + 1 + i, for an i from 0 to `spare`.
  std::vector<std::vector<int64_t>> previous(costs.stages, std::vector<int64_t>(spare + 1));
  std::vector<double> scores(spare + 1, kInfinite);
  scores[0] = 0;
  for (int64_t stage = 0; stage < costs.stages; ++stage) {
    std::vector<double> next(spare + 1, kInfinite);
    for (int64_t i = 0; i <= spare; ++i) {
      const int64_t end = stage + 1 + i;
      for (int64_t j = i; j >= 0 && costs.work(stage + j, end) <= bound; --j) {
        const double cost = costs.of(stage, stage + j, end), score = fold(scores[j], cost);
        if (cost <= bound && score < next[i]) {
          next[i] = score;
          previous[stage][i] = j;
        }
      }
    }
    scores = std::move(next);
  }
  Partition best{scores[spare], std::vector<size_t>(costs.stages - 1)};
  for (int64_t stage = costs.stages - 1, i = spare; stage > 0; --stage) {
    i = previous[stage][i];
    best.cuts[stage - 1] = stage + i;
  }
  return best;
}

/// `bounds` has the first segment of each stage, and then the number of segments.
double unevenness(const Costs &costs, const std::vector<int64_t> &bounds) {
  // The busiest rank sets the pace, but long stages lengthen the warm-up.
  constexpr double kWeightOfStages = 0.25;
  std::vector<double> totals(costs.otherWork.size());
  double stageSquares = 0, rankSquares = 0;
  for (int64_t stage = 0; stage < costs.stages; ++stage) {
    if (bounds[stage] >= bounds[stage + 1])
      return kInfinite;
    const double cost = costs.of(stage, bounds[stage], bounds[stage + 1]);
    totals[costs.rank[stage]] += cost;
    stageSquares += cost * cost;
  }
  // The maximum alone would not fall while two ranks share it.
  for (double total : totals)
    rankSquares += total * total;
  const auto ranks = static_cast<double>(totals.size());
  return std::ranges::max(totals) + std::sqrt(rankSquares / ranks) +
         kWeightOfStages * std::sqrt(stageSquares * static_cast<double>(costs.stages)) / ranks;
}

} // namespace

std::vector<size_t> balanceStages(const std::vector<Segment> &segments, int64_t chunks,
                                  Layout layout, const std::vector<double> &otherWork) {
  const Costs costs(segments, chunks * std::ssize(otherWork), layout, otherWork);
  // Any partition bounds the best one, which spares the search most of its pairs.
  double bound = 0;
  for (int64_t stage = 0; stage < costs.stages; ++stage)
    bound = std::max(bound, costs.of(stage, std::ssize(segments) * stage / costs.stages,
                                     std::ssize(segments) * (stage + 1) / costs.stages));
  bound =
      minimize(costs, bound, [](double most, double cost) { return std::max(most, cost); }).score;
  constexpr double kRounding = 1 + 1e-9;
  return minimize(costs, bound * kRounding,
                  [](double sum, double cost) { return sum + cost * cost; })
      .cuts;
}

std::vector<size_t> balanceRanks(const std::vector<Segment> &segments,
                                 const std::vector<size_t> &cuts, Layout layout,
                                 const std::vector<double> &otherWork) {
  const Costs costs(segments, std::ssize(cuts) + 1, layout, otherWork);
  std::vector<int64_t> bounds = {0};
  bounds.insert(bounds.end(), cuts.begin(), cuts.end());
  bounds.push_back(std::ssize(segments));
  double lowest = unevenness(costs, bounds);
  // Shifting a run of cuts takes a segment from the stage at one end, and gives one to the other.
  // Within two turns of the layout, a run reaches every other rank.
  for (bool improved = true; improved;) {
    improved = false;
    for (int64_t first = 1; first < costs.stages; ++first) {
      for (int64_t shift : {-1, 1}) {
        std::vector<int64_t> moved = bounds;
        const int64_t end = std::min(costs.stages, first + 2 * std::ssize(otherWork));
        for (int64_t last = first; last < end; ++last) {
          moved[last] += shift;
          if (const double score = unevenness(costs, moved); score < lowest * (1 - 1e-9)) {
            lowest = score;
            bounds = moved;
            improved = true;
          }
        }
      }
    }
  }
  return {bounds.begin() + 1, bounds.end() - 1};
}

} // namespace hp::schedule

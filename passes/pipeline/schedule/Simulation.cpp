#include "passes/pipeline/schedule/Simulation.h"

#include <algorithm>
#include <stdexcept>

namespace hp::schedule {
namespace {

class Simulation {
public:
  Simulation(Timeline &timeline, const Body &body, const Block &block,
             std::optional<double> leastGap)
      : timeline(timeline), body(body), block(block), leastGap(leastGap),
        isSplit(splitsBackward(timeline)), links(2 * std::ssize(body.stages) + 2),
        results(body.microbatches * links), progress(body.ranks) {
    // Without a block, the first stage's input is there from the start.
    if (timeline.ranks.front().front().work != Work::TransposedForward)
      for (int64_t microbatch = 0; microbatch < body.microbatches; ++microbatch)
        results[microbatch * links] = Result{0, 0};
  }

  void run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int64_t rank = 0; rank < body.ranks; ++rank)
        while (advance(rank))
          moved = true;
    }
    for (int64_t rank = 0; rank < body.ranks; ++rank)
      if (progress[rank].next < timeline.ranks[rank].size())
        throw std::invalid_argument("the schedule's order cannot finish; please report this");
  }

private:
  struct Result {
    double time;
    int64_t rank;
  };
  struct Progress {
    size_t next = 0;
    double time = 0;
    /// No job before these is a TransposedForward, or a TransposedBackward, that is still to run.
    size_t nextForward = 0, nextBackward = 0;
    /// The micro-batches that have reached the rank.
    int64_t reached = 0;
  };

  /// A micro-batch's jobs form a chain. Weights and Recompute only branch off it.
  int64_t linkOf(const Job &job) const {
    switch (job.work) {
    case Work::TransposedForward:
      return 0;
    case Work::Forward:
      return 1 + job.stage;
    case Work::Backward:
      return links - 2 - job.stage;
    case Work::Weights:
      return links - 1 - job.stage;
    default:
      return links - 1;
    }
  }

  double secondsOf(const Job &job) const {
    const Stage &stage = body.stages[job.stage];
    switch (job.work) {
    case Work::Forward:
      return stage.forward;
    case Work::Backward:
      return isSplit ? stage.backward : stage.backward + stage.weights;
    case Work::Weights:
      return stage.weights;
    case Work::TransposedBackward:
      return block.backward;
    default:
      return block.forward;
    }
  }

  /// Nothing while the job that makes its input has no time yet.
  std::optional<double> arrivalOf(const Job &job, int64_t rank) const {
    if (job.work == Work::TransposedForward)
      return 0;
    const std::optional<Result> &input = results[job.microbatch * links + linkOf(job) - 1];
    if (!input)
      return std::nullopt;
    if (input->rank == rank)
      return input->time;
    const int64_t cut = job.work == Work::Backward ? job.stage + 1 : job.stage;
    return input->time + (cut == 0 ? block.transfer : body.stages[cut].transfer);
  }

  bool mayMove(const Job &job, const Progress &own) const {
    if (job.work == Work::TransposedBackward)
      return block.backwardBy == BlockBackward::Owner;
    // Results wait on stage 0, and must not pile up there.
    if (job.microbatch >= own.reached + 2 * body.ranks)
      return false;
    return !block.isTrained || block.sharing == Sharing::All || job.microbatch < body.ranks;
  }

  /// Makes the rank's first waiting job of this kind its next one, if that suits the gap. Its input
  /// has a time already, so moving it forward cannot close a cycle.
  bool fillGap(int64_t rank, Work work, double gapEnd) {
    std::vector<Job> &jobs = timeline.ranks[rank];
    Progress &own = progress[rank];
    size_t &found = work == Work::TransposedForward ? own.nextForward : own.nextBackward;
    found = std::max(found, own.next);
    while (found < jobs.size() && jobs[found].work != work)
      ++found;
    if (found == own.next || found == jobs.size() || !mayMove(jobs[found], own))
      return false;
    const std::optional<double> arrival = arrivalOf(jobs[found], rank);
    if (!arrival)
      return false;
    const double gap = gapEnd - std::max(own.time, *arrival);
    if (gap < *leastGap * secondsOf(jobs[found]) || (gap == 0 && *leastGap > 0))
      return false;
    auto at = [&](size_t position) { return jobs.begin() + static_cast<ptrdiff_t>(position); };
    std::rotate(at(own.next), at(found), at(found + 1));
    return true;
  }

  bool advance(int64_t rank) {
    std::vector<Job> &jobs = timeline.ranks[rank];
    Progress &own = progress[rank];
    if (own.next == jobs.size())
      return false;
    std::optional<double> arrival = arrivalOf(jobs[own.next], rank);
    if (!arrival)
      return false;
    const double gapEnd = std::max(own.time, *arrival);
    const bool followsRecompute = own.next > 0 && jobs[own.next - 1].work == Work::Recompute;
    if (leastGap && !followsRecompute &&
        (fillGap(rank, Work::TransposedForward, gapEnd) ||
         fillGap(rank, Work::TransposedBackward, gapEnd)))
      arrival = arrivalOf(jobs[own.next], rank);

    Job &job = jobs[own.next++];
    job.start = std::max(own.time, *arrival);
    job.end = own.time = job.start + secondsOf(job);
    if (job.work == Work::Forward)
      own.reached = std::max(own.reached, job.microbatch + 1);
    if (job.work != Work::Weights)
      results[job.microbatch * links + linkOf(job)] = Result{job.end, rank};
    return true;
  }

  Timeline &timeline;
  const Body &body;
  const Block &block;
  const std::optional<double> leastGap;
  const bool isSplit;
  const int64_t links;
  /// By micro-batch and link.
  std::vector<std::optional<Result>> results;
  std::vector<Progress> progress;
};

} // namespace

void simulate(Timeline &timeline, const Body &body, const Block &block,
              std::optional<double> leastGap) {
  Simulation(timeline, body, block, leastGap).run();
}

} // namespace hp::schedule

// A rank that stops for the block stalls its neighbours. So all owners stop at the same moment of
// the body's timeline, once for each round of micro-batches, and the step grows by one job a round
// instead of one for each owner. The jobs before a moment never wait for those after it, so this
// cannot deadlock. The simulation then moves what it can into earlier idle time.

#include "passes/pipeline/schedule/Transposition.h"

#include "passes/pipeline/schedule/Simulation.h"

#include <algorithm>

namespace hp::schedule {
namespace {

struct Ownership {
  Ownership(const Block &block, int64_t ranks, int64_t microbatches)
      : block(block), owners(std::min(ranks, microbatches)) {}

  bool isConnected(int64_t microbatch) const {
    return block.sharing == Sharing::First && microbatch >= owners;
  }
  bool isRecomputed(int64_t microbatch) const {
    return block.isTrained && block.backwardBy == BlockBackward::Recompute &&
           !isConnected(microbatch);
  }
  int64_t forwardRank(int64_t microbatch) const {
    return isConnected(microbatch) ? 0 : microbatch % owners;
  }
  int64_t backwardRank(int64_t microbatch) const {
    return isRecomputed(microbatch) ? 0 : forwardRank(microbatch);
  }

  const Block &block;
  const int64_t owners;
};

/// Where stage 0 has its jobs of one kind, by micro-batch.
std::vector<size_t> positionsOf(const Timeline &order, Work work) {
  std::vector<size_t> positions;
  const std::vector<Job> &jobs = order.ranks.front();
  for (size_t position = 0; position < jobs.size(); ++position)
    if (jobs[position].work == work && jobs[position].stage == 0)
      positions.push_back(position);
  return positions;
}

/// Puts each of the block's forwards at the last moment, and each backward at the first.
Timeline insertJobs(const Timeline &order, const Body &body, const Ownership &ownership) {
  const std::vector<size_t> forwards = positionsOf(order, Work::Forward);
  const std::vector<size_t> backwards = positionsOf(order, Work::Backward);
  const std::vector<Job> &first = order.ranks.front();
  // For each rank, the jobs to insert and the positions of the body's jobs that they precede.
  std::vector<std::vector<std::pair<size_t, Job>>> extras(body.ranks);
  auto insert = [&](int64_t rank, Job job, auto isEarlier) {
    const std::vector<Job> &jobs = order.ranks[rank];
    extras[rank].emplace_back(std::ranges::partition_point(jobs, isEarlier) - jobs.begin(), job);
  };

  // Forwards come first where they share a position, since stage 0 may be waiting for them.
  for (int64_t microbatch = 0; microbatch < body.microbatches; ++microbatch) {
    const Job job{Work::TransposedForward, 0, microbatch};
    const int64_t rank = ownership.forwardRank(microbatch);
    const double moment = first[forwards[microbatch - rank]].start;
    if (rank == 0)
      extras[0].emplace_back(forwards[microbatch], job);
    else
      insert(rank, job,
             [&](const Job &other) { return other.start < moment && other.end <= moment; });
  }
  for (int64_t microbatch = 0; ownership.block.isTrained && microbatch < body.microbatches;
       ++microbatch) {
    const Job job{Work::TransposedBackward, 0, microbatch};
    const int64_t rank = ownership.backwardRank(microbatch);
    const bool isAlone = ownership.isRecomputed(microbatch) || ownership.isConnected(microbatch);
    const int64_t last =
        isAlone ? microbatch
                : std::min(microbatch - rank + ownership.owners, body.microbatches) - 1;
    const double moment = first[backwards[last]].end;
    if (ownership.isRecomputed(microbatch))
      extras[0].emplace_back(backwards[last] + 1, Job{Work::Recompute, 0, microbatch});
    if (rank == 0)
      extras[0].emplace_back(backwards[last] + 1, job);
    else
      insert(rank, job,
             [&](const Job &other) { return other.start < moment || other.end <= moment; });
  }

  Timeline timeline;
  for (int64_t rank = 0; rank < body.ranks; ++rank) {
    std::ranges::stable_sort(extras[rank], {}, &std::pair<size_t, Job>::first);
    const std::vector<Job> &own = order.ranks[rank];
    std::vector<Job> &jobs = timeline.ranks.emplace_back();
    auto extra = extras[rank].begin();
    for (size_t position = 0; position <= own.size(); ++position) {
      for (; extra != extras[rank].end() && extra->first == position; ++extra)
        jobs.push_back(extra->second);
      if (position < own.size())
        jobs.push_back(own[position]);
    }
  }
  return timeline;
}

} // namespace

Timeline addBlock(const Timeline &order, const Body &body, const Block &block) {
  const Timeline latest = insertJobs(order, body, Ownership(block, body.ranks, body.microbatches));
  std::optional<Timeline> best;
  // Earlier forwards keep their results for longer, so they must be quicker, not only as quick.
  for (double leastGap : {1.0, 0.5, 0.1, 0.0}) {
    Timeline timeline = latest;
    simulate(timeline, body, block, leastGap);
    if (!best || timeline.makespan() < best->makespan() * (1 - 1e-3))
      best = std::move(timeline);
  }
  return std::move(*best);
}

std::vector<double> blockWork(const Block &block, int64_t ranks, int64_t microbatches) {
  const Ownership ownership(block, ranks, microbatches);
  const auto count = static_cast<double>(microbatches);
  std::vector<double> work(ranks);
  for (int64_t microbatch = 0; microbatch < microbatches; ++microbatch) {
    work[ownership.forwardRank(microbatch)] += block.forward / count;
    if (ownership.isRecomputed(microbatch))
      work[0] += block.forward / count;
    if (block.isTrained)
      work[ownership.backwardRank(microbatch)] += block.backward / count;
  }
  return work;
}

double exchangeSeconds(const Block &block, int64_t ranks, int64_t microbatches) {
  if (!block.isTrained)
    return 0;
  const double oneWay = static_cast<double>(std::min(ranks, microbatches) - 1) * block.broadcast;
  return block.backwardBy == BlockBackward::Owner ? 2 * oneWay : oneWay;
}

} // namespace hp::schedule

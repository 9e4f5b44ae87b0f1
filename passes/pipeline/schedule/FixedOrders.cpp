#include "passes/pipeline/schedule/FixedOrders.h"

#include "passes/pipeline/schedule/Simulation.h"

#include <algorithm>

namespace hp::schedule {
namespace {

/// A rank's jobs of one kind. Each round takes its share of the micro-batches through all chunks.
std::vector<Job> inRounds(const Body &body, int64_t rank, Work work, int64_t rounds) {
  std::vector<int64_t> stages = body.stagesOf[rank];
  if (work != Work::Forward)
    std::ranges::reverse(stages);
  std::vector<Job> jobs;
  for (int64_t round = 0; round < rounds; ++round) {
    const int64_t begin = body.microbatches * round / rounds;
    const int64_t end = body.microbatches * (round + 1) / rounds;
    for (int64_t stage : stages)
      for (int64_t microbatch = begin; microbatch < end; ++microbatch)
        jobs.push_back({work, stage, microbatch});
  }
  return jobs;
}

Timeline alternate(const Body &body, bool splits) {
  // A round with fewer micro-batches than ranks would wait for its own return to rank 0, so those
  // that are left over join the full rounds.
  const int64_t rounds = std::max<int64_t>(1, body.microbatches / body.ranks);
  const int64_t longestRound = (body.microbatches + rounds - 1) / rounds;
  // Megatron doubles each rank's lead over the next, which hides the more frequent transfers.
  const int64_t lead = body.chunks() > 1 && !splits ? 2 : 1;
  Timeline timeline;
  for (int64_t rank = 0; rank < body.ranks; ++rank) {
    const std::vector<Job> forwards = inRounds(body, rank, Work::Forward, rounds);
    const std::vector<Job> backwards = inRounds(body, rank, Work::Backward, rounds);
    const std::vector<Job> weights =
        splits ? inRounds(body, rank, Work::Weights, rounds) : std::vector<Job>();
    const int64_t warmUp = (body.chunks() - 1) * longestRound + lead * (body.ranks - 1 - rank);
    std::vector<Job> &jobs = timeline.ranks.emplace_back();
    auto take = [&](const std::vector<Job> &from, int64_t index) {
      if (index >= 0 && index < std::ssize(from))
        jobs.push_back(from[index]);
    };
    for (int64_t turn = -warmUp; turn < std::ssize(backwards) + rank; ++turn) {
      take(forwards, turn + warmUp);
      take(backwards, turn);
      take(weights, turn - rank);
    }
  }
  simulate(timeline, body);
  return timeline;
}

} // namespace

Timeline orderGPipe(const Body &body) {
  Timeline timeline;
  for (int64_t rank = 0; rank < body.ranks; ++rank) {
    std::vector<Job> &jobs = timeline.ranks.emplace_back(inRounds(body, rank, Work::Forward, 1));
    const std::vector<Job> backwards = inRounds(body, rank, Work::Backward, 1);
    jobs.insert(jobs.end(), backwards.begin(), backwards.end());
  }
  simulate(timeline, body);
  return timeline;
}

Timeline order1F1B(const Body &body) { return alternate(body, /*splits=*/false); }

Timeline orderZBH1(const Body &body) { return alternate(body, /*splits=*/true); }

Timeline orderZBV(const Body &body) {
  // The pattern needs enough micro-batches to fill the V. Leaving some out keeps it valid.
  const int64_t padded = std::max(body.microbatches, 2 * body.ranks - 1);
  Timeline timeline;
  for (int64_t rank = 0; rank < body.ranks; ++rank) {
    // Each of these stands for the next job of its kind, on the way down the V or up again.
    const int64_t down = body.stagesOf[rank][0], up = body.stagesOf[rank][1];
    Job forwardDown{Work::Forward, down}, backwardDown{Work::Backward, down};
    Job forwardUp{Work::Forward, up}, backwardUp{Work::Backward, up};
    Job weightsDown{Work::Weights, down}, weightsUp{Work::Weights, up};
    std::vector<Job> &jobs = timeline.ranks.emplace_back();
    auto repeat = [&](int64_t times, std::initializer_list<Job *> pattern) {
      for (int64_t i = 0; i < times; ++i) {
        for (Job *next : pattern) {
          if (next->microbatch < body.microbatches)
            jobs.push_back(*next);
          ++next->microbatch;
        }
      }
    };
    const int64_t below = body.ranks - rank;
    repeat(2 * below - 1, {&forwardDown});
    repeat(rank, {&forwardUp, &forwardDown});
    repeat(below, {&forwardUp, &backwardUp, &weightsUp});
    repeat(padded - body.ranks,
           {&forwardDown, &backwardDown, &weightsDown, &forwardUp, &backwardUp, &weightsUp});
    repeat(rank, {&backwardDown, &backwardUp});
    repeat(below, {&backwardDown, &weightsDown});
    repeat(rank, {&weightsUp, &weightsDown});
  }
  simulate(timeline, body);
  return timeline;
}

} // namespace hp::schedule

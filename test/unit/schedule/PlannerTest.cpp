#include "test/unit/schedule/RandomRequest.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <numeric>

namespace hp::schedule {
namespace {

using enum Work;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Key = std::tuple<Work, int64_t, int64_t>;

constexpr double kRounding = 1e-9;

/// Checks a pipeline against its request, without the planner's own model of stages.
class Audit {
public:
  Audit(const Request &request, const Pipeline &pipeline) : request(request), pipeline(pipeline) {
    for (size_t i = 0; i < request.segments.size(); ++i) {
      const Segment &segment = request.segments[i];
      if (i == 0 || std::ranges::count(pipeline.cuts, i))
        stages.push_back({.transfer = segment.transfer});
      stages.back().forward += segment.forward;
      stages.back().backward += segment.backward;
      stages.back().weights += segment.weights;
      stages.back().activationBytes += segment.activationBytes;
    }
  }

  void run() {
    ASSERT_EQ(stages.size(), pipeline.cuts.size() + 1);
    ASSERT_EQ(std::ssize(stages) % request.ranks, 0);
    ASSERT_EQ(std::ssize(pipeline.timeline.ranks), request.ranks);
    for (int64_t rank = 0; rank < request.ranks; ++rank)
      readRank(rank);
    isSplit = jobs.contains({Weights, 0, 0});
    for (int64_t microbatch = 0; microbatch < request.microbatches; ++microbatch) {
      checkBody(microbatch);
      if (pipeline.block)
        checkBlock(*pipeline.block, microbatch);
    }
    EXPECT_EQ(expected, jobs.size());
    if (request.schedule == "auto")
      for (const std::vector<Job> &own : pipeline.timeline.ranks)
        checkActivations(own, request.activationLimit.value_or(request.ranks));
  }

private:
  struct Placed {
    Job job;
    int64_t rank;
    size_t position;
  };

  void readRank(int64_t rank) {
    const std::vector<Job> &own = pipeline.timeline.ranks[rank];
    std::map<std::pair<Work, int64_t>, int64_t> next;
    for (size_t position = 0; position < own.size(); ++position) {
      const Job &job = own[position];
      EXPECT_GE(job.start, position == 0 ? 0 : own[position - 1].end);
      EXPECT_GE(job.microbatch, std::exchange(next[{job.work, job.stage}], job.microbatch + 1));
      const Placed placed{job, rank, position};
      EXPECT_TRUE(jobs.try_emplace({job.work, job.stage, job.microbatch}, placed).second);
    }
  }

  const Placed &expectJob(const Key &key, int64_t rank, double seconds) {
    const Placed &placed = jobs.at(key);
    ++expected;
    EXPECT_EQ(placed.rank, rank);
    EXPECT_NEAR(placed.job.end - placed.job.start, seconds, kRounding);
    return placed;
  }

  static void expectAfter(const Placed &later, const Placed &earlier, double delay) {
    if (later.rank == earlier.rank)
      EXPECT_GT(later.position, earlier.position);
    else
      EXPECT_GE(later.job.start + kRounding, earlier.job.end + delay);
  }

  void checkBody(int64_t m) {
    for (int64_t s = 0; s < std::ssize(stages); ++s) {
      const Segment &stage = stages[s];
      const int64_t rank = s < request.ranks ? s : jobs.at({Forward, s, 0}).rank;
      const Placed &forward = expectJob({Forward, s, m}, rank, stage.forward);
      const Placed &backward =
          expectJob({Backward, s, m}, rank, stage.backward + (isSplit ? 0 : stage.weights));
      expectAfter(backward, forward, 0);
      if (isSplit)
        expectAfter(expectJob({Weights, s, m}, rank, stage.weights), backward, 0);
      if (s > 0) {
        expectAfter(forward, jobs.at({Forward, s - 1, m}), stage.transfer);
        expectAfter(jobs.at({Backward, s - 1, m}), backward, stage.transfer);
      }
    }
  }

  void checkBlock(const Block &block, int64_t m) {
    ASSERT_TRUE(block.sharing && block.backwardBy);
    EXPECT_EQ(block.sharing, request.block->sharing.value_or(*block.sharing));
    EXPECT_EQ(block.backwardBy, request.block->backwardBy.value_or(*block.backwardBy));
    const bool isConnected = block.sharing == Sharing::First && m >= request.ranks;
    const int64_t owner = isConnected ? 0 : m % request.ranks;
    expectAfter(jobs.at({Forward, 0, m}),
                expectJob({TransposedForward, 0, m}, owner, block.forward), block.transfer);
    if (!block.isTrained)
      return;
    const bool recomputes = block.backwardBy == BlockBackward::Recompute && !isConnected;
    const Placed &backward =
        expectJob({TransposedBackward, 0, m}, recomputes ? 0 : owner, block.backward);
    expectAfter(backward, jobs.at({Backward, 0, m}), block.transfer);
    if (recomputes) {
      EXPECT_EQ(expectJob({Recompute, 0, m}, 0, block.forward).position + 1, backward.position);
    }
  }

  void checkActivations(const std::vector<Job> &own, int64_t limit) const {
    double held = 0, peak = 0, one = 0;
    for (const Job &job : own) {
      const double bytes = stages[job.stage].activationBytes;
      held += job.work == Forward ? bytes : job.work == (isSplit ? Weights : Backward) ? -bytes : 0;
      one += job.work == Forward && job.microbatch == 0 ? bytes : 0;
      peak = std::max(peak, held);
    }
    EXPECT_LE(peak, one * (static_cast<double>(limit) + 1e-5));
  }

  const Request &request;
  const Pipeline &pipeline;
  std::vector<Segment> stages;
  std::map<Key, Placed> jobs;
  size_t expected = 0;
  bool isSplit = false;
};

std::vector<std::vector<Key>> bodyOf(const Timeline &timeline) {
  std::vector<std::vector<Key>> order;
  for (const std::vector<Job> &jobs : timeline.ranks) {
    order.emplace_back();
    for (const Job &job : jobs)
      if (job.work == Forward || job.work == Backward || job.work == Weights)
        order.back().emplace_back(job.work, job.stage, job.microbatch);
  }
  return order;
}

Request uniform(const std::string &schedule, int64_t ranks, int64_t microbatches, size_t segments) {
  return {.ranks = ranks,
          .microbatches = microbatches,
          .schedule = schedule,
          .segments = std::vector<Segment>(segments, {1, 1, 1, 1, 0})};
}

Request withForwards(const std::string &schedule, int64_t ranks, const std::vector<double> &times) {
  Request request = uniform(schedule, ranks, 32, 0);
  for (double time : times)
    request.segments.push_back({.forward = time, .backward = time});
  return request;
}

TEST(Planner, RandomRequestsGetValidTimelines) {
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Request request = randomRequest(dice);
    Audit(request, planPipeline(request)).run();
  }
}

TEST(Planner, FixedOrdersFinishForAllSmallSizes) {
  for (const char *schedule : {"interleaved", "zb-h1", "zbv"}) {
    for (int64_t ranks = 1; ranks <= 8; ++ranks) {
      for (int64_t microbatches = 1; microbatches <= 3 * ranks + 1; ++microbatches) {
        Request request = uniform(schedule, ranks, microbatches, 3 * ranks);
        if (request.schedule != "zbv")
          request.chunks = 3;
        Audit(request, planPipeline(request)).run();
      }
    }
  }
}

TEST(Planner, NamedSchedulesHaveTheirKnownMakespans) {
  // Each rank has 6 of work for each of 8 micro-batches; the rest is the bubble.
  auto bubble = [](const char *schedule) {
    return planPipeline(uniform(schedule, 4, 8, 8)).seconds - 48;
  };
  EXPECT_EQ(bubble("gpipe"), 3 * 6);
  EXPECT_EQ(bubble("1F1B"), 3 * 6);
  EXPECT_EQ(bubble("interleaved"), 3 * 6 / 2);
  EXPECT_EQ(bubble("ZB-H1"), 3 * (2 + 2 - 2));
  EXPECT_EQ(bubble("zbv"), 3 * 1);
}

TEST(Planner, ZeroBubbleSchedulesNeedNoMoreMemoryThan1F1B) {
  for (const char *schedule : {"1f1b", "zb-h1", "zbv"}) {
    Request request = uniform(schedule, 4, 12, 8);
    request.activationLimit = 4;
    EXPECT_NO_THROW(planPipeline(request)) << schedule;
    request.activationLimit = 3;
    EXPECT_THAT([&] { planPipeline(request); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("activations of 4 micro-batches")));
  }
}

TEST(Planner, AutoIsNeverSlowerThanANamedScheduleThatFits) {
  for (int seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    Request request = randomRequest(dice);
    request.block.reset();
    request.activationLimit.reset();
    const Pipeline named = planPipeline(request);
    request.schedule = "auto";
    request.cuts = named.cuts;
    request.activationLimit = request.microbatches;
    EXPECT_LE(planPipeline(request).seconds, named.seconds + 1e-6) << seed;
  }
}

TEST(Planner, AutoTakesOneChunkWhenTransfersAreSlow) {
  Request request = uniform("auto", 4, 8, 16);
  EXPECT_GT(planPipeline(request).cuts.size(), 3);
  for (Segment &segment : request.segments)
    segment.transfer = 10;
  EXPECT_EQ(planPipeline(request).cuts.size(), 3);
}

TEST(Cuts, TheCostliestStageIsAsCheapAsPossible) {
  for (int seed = 0; seed < 100; ++seed) {
    Dice dice(seed);
    std::vector<double> times(dice.between(3, 12));
    std::ranges::generate(times, [&] { return static_cast<double>(dice.between(0, 9)); });
    auto costliest = [&](auto first, auto second) {
      auto sum = [&](auto a, auto b) { return std::reduce(times.data() + a, times.data() + b); };
      return std::max({sum(0, first), sum(first, second), sum(second, times.size())});
    };
    const std::vector<size_t> cuts = planPipeline(withForwards("1f1b", 3, times)).cuts;
    for (size_t first = 1; first < times.size(); ++first)
      for (size_t second = first + 1; second < times.size(); ++second)
        EXPECT_LE(costliest(cuts[0], cuts[1]), costliest(first, second)) << seed;
  }
}

TEST(Cuts, AvoidASlowTransfer) {
  Request request = withForwards("1f1b", 2, {4, 4, 1, 4, 3});
  EXPECT_THAT(planPipeline(request).cuts, ElementsAre(2));
  request.segments[2].transfer = 5;
  EXPECT_THAT(planPipeline(request).cuts, ElementsAre(3));
}

TEST(Cuts, BalanceTheRanksTotals) {
  // The head is a stage of its own, and fills most of its rank.
  const Request request = withForwards("zbv", 2, {1, 1, 1, 1, 1, 1, 1, 1, 1, 7});
  const std::vector<size_t> cuts = planPipeline(request).cuts;
  EXPECT_EQ(cuts.front(), 1);
  EXPECT_EQ(cuts.back(), 9);
}

TEST(Cuts, GivenOnesSetTheChunks) {
  Request request = uniform("auto", 2, 4, 9);
  request.cuts = {1, 2, 3, 4, 8};
  const Pipeline pipeline = planPipeline(request);
  EXPECT_EQ(pipeline.cuts, request.cuts);
  EXPECT_THAT(pipeline.schedule, HasSubstr("3 chunks"));
}

TEST(Transpose, LeavesTheBodysOrderAsItWas) {
  for (int seed = 0; seed < 600; ++seed) {
    Dice dice(seed);
    Request request = randomRequest(dice);
    if (!request.block)
      continue;
    const Pipeline transposed = planPipeline(request);
    request.block.reset();
    request.cuts = transposed.cuts;
    ASSERT_EQ(bodyOf(transposed.timeline), bodyOf(planPipeline(request).timeline)) << seed;
  }
}

TEST(Transpose, CostsAtMostOneJobForEachRound) {
  for (const char *schedule : {"gpipe", "1f1b", "interleaved", "zb-h1", "zbv", "auto"}) {
    Request request = uniform(schedule, 4, 12, 8);
    const Pipeline plain = planPipeline(request);
    request.cuts = plain.cuts;
    request.block = Block{.forward = 5, .backward = 9, .isTrained = true};
    const Pipeline pipeline = planPipeline(request);
    EXPECT_EQ(pipeline.block->sharing, Sharing::All) << schedule;
    EXPECT_EQ(pipeline.block->backwardBy, BlockBackward::Owner) << schedule;
    EXPECT_LE(pipeline.seconds, plain.seconds + 3 * (5 + 9)) << schedule;
    EXPECT_GE(pipeline.untransposedSeconds, 12 * (5 + 9)) << schedule;
  }
}

TEST(Transpose, OwnersUseIdleTime) {
  Request request = uniform("1f1b", 4, 8, 4);
  const double plain = planPipeline(request).seconds;
  request.block = Block{.forward = 1};
  EXPECT_EQ(planPipeline(request).seconds, plain + 1);
}

TEST(Transpose, ResultsDoNotPileUp) {
  Request request = uniform("1f1b", 4, 256, 4);
  request.segments.front().forward *= 2; // The other ranks have time to run far ahead.
  request.block = Block{.forward = 0.5};
  const Timeline timeline = planPipeline(request).timeline;
  std::vector<double> readAt;
  for (const Job &job : timeline.ranks.front())
    if (job.work == Work::Forward)
      readAt.push_back(job.start);
  for (const std::vector<Job> &jobs : timeline.ranks)
    for (const Job &job : jobs)
      if (job.work == Work::TransposedForward && job.microbatch >= 2 * request.ranks) {
        EXPECT_GE(job.start, readAt[job.microbatch - 2 * request.ranks]) << job.microbatch;
      }
}

TEST(Transpose, PredictsALossForManyParametersAndLittleWork) {
  Request request = uniform("1f1b", 4, 8, 4);
  request.block = Block{.forward = 0.1, .backward = 0.1, .broadcast = 5, .isTrained = true};
  const Pipeline pipeline = planPipeline(request);
  EXPECT_EQ(pipeline.block->backwardBy, BlockBackward::Recompute);
  EXPECT_DOUBLE_EQ(pipeline.seconds, pipeline.timeline.makespan() + 3 * 5);
  EXPECT_GT(pipeline.seconds, pipeline.untransposedSeconds);
}

TEST(Planner, SaysWhyItRefuses) {
  auto expectRefusal = [](const Request &request, const char *words) {
    EXPECT_THAT([&] { planPipeline(request); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(words)));
  };
  auto cutAt = [](const char *schedule, std::vector<size_t> cuts, std::optional<int64_t> chunks) {
    Request request = uniform(schedule, 2, 4, 8);
    request.cuts = std::move(cuts);
    request.chunks = chunks;
    return request;
  };
  expectRefusal(uniform("2f2b", 2, 4, 8), "no schedule '2f2b'; use gpipe");
  expectRefusal(uniform("auto", 4, 4, 3), "at most 3 stages, too few for 4 ranks with 1 each");
  expectRefusal(uniform("zbv", 4, 4, 7), "at most 7 stages, too few for 4 ranks with 2 each");
  expectRefusal(uniform("auto", 2, 0, 8), "--microbatches must be at least 1, but is 0");
  expectRefusal(uniform("auto", 2, 1 << 30, 8), "use fewer");
  expectRefusal(withForwards("auto", 2, {1, -1}), "cost is -1");
  expectRefusal(cutAt("auto", {1, 2}, {}), "3 stages, which 2 ranks cannot share evenly");
  expectRefusal(cutAt("auto", {1, 2, 3}, 1), "2 for each of 2 ranks, but --chunks is 1");
  expectRefusal(cutAt("auto", {1, 3, 3}, {}), "leaves a stage empty");
  expectRefusal(cutAt("auto", {8}, {}), "leaves a stage empty");
  expectRefusal(cutAt("zbv", {4}, {}), "zbv gives each rank 2 stages, but --split asks for 1");
  expectRefusal(cutAt("1f1b", {}, 2), "but --chunks asks for 2");
}

} // namespace
} // namespace hp::schedule

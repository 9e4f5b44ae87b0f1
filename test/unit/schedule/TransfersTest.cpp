#include "passes/pipeline/schedule/Transfers.h"
#include "test/unit/schedule/RandomRequest.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <set>

namespace hp::schedule {
namespace {

using enum Action;
using enum Work;

/// Runs events over links that match by order alone, and on which a transfer ends only once both
/// sides have started it. No event can undo another's chance to run, so one order speaks for all.
class Network {
public:
  Network(const Timeline &timeline, const std::vector<Channel> &channels)
      : timeline(timeline), channels(channels), ranks(timeline.ranks.size()) {}

  bool finishes(const std::vector<std::vector<Event>> &events) {
    for (bool moved = true; moved;) {
      moved = false;
      for (int64_t rank = 0; rank < std::ssize(ranks); ++rank)
        for (size_t &next = ranks[rank].next;
             next < events[rank].size() && perform(rank, events[rank][next]); ++next)
          moved = true;
    }
    for (size_t rank = 0; rank < ranks.size(); ++rank)
      if (ranks[rank].next < events[rank].size())
        return false;
    return true;
  }

  void expectAllDone(int64_t microbatches) const {
    for (size_t rank = 0; rank < ranks.size(); ++rank)
      EXPECT_EQ(ranks[rank].ran.size(), timeline.ranks[rank].size());
    for (const auto &[ends, link] : links)
      EXPECT_EQ(link.sends, link.receives);
    EXPECT_EQ(finishedSends.size(), channels.size() * microbatches);
    EXPECT_EQ(finishedReceives.size(), channels.size() * microbatches);
  }

private:
  /// A channel and a micro-batch.
  using Message = std::pair<size_t, int64_t>;
  struct Link {
    std::vector<Message> sends, receives;
  };
  struct Rank {
    size_t next = 0;
    std::set<std::tuple<Work, int64_t, int64_t>> ran;
    std::set<Message> received;
  };

  void run(int64_t rank, size_t position) {
    const Job &job = timeline.ranks[rank].at(position);
    EXPECT_EQ(position, ranks[rank].ran.size());
    for (size_t index = 0; index < channels.size(); ++index) {
      if (channels[index].toWork == job.work && channels[index].toStage == job.stage) {
        EXPECT_TRUE(ranks[rank].received.contains({index, job.microbatch}));
      }
    }
    ranks[rank].ran.emplace(job.work, job.stage, job.microbatch);
  }

  bool perform(int64_t rank, const Event &event) {
    if (event.action == Action::Run) {
      run(rank, event.index);
      return true;
    }
    const Message message(event.index, event.microbatch);
    const bool isSend = event.action == StartSend || event.action == FinishSend;
    Link &link = links[isSend ? std::pair(rank, event.peer) : std::pair(event.peer, rank)];
    std::vector<Message> &own = isSend ? link.sends : link.receives;
    if (event.action == StartSend) {
      const Channel &channel = channels[event.index];
      EXPECT_TRUE(
          ranks[rank].ran.contains({channel.fromWork, channel.fromStage, event.microbatch}));
    }
    if (event.action == StartSend || event.action == StartReceive) {
      own.push_back(message);
      return true;
    }
    const auto place = std::ranges::find(own, message) - own.begin();
    if (place >= std::ssize(link.sends) || place >= std::ssize(link.receives))
      return false;
    EXPECT_TRUE((isSend ? finishedSends : finishedReceives).insert(message).second);
    if (!isSend)
      ranks[rank].received.insert(message);
    return true;
  }

  const Timeline &timeline;
  const std::vector<Channel> &channels;
  std::vector<Rank> ranks;
  std::map<std::pair<int64_t, int64_t>, Link> links;
  std::set<Message> finishedSends, finishedReceives;
};

/// Between neighbours in a micro-batch's chain, and between random jobs of it.
std::vector<Channel> randomChannels(const Pipeline &pipeline, Dice &dice) {
  std::vector<std::pair<Work, int64_t>> chain;
  if (pipeline.block)
    chain.emplace_back(TransposedForward, 0);
  for (int64_t stage = 0; stage <= std::ssize(pipeline.cuts); ++stage)
    chain.emplace_back(Forward, stage);
  for (int64_t stage = std::ssize(pipeline.cuts); stage >= 0; --stage)
    chain.emplace_back(Backward, stage);
  if (pipeline.block && pipeline.block->isTrained)
    chain.emplace_back(TransposedBackward, 0);
  std::vector<Channel> channels;
  auto connect = [&](int64_t from, int64_t to) {
    channels.push_back({chain[from].first, chain[from].second, chain[to].first, chain[to].second});
  };
  for (int64_t from = 0; from + 1 < std::ssize(chain); ++from) {
    while (dice.oneIn(4))
      connect(from, dice.between(from + 1, std::ssize(chain) - 1));
    if (!dice.oneIn(5))
      connect(from, from + 1);
  }
  return channels;
}

TEST(Transfers, FinishOnBlockingLinksInOrder) {
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Request request = randomRequest(dice);
    Pipeline pipeline = planPipeline(request);
    // Times only guide the placing, so even wrong ones must do no harm.
    if (const int64_t latest = dice.between(0, 3); dice.oneIn(4))
      for (std::vector<Job> &jobs : pipeline.timeline.ranks)
        for (Job &job : jobs)
          job.start = job.end = static_cast<double>(dice.between(0, latest));
    const std::vector<Channel> channels = randomChannels(pipeline, dice);
    Network network(pipeline.timeline, channels);
    ASSERT_TRUE(network.finishes(placeTransfers(pipeline.timeline, channels)));
    network.expectAllDone(request.microbatches);
  }
}

class TwoRanks : public testing::Test {
protected:
  std::vector<Action> actionsOf(size_t rank) const {
    const std::vector<std::vector<Event>> events = placeTransfers(timeline, channels);
    std::vector<Action> actions;
    for (const Event &event : events[rank])
      actions.push_back(event.action);
    return actions;
  }

  Timeline timeline{{{{Forward, 0, 0, 0, 2}, {Forward, 0, 1, 2, 4}, {Forward, 0, 2, 4, 6}},
                     {{Forward, 1, 0, 2, 5}, {Forward, 1, 1, 5, 8}, {Forward, 1, 2, 8, 11}}}};
  std::vector<Channel> channels = {{Forward, 0, Forward, 1}};
};

TEST_F(TwoRanks, TransfersOverlapJobs) {
  constexpr Action kRun = Action::Run;
  EXPECT_THAT(actionsOf(0), testing::ElementsAre(kRun, StartSend, kRun, StartSend, FinishSend, kRun,
                                                 StartSend, FinishSend, FinishSend));
  EXPECT_THAT(actionsOf(1),
              testing::ElementsAre(StartReceive, StartReceive, FinishReceive, kRun, StartReceive,
                                   FinishReceive, kRun, FinishReceive, kRun));
}

TEST_F(TwoRanks, TheNetworkOfTheseTestsNoticesADeadlock) {
  std::vector<std::vector<Event>> events = placeTransfers(timeline, channels);
  std::swap(events[1][0], events[1][2]);
  EXPECT_FALSE(Network(timeline, channels).finishes(events));
}

TEST_F(TwoRanks, RefusesCyclesAndMissingJobs) {
  channels.push_back({Forward, 1, Forward, 0});
  EXPECT_THROW(placeTransfers(timeline, channels), std::invalid_argument);
  EXPECT_THROW(placeTransfers(timeline, {{Forward, 0, Backward, 1}}), std::invalid_argument);
  EXPECT_THROW(placeTransfers(timeline, {{Backward, 1, Forward, 0}}), std::invalid_argument);
}

} // namespace
} // namespace hp::schedule

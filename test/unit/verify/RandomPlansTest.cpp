// Seeded random pipelines from the real scheduler, as they are and with a random edit.

#include "passes/pipeline/schedule/Planner.h"
#include "passes/pipeline/schedule/Transfers.h"
#include "passes/verify/Verifier.h"
#include "test/unit/verify/Oracle.h"
#include "test/unit/verify/Sketch.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cassert>

namespace hp::sketch {
namespace {

using schedule::Action;
using schedule::Channel;
using schedule::Work;

int64_t between(std::mt19937 &random, int64_t least, int64_t most) {
  assert(least <= most);
  return least + static_cast<int64_t>(random() % (most - least + 1));
}
template <typename Items>
auto &pick(std::mt19937 &random, Items &items) {
  return items[random() % items.size()];
}

constexpr std::array kSchedules{"gpipe", "1f1b", "interleaved", "zb-h1", "zbv"};

schedule::Request randomRequest(std::mt19937 &random) {
  schedule::Request request;
  request.ranks = between(random, 2, 4);
  request.microbatches = between(random, 1, 6);
  request.schedule = pick(random, kSchedules);
  auto seconds = [&] { return static_cast<double>(between(random, 1, 9)); };
  for (int64_t i = 0; i < 2 * request.ranks; ++i)
    request.segments.push_back({seconds(), seconds(), seconds(), 1, seconds() / 10});
  if (random() % 2 == 0)
    request.block = {.forward = seconds(), .backward = seconds(), .isTrained = random() % 2 == 0};
  return request;
}

std::vector<Channel> randomChannels(std::mt19937 &random, const schedule::Pipeline &pipeline) {
  const int64_t last = std::ssize(pipeline.cuts);
  std::vector<Channel> channels;
  auto connect = [&](int64_t from, int64_t to) {
    channels.push_back({Work::Forward, from, Work::Forward, to});
    channels.push_back({Work::Backward, to, Work::Backward, from});
  };
  for (int64_t stage = 0; stage < last; ++stage)
    connect(stage, stage + 1);
  // A second tensor across a cut, or one that skips stages.
  int64_t from = between(random, 0, last - 1);
  connect(from, between(random, from + 1, last));
  if (pipeline.block)
    channels.push_back({Work::TransposedForward, 0, Work::Forward, 0});
  if (pipeline.block && pipeline.block->isTrained)
    channels.push_back({Work::Backward, 0, Work::TransposedBackward, 0});
  return channels;
}

/// Turns one rank's events into its program.
class StageWriter {
public:
  StageWriter(Stage &stage, const Mesh &mesh, const std::vector<Channel> &channels)
      : stage(stage), tp(*mesh.find("tp")), pp(*mesh.find("pp")),
        microbatches(mesh.find(kTimeAxis)->size), channels(channels) {
    for (uint32_t label = 0; label < channels.size(); ++label) {
      uint32_t out = sent.emplace_back(framed()), in = received.emplace_back(framed());
      transfers.push_back({{Action::StartSend, define({send(out, label)}, {out})},
                           {Action::FinishSend, define({finishSend(out, label)}, {out})},
                           {Action::StartReceive, define({receive(in, label)}, {in})},
                           {Action::FinishReceive, define({finishReceive(in, label)}, {in})}});
    }
  }

  void write(const std::vector<schedule::Job> &jobs, const std::vector<schedule::Event> &events) {
    for (const schedule::Event &event : events) {
      if (event.action == Action::Run)
        stage.run(functionFor(jobs[event.index]), jobs[event.index].microbatch);
      else
        stage.run(transfers[event.index].at(event.action), event.microbatch,
                  static_cast<int32_t>(event.peer));
    }
    uint32_t terms = stage.value(partial({pp, tp}));
    uint32_t norm = stage.valueAt(0, stage.homeOf(terms).offset);
    stage.run(define({start(StepKind::AllReduce, {pp, tp}, terms, norm), waitFor(norm)}, {}));
    placeFrames();
  }

private:
  /// Four elements are even over two ranks, and leave the last of three with none.
  uint32_t framed() { return stage.framed(std::vector<uint64_t>(microbatches), split(tp, 4)); }

  uint32_t define(const Operations &body, std::vector<uint32_t> framedValues) {
    uses.push_back(std::move(framedValues));
    return stage.function("function " + std::to_string(uses.size()), body);
  }

  uint32_t functionFor(const schedule::Job &job) {
    auto [known, isNew] = functions.try_emplace({job.work, job.stage});
    if (!isNew)
      return known->second;
    std::vector<uint32_t> inputs, outputs;
    for (size_t i = 0; i < channels.size(); ++i) {
      if (channels[i].toWork == job.work && channels[i].toStage == job.stage)
        inputs.push_back(received[i]);
      if (channels[i].fromWork == job.work && channels[i].fromStage == job.stage)
        outputs.push_back(sent[i]);
    }
    if (job.work == Work::Forward)
      outputs.push_back(saved[job.stage] = framed());
    if (job.work == Work::Backward || job.work == Work::Weights)
      inputs.push_back(saved.at(job.stage));
    uint32_t shard = stage.value(split(tp, 4)), gathered = stage.value(), other = stage.value();
    Operations body{compute(inputs, {shard}),
                    start(StepKind::AllGather, {tp}, shard, gathered, stage.allocate()),
                    compute(inputs, {other}), waitFor(gathered),
                    compute({gathered, other}, outputs)};
    inputs.insert(inputs.end(), outputs.begin(), outputs.end());
    return known->second = define(body, inputs);
  }

  /// As tightly as whole tasks allow, so that most changes of order do harm.
  void placeFrames() {
    const std::vector<plan::Task> &tasks = stage.tables.schedule;
    std::map<std::pair<uint32_t, uint32_t>, size_t> lastUse;
    for (size_t i = 0; i < tasks.size(); ++i)
      for (uint32_t value : uses[tasks[i].function()])
        lastUse[{value, tasks[i].slot()}] = i;
    std::map<uint64_t, size_t> busyUntil;
    for (size_t i = 0; i < tasks.size(); ++i) {
      for (uint32_t value : uses[tasks[i].function()]) {
        uint64_t &offset =
            stage.tables.frames[stage.homeOf(value).frame - 1]->offsets[tasks[i].slot()];
        if (offset != 0)
          continue;
        auto free = std::ranges::find_if(busyUntil, [&](auto cell) { return cell.second < i; });
        offset = free == busyUntil.end() ? stage.allocate() : free->first;
        busyUntil[offset] = lastUse[{value, tasks[i].slot()}];
      }
    }
  }

  Stage &stage;
  Axis tp, pp;
  int64_t microbatches;
  const std::vector<Channel> &channels;
  /// By channel.
  std::vector<uint32_t> sent, received;
  std::vector<std::map<Action, uint32_t>> transfers;
  /// The values in frames that each function needs.
  std::vector<std::vector<uint32_t>> uses;
  std::map<std::pair<Work, int64_t>, uint32_t> functions;
  std::map<int64_t, uint32_t> saved;
};

Plan randomPlan(std::mt19937 &random, const schedule::Request &request) {
  schedule::Pipeline pipeline = schedule::planPipeline(request);
  std::vector<Channel> channels = randomChannels(random, pipeline);
  auto events = schedule::placeTransfers(pipeline.timeline, channels);

  Mesh mesh{{{"pp", request.ranks}, {"tp", between(random, 2, 3)}}};
  if (random() % 2 == 0)
    std::ranges::reverse(mesh.axes);
  mesh.axes.push_back({std::string(kTimeAxis), request.microbatches});
  Plan plan(mesh);
  for (int64_t rank = 0; rank < request.ranks; ++rank)
    StageWriter(plan[rank], mesh, channels).write(pipeline.timeline.ranks[rank], events[rank]);
  return plan;
}

template <typename Item>
void moveOne(std::mt19937 &random, std::vector<Item> &items, int64_t reach) {
  int64_t last = std::ssize(items) - 1, from = between(random, 0, last);
  int64_t to = std::clamp<int64_t>(from + between(random, -reach, reach), 0, last);
  Item item = std::move(items[from]);
  items.erase(items.begin() + from);
  items.insert(items.begin() + to, std::move(item));
}

/// Some edits do no harm.
void edit(std::mt19937 &random, plan::PlanT &plan) {
  plan::StageT &stage = *pick(random, plan.stages);
  plan::Task &task = pick(random, stage.schedule);
  const plan::Task other = pick(random, stage.schedule);
  auto &instructions = stage.functions[task.function()]->instructions;
  uint64_t cell = kCell * (random() % (stage.arena_bytes / kCell));
  switch (random() % 10) {
  case 0:
    stage.schedule.erase(stage.schedule.begin() + (&task - stage.schedule.data()));
    break;
  case 1:
    task = {task.function(), other.microbatch(), other.slot(), task.peer()};
    break;
  case 2:
    task = {task.function(), task.microbatch(), other.slot(), task.peer()};
    break;
  case 3:
    task = {task.function(), task.microbatch(), task.slot(),
            static_cast<int32_t>(random() % plan.stages.size())};
    break;
  case 4:
    moveOne(random, instructions, 3);
    break;
  case 5:
    pick(random, pick(random, stage.frames)->offsets) = cell;
    break;
  case 6:
    if (plan::InArenaT &home = *pick(random, stage.values)->home.AsInArena(); home.frame == 0)
      home.offset = cell + 4 * (random() % 4);
    break;
  default:
    moveOne(random, stage.schedule, 8);
  }
}

TEST(RandomPlans, FromTheSchedulerAreSound) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Plan plan = randomPlan(random, randomRequest(random));
    ASSERT_EQ(findFault(plan.tables()), std::nullopt);
    ASSERT_EQ(findFault(plan.tables(), Simulated::AllRanks), std::nullopt);
    ASSERT_TRUE(runsCleanly(plan.tables(), random));
  }
}

TEST(RandomPlans, OfEveryScheduleAndTranspositionEndEvenIfStartsBlock) {
  using enum schedule::Sharing;
  using enum schedule::BlockBackward;
  std::vector<std::optional<schedule::Block>> blocks{std::nullopt};
  for (schedule::Sharing sharing : {All, First}) {
    blocks.emplace_back(schedule::Block{.forward = 7, .isTrained = false})->sharing = sharing;
    for (schedule::BlockBackward by : {Recompute, Owner}) {
      auto &block =
          blocks.emplace_back(schedule::Block{.forward = 7, .backward = 9, .isTrained = true});
      block->sharing = sharing;
      block->backwardBy = by;
    }
  }
  std::mt19937 random(0);
  for (const char *name : kSchedules) {
    for (size_t variant = 0; variant < 3 * blocks.size(); ++variant) {
      SCOPED_TRACE(testing::Message() << name << ", variant " << variant);
      schedule::Request request = randomRequest(random);
      request.schedule = name;
      request.block = blocks[variant % blocks.size()];
      Plan plan = randomPlan(random, request);
      plan.tables().target = plan::Target::Cuda;
      ASSERT_EQ(findFault(plan.tables()), std::nullopt);
      ASSERT_TRUE(runsCleanly(plan.tables(), random));
    }
  }
}

TEST(RandomPlans, AfterAnEditAreJudgedAsByBruteForce) {
  std::map<std::string, int> verdicts;
  for (const char *verdict :
       {"sound", "never waits", "not in flight", "without a match", "wrong consumer",
        "cycle of waits", "reads them", "writes them", "hold something else",
        "before anything has written", "waits to start"})
    verdicts[verdict] = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    Plan original = randomPlan(random, randomRequest(random));
    for (int attempt = 0; attempt < 20; ++attempt) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", attempt " << attempt);
      plan::PlanT plan = original.tables();
      plan.target = attempt % 2 == 0 ? plan::Target::Cpu : plan::Target::Cuda;
      edit(random, plan);
      std::optional<std::string> fault = findFault(plan);
      ASSERT_EQ(findFault(plan, Simulated::AllRanks).has_value(), fault.has_value());
      ASSERT_EQ(runsCleanly(plan, random), !fault) << fault.value_or("sound");
      for (auto &[verdict, count] : verdicts)
        count += fault.value_or("sound").find(verdict) != std::string::npos;
    }
  }
  for (const auto &[verdict, count] : verdicts)
    EXPECT_GT(count, 0) << "no edit led to: " << verdict;
}

} // namespace
} // namespace hp::sketch

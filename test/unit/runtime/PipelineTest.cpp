// A plan of two stages, written by hand: running it, saving it, tracing it and damaging it.

#include "runtime/dtensor/Model.h"
#include "runtime/trace/ClockOffset.h"
#include "runtime/trace/Trace.h"
#include "test/unit/dtensor/Ranks.h"
#include "test/unit/runtime/PlanBuilder.h"

#include <nlohmann/json.hpp>

#include <fstream>
#include <unistd.h>

namespace fs = std::filesystem;

namespace hp::dtensor {
namespace {

using namespace std::chrono_literals;
using Json = nlohmann::json;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr uint32_t kMicrobatches = 3;
const Axis kData{"dp", 2}, kStages{"pp", 2}, kTime{"mb", kMicrobatches};

/// For each pair of elements of "x", the first stage sends h = first * x, and the second answers
/// g = second * h. The "gradient" of `first` is the sum of all g * x, and that of `second` of all
/// h. The first stage sends everything before it takes the answers, last first.
class TwoStages : public PlanBuilder {
public:
  explicit TwoStages(const Mesh &mesh) : PlanBuilder(mesh) {
    root.stages.clear();
    writeFirstStage();
    writeSecondStage();
  }

private:
  void writeFirstStage() {
    beginStage();
    uint32_t weight = parameter({"first"}, {2}), sum = value(terms), product = value(rows);
    parameter({"frozen"}, {3});
    uint32_t x = inFrame(rows, kMicrobatches), h = inFrame(rows, kMicrobatches);
    uint32_t g = inFrame(rows, kMicrobatches), empty = value(Shape{0});
    uint32_t forward = beginFunction("forward");
    add(plan::LoadInputT{.input = input("x", {12}), .result = x});
    call("aten.mul.Tensor", {tensor("self", x), tensor("other", weight)}, {h});
    add(plan::TransferT{.is_send = true, .value = h, .peer = -1, .label = 1});
    add(plan::TransferT{.value = g, .peer = 1, .label = 2});
    uint32_t backward = beginFunction("backward");
    add(plan::FinishTransferT{.is_send = true, .value = h, .label = 1});
    add(plan::FinishTransferT{.value = g, .label = 2});
    call("aten.mul.Tensor", {tensor("self", x), tensor("other", g)}, {product});
    add(plan::AccumulateT{.source = product, .result = sum});
    for (uint32_t microbatch = 0; microbatch < kMicrobatches; ++microbatch)
      schedule(forward, microbatch, 1);
    for (uint32_t microbatch = kMicrobatches; microbatch-- > 0;)
      schedule(backward, microbatch);
    writeEpilogue(sum);
    transfer(false, empty, 1);
    transfer(false, stage().loss, 1);
  }

  void writeSecondStage() {
    beginStage();
    uint32_t weight = parameter({"second"}, {2}), sum = value(terms);
    parameter({"frozen"}, {3});
    parameter({"unused"}, {5});
    uint32_t h = value(rows), g = value(rows);
    uint32_t answer = beginFunction("answer");
    transfer(false, h, 0, 1);
    call("aten.mul.Tensor", {tensor("self", h), tensor("other", weight)}, {g});
    add(plan::AccumulateT{.source = h, .result = sum});
    transfer(true, g, 0, 2);
    for (uint32_t microbatch = 0; microbatch < kMicrobatches; ++microbatch)
      schedule(answer, microbatch);
    writeEpilogue(sum);
    // The loss shows that this stage has its own copy of the frozen weight.
    call("aten.sum.default", {tensor("self", stage().buckets[1]->value)}, {stage().loss});
    transfer(true, value(Shape{0}), 0);
    transfer(true, stage().loss, 0);
  }

  void writeEpilogue(uint32_t sum) {
    schedule(beginFunction("epilogue"), 0);
    uint32_t gradient = value(Shape{2});
    plan::RedistributeT reduce;
    reduce.kind = plan::StepKind::AllReduce;
    reduce.axes = plan::encode(std::vector{kData});
    reduce.source = sum;
    reduce.result = gradient;
    add(std::move(reduce));
    add(plan::WaitT{.result = gradient});
    add(plan::AdamWT{.gradient = gradient,
                     .first_moment = value(Shape{2}),
                     .second_moment = value(Shape{2}),
                     .norm = value(Shape{})});
  }

  void transfer(bool isSend, uint32_t value, int32_t peer, uint32_t label = 0) {
    add(plan::TransferT{.is_send = isSend, .value = value, .peer = peer, .label = label});
    add(plan::FinishTransferT{.is_send = isSend, .value = value, .label = label});
  }

  const Layout rows{{Dimension({{12, {{"mb", kMicrobatches}, {"dp", 2}, {"", 2}}}})}, {}};
  const Layout terms{Layout(Shape{2}).dims(), {kData}};
};

class Pipeline : public testing::Test {
protected:
  Pipeline() { fs::create_directories(folder); }
  ~Pipeline() override { fs::remove_all(folder); }

  static Batch batchFor(const Model &model) {
    return {{"x", DTensor::distribute(counting({12}), model.mesh(), model.inputType("x").layout)}};
  }

  at::Tensor stored(const std::string &file, const std::string &name) const {
    StoredTensor source = openSafetensors(folder / file).at(name);
    at::Tensor whole = counting(source.shape);
    source.read(0, source.elements(), source.dtype, whole.data_ptr());
    return whole;
  }

  void checkTraining(const Mesh &grid) const;
  /// The events of five steps.
  Json trace(int64_t limit) const;

  const fs::path folder = testing::TempDir() + "hp-pipeline-" + std::to_string(getpid());
};

void Pipeline::checkTraining(const Mesh &grid) const {
  LoadedPlan plan = TwoStages(grid).load();
  onMesh(grid, [&](const DeviceMesh &mesh) {
    std::map<std::string, at::Tensor> weights{{"first", counting({2}).add(1)},
                                              {"second", counting({2}).neg()},
                                              {"frozen", counting({3})},
                                              {"unused", counting({5})}};
    Model given(plan, mesh), model(plan, mesh);
    EXPECT_THAT(model.weightNames(), ElementsAre("first", "frozen", "second", "unused"));
    for (const auto &[name, whole] : weights)
      given.setWeight(name, DTensor::distribute(whole, mesh, given.weightType(name).layout));
    given.saveWeights(folder / "weights");
    model.loadWeights(WeightFiles(folder / "weights", plan));
    for (const auto &[name, whole] : weights) {
      EXPECT_THAT(stored("weights", name), holds(whole)) << name;
      EXPECT_THAT(model.weight(name).toLocal(), holds(whole)) << name;
    }

    at::Tensor x = counting({6, 2}), h = x.mul(weights["first"]);
    std::map<std::string, at::Tensor> gradients{{"first", h.mul(weights["second"]).mul(x).sum(0)},
                                                {"second", h.sum(0)}};
    for (int step = 0; step < 2; ++step) {
      StepOutputs outputs =
          model.step(batchFor(model), {.optimizer = {.learningRate = 0}, .poison = true});
      EXPECT_EQ(outputs.loss.toLocal().item<float>(), 1 + 2 + 3);
      model.saveGradients(folder / "gradients");
      EXPECT_EQ(openSafetensors(folder / "gradients").size(), gradients.size());
      for (const auto &[name, whole] : gradients) {
        EXPECT_THAT(stored("gradients", name), holds(whole)) << name;
        EXPECT_THAT(model.gradient(name).toLocal(), holds(whole)) << name;
      }
    }
  });
}

TEST_F(Pipeline, RunsWithItsAxisOutermost) { checkTraining({{kStages, kData, kTime}}); }

TEST_F(Pipeline, RunsWithItsAxisInnermost) { checkTraining({{kData, kStages, kTime}}); }

TEST_F(Pipeline, NamesTheMissingWeightsOfAllStages) {
  std::ofstream(folder / "weights") << safetensorsHeader({});
  EXPECT_THAT(refusalOf([&] {
                WeightFiles(folder / "weights", TwoStages({{kStages, kData, kTime}}).load());
              }),
              AllOf(HasSubstr("'first' is missing"), HasSubstr("'unused' is missing")));
}

/// The first of its kind in the first stage.
template <typename Table>
Table &firstOf(PlanBuilder &builder, Table *(plan::OperationUnion::*as)()) {
  for (const auto &function : builder.root.stages.front()->functions)
    for (const auto &instruction : function->instructions)
      if (Table *table = (instruction->operation.*as)())
        return *table;
  throw Error("there is no such instruction");
}

TEST_F(Pipeline, NamesWhatIsWrongWithAPlan) {
  using Change = void (*)(PlanBuilder &, plan::StageT &);
  using plan::OperationUnion;
  const std::vector<std::pair<std::string, Change>> cases{
      {"it has 1 stages instead of 2",
       [](PlanBuilder &all, plan::StageT &) { all.root.stages.pop_back(); }},
      {"a frame takes 64 bytes at offset",
       [](PlanBuilder &, plan::StageT &first) { first.frames[0]->offsets[1] = first.arena_bytes; }},
      {"a frame is misaligned",
       [](PlanBuilder &, plan::StageT &first) { first.frames[0]->offsets[1] = 2; }},
      {"of a frame of 4", [](PlanBuilder &, plan::StageT &first) { first.frames[0]->bytes = 4; }},
      {"lies in frame 3, but there are only 2",
       [](PlanBuilder &, plan::StageT &first) { first.frames.pop_back(); }},
      {"slot 2, but has only 2",
       [](PlanBuilder &, plan::StageT &first) { first.frames[1]->offsets.pop_back(); }},
      {"outlives the step",
       [](PlanBuilder &, plan::StageT &first) {
         first.values[first.loss]->home.AsInArena()->frame = 1;
       }},
      {"the peer -1, which is no stage",
       [](PlanBuilder &, plan::StageT &first) { first.schedule[0] = {0, 0, 0, -1}; }},
      {"the peer 2, which is no stage",
       [](PlanBuilder &all, plan::StageT &) {
         firstOf(all, &OperationUnion::AsTransfer).peer = 2;
       }},
      {"value 99", [](PlanBuilder &all,
                      plan::StageT &) { firstOf(all, &OperationUnion::AsTransfer).value = 99; }},
      {"that it has not started",
       [](PlanBuilder &all, plan::StageT &) {
         firstOf(all, &OperationUnion::AsFinishTransfer).label = 5;
       }},
      {"twice", [](PlanBuilder &, plan::StageT &first) { first.schedule[1] = first.schedule[0]; }},
      {"leaves a transfer unfinished",
       [](PlanBuilder &, plan::StageT &first) { first.schedule.resize(5); }},
      {"the 3 tensors that stage 0 sends are not the 2 that stage 1 receives",
       [](PlanBuilder &all, plan::StageT &) {
         all.stage().schedule.erase(all.stage().schedule.begin());
       }},
      {"'first' is trained, but stored by stages 0 and 1",
       [](PlanBuilder &all, plan::StageT &) { all.parameter({"first"}, {2}); }},
      {"'unused' has different types",
       [](PlanBuilder &, plan::StageT &first) {
         first.buckets[1]->members[0]->names = {"unused"};
       }},
  };
  for (const auto &[cause, change] : cases) {
    TwoStages builder({{kStages, kData, kTime}});
    change(builder, *builder.root.stages.front());
    EXPECT_THAT(refusalOf([&] { builder.load(); }),
                AllOf(HasSubstr("is corrupt"), HasSubstr(cause)));
  }
}

TEST_F(Pipeline, DamageNeverGetsPastAnError) {
  const std::vector<uint8_t> sound = TwoStages({{kStages, kData, kTime}}).bytes();
  EXPECT_GT(refusalsOfDamagedCopies(sound, 5000), 2500);
}

Json Pipeline::trace(int64_t limit) const {
  constexpr int64_t kSteps = 5;
  LoadedPlan plan = TwoStages({{kData, kStages, kTime}}).load();
  onMesh(plan.mesh(), [&](const DeviceMesh &mesh) {
    Model model(plan, mesh);
    Trace recorded(plan, mesh, kSteps, limit);
    for (int64_t step = 1; step <= kSteps; ++step)
      model.step(batchFor(model), {.timings = recorded.timingsOf(step)});
    recorded.write(folder / "trace");
  });
  return Json::parse(std::ifstream(folder / "trace"))["traceEvents"];
}

std::vector<std::string> namesOf(const Json &events, int64_t rank, const std::string &category) {
  std::vector<std::string> names;
  for (const Json &event : events)
    if (event["pid"] == rank + 1 && event.value("cat", "") == category && event["ph"] != "e")
      names.push_back(event["name"]);
  return names;
}

/// On all four ranks together.
constexpr int64_t kInstructionsPerStep = int64_t{2} * (31 + 26);

TEST_F(Pipeline, ATraceKeepsTheLastStepsThatFitItsLimit) {
  Json events = trace(3 * kInstructionsPerStep - 1);
  for (int64_t rank = 0; rank < 4; ++rank)
    EXPECT_THAT(namesOf(events, rank, "step"), ElementsAre("step 4", "step 5"));
  EXPECT_THAT(namesOf(events, 3, "op"), testing::Contains("aten.mul.Tensor").Times(6));

  // Each arrow leads forward in time, to the other stage of the same replica.
  std::map<int64_t, std::map<std::string, Json>> arrows;
  for (const Json &event : events)
    if (event.value("cat", "") == "message")
      arrows[event["id"]][event["ph"]] = event;
  EXPECT_EQ(arrows.size(), 2 * 2 * 8);
  for (const auto &[id, ends] : arrows) {
    const Json &sent = ends.at("s"), &received = ends.at("f");
    EXPECT_EQ((sent["pid"].get<int>() - 1) ^ 1, received["pid"].get<int>() - 1);
    // Nobody waits for the empty tensor, which is the fourth of five that the second stage sends.
    bool isEmpty = sent["pid"].get<int>() % 2 == 0 && id / 16 % 5 == 3;
    EXPECT_TRUE(isEmpty || sent["ts"] < received["ts"]) << sent << received;
  }
}

TEST_F(Pipeline, ATraceOfAStepThatIsTooLargeLeavesOutTheOps) {
  Json events = trace(kInstructionsPerStep - 1);
  EXPECT_THAT(namesOf(events, 3, "step"), ElementsAre("step 5"));
  EXPECT_THAT(namesOf(events, 3, "op"), ElementsAre());
  EXPECT_THAT(namesOf(events, 3, "task"), ElementsAre("answer", "answer", "answer", "epilogue"));
  EXPECT_THAT(namesOf(events, 3, "collective"), ElementsAre("all_reduce along dp=2"));
  EXPECT_THAT(namesOf(events, 3, "transfer"),
              AllOf(testing::Contains("receive from rank 2").Times(3),
                    testing::Contains("send to rank 2").Times(5)));
}

TEST(ClockOffset, IsZeroForOneClockAndFindsAnother) {
  onMesh({{{"dp", 3}}}, [](const DeviceMesh &mesh) {
    if (mesh.rank() == 0) {
      EXPECT_EQ(measureClockOffset(mesh.group(), 1), 0s);
      EXPECT_EQ(std::chrono::round<std::chrono::minutes>(measureClockOffset(mesh.group(), 2)), -5h);
    } else {
      answerClockQueries(mesh.group(), [&] {
        return std::chrono::steady_clock::now() - (mesh.rank() == 2 ? 5h : 0h);
      });
    }
  });
}

} // namespace
} // namespace hp::dtensor

#include "runtime/executor/Executor.h"

#include "runtime/executor/Values.h"
#include "test/unit/runtime/PlanBuilder.h"

#include <ATen/ops/_softmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <sys/resource.h>

namespace hp {
namespace {

using plan::DType;
using testing::AllOf;
using testing::HasSubstr;

// Ops that allocate in the ways that real kernels do.

std::tuple<at::Tensor, at::Tensor> secondFirst(const at::Tensor &self) {
  at::Tensor second = self.add(2);
  return {self.add(1), second};
}
at::Tensor temporaryFirst(const at::Tensor &self) { return self.add(1).mul(self); }
at::Tensor identity(const at::Tensor &self) { return self; }
at::Tensor reversed(const at::Tensor &self) {
  at::Tensor result = at::empty_like(self).fill_(-1);
  return result.copy_(self.flip(0));
}
at::Tensor &hoard() {
  static at::Tensor kept;
  return kept;
}
at::Tensor hoarding(const at::Tensor &self) { return hoard() = self.add(1); }
at::Tensor hungry(const at::Tensor &self) { return self.repeat({1 << 22}).add(1).sum(); }

// A plan may call only ATen's ops and ours.
TORCH_LIBRARY_FRAGMENT(hyperplan, library) {
  library.def("second_first(Tensor self) -> (Tensor, Tensor)", secondFirst);
  library.def("temporary_first(Tensor self) -> Tensor", temporaryFirst);
  library.def("identity(Tensor self) -> Tensor", identity);
  library.def("reversed(Tensor self) -> Tensor", reversed);
  library.def("hoarding(Tensor self) -> Tensor", hoarding);
  library.def("hungry(Tensor self) -> Tensor", hungry);
}

/// Element i of the global batch of step s is 100 s + i. Only for inputs of one dimension.
class CountingInputs : public InputSource {
  void read(size_t, int64_t step, const Placement &placement, const Coordinates &at,
            void *into) const override {
    auto *next = static_cast<float *>(into);
    for (const Run &run : placement.dims()[0].runs(at))
      for (int64_t i = 0; i < run.length; ++i)
        *next++ = static_cast<float>(100 * step + run.start + i);
  }
};

struct Running {
  explicit Running(const PlanBuilder &builder)
      : plan(builder.load()), executor(plan, dtensor::DeviceMesh(plan.mesh())) {}

  const at::Tensor &operator[](uint32_t value) const { return executor.values()[value]; }
  /// Fills a value with distinct numbers, and returns a copy.
  at::Tensor fill(uint32_t value) const {
    const at::Tensor &target = (*this)[value];
    return target.copy_(at::arange(target.numel()).view(target.sizes()).sin()).clone();
  }
  /// Returns how many results were copied.
  int64_t step() { return executor.step(CountingInputs(), settings).copiedResults; }

  LoadedPlan plan;
  Executor executor;
  StepSettings settings;
};

MATCHER_P(holds, expected, "") { return arg.sizes() == expected.sizes() && arg.allclose(expected); }

TEST(Executor, OutKernelsWriteAnyLayoutAndOverADyingOperand) {
  PlanBuilder builder;
  uint32_t a = builder.value({3, 4}), b = builder.value({4, 5});
  uint32_t product = builder.columnMajor({3, 5}), scaled = builder.columnMajor({3, 5});
  builder.homeOf(scaled).offset = builder.homeOf(product).offset;
  builder.call("aten.mm.default", {tensor("mat2", b), tensor("self", a)}, {product});
  builder.call("aten.mul.Tensor", {tensor("self", product), real("other", 0.5)}, {scaled});
  Running run(builder);
  at::Tensor expected = run.fill(a).mm(run.fill(b)).mul(0.5);
  EXPECT_EQ(run.step(), 0);
  EXPECT_THAT(run[scaled], holds(expected));
}

TEST(Executor, KernelsThatIgnoreTheStridesOfOutAreNotTrusted) {
  PlanBuilder builder;
  uint32_t x = builder.value({3, 4});
  uint32_t soft = builder.columnMajor({3, 4}), smooth = builder.columnMajor({3, 4});
  builder.call("aten._softmax.default",
               {tensor("self", x), integer("dim", 1), boolean("half_to_float", false)}, {soft});
  builder.call("aten.gelu.default", {tensor("self", x)}, {smooth});
  Running run(builder);
  at::Tensor given = run.fill(x);
  for (int step = 0; step < 2; ++step) {
    run.step();
    EXPECT_THAT(run[soft], holds(at::_softmax(given, 1, false)));
    EXPECT_THAT(run[smooth], holds(at::gelu(given)));
  }
}

TEST(Executor, FunctionalOpsAllocateTheirPlannedMemory) {
  PlanBuilder builder;
  uint32_t x = builder.value({3, 4}), y = builder.value({3, 4}), deviation = builder.value({3, 1});
  uint32_t ids = builder.value(Shape{3}, DType::Int64), table = builder.value({7, 4});
  builder.call("aten.native_layer_norm.default",
               {tensor("input", x), integers("normalized_shape", {4}), real("eps", 1e-5)},
               {y, -1, deviation});
  builder.call("aten.arange.default",
               {integer("end", 3), argument("dtype", plan::DTypeArgumentT{.value = DType::Int64})},
               {ids});
  builder.call("aten.embedding_dense_backward.default",
               {tensor("grad_output", y), tensor("indices", ids), integer("num_weights", 7),
                integer("padding_idx", -1), boolean("scale_grad_by_freq", false)},
               {table});
  Running run(builder);
  auto [normed, mean, inverse] = at::native_layer_norm(run.fill(x), {4}, {}, {}, 1e-5);
  run.step();
  EXPECT_EQ(run.step(), 0);
  EXPECT_THAT(run[deviation], holds(inverse));
  EXPECT_THAT(run[table], holds(at::embedding_dense_backward(normed, at::arange(3), 7, -1, false)));
}

TEST(Executor, LearnsWhichAllocationBecomesWhichResult) {
  PlanBuilder builder;
  uint32_t x = builder.value(Shape{5}), first = builder.value(Shape{5});
  uint32_t second = builder.value(Shape{5}), product = builder.value(Shape{5});
  builder.call("hyperplan.second_first.default", {tensor("self", x)}, {first, second});
  builder.call("hyperplan.temporary_first.default", {tensor("self", x)}, {product});
  Running run(builder);
  for (int64_t copies : {3, 0}) {
    at::Tensor given = run.fill(x).add(copies);
    run[x].copy_(given);
    EXPECT_EQ(run.step(), copies);
    EXPECT_THAT(run[first], holds(given.add(1)));
    EXPECT_THAT(run[second], holds(given.add(2)));
    EXPECT_THAT(run[product], holds(given.add(1).mul(given)));
  }
}

TEST(Executor, AnOperandsMemoryIsNeverOffered) {
  PlanBuilder builder;
  uint32_t x = builder.value(Shape{5}), copy = builder.value(Shape{5});
  builder.call("hyperplan.identity.default", {tensor("self", x)}, {copy});
  builder.call("hyperplan.reversed.default", {tensor("self", x)}, {x});
  Running run(builder);
  at::Tensor given = run.fill(x);
  run.step();
  EXPECT_THAT(run[copy], holds(given));
  EXPECT_THAT(run[x], holds(given.flip(0)));
}

TEST(Executor, RefusesAnOpThatKeepsPlannedMemory) {
  PlanBuilder builder;
  builder.call("hyperplan.hoarding.default", {tensor("self", builder.value(Shape{5}))},
               {builder.value(Shape{5})});
  Running run(builder);
  EXPECT_THAT(refusalOf([&] { run.step(); }), HasSubstr("it kept memory"));
  hoard().reset();
}

TEST(Executor, TemporariesTakeNoPageFaultsAfterTheFirstStep) {
  PlanBuilder builder;
  builder.call("hyperplan.hungry.default", {tensor("self", builder.value(Shape{3}))},
               {builder.value(Shape{})});
  Running run(builder);
  run.step();
  rusage before{}, after{};
  getrusage(RUSAGE_SELF, &before);
  run.step();
  getrusage(RUSAGE_SELF, &after);
  // Its 96 MiB would take 48 faults even on huge pages.
  EXPECT_LT(after.ru_minflt - before.ru_minflt, 16);
}

TEST(Executor, ANumberDoesNotPromoteAScalarTensor) {
  PlanBuilder builder;
  uint32_t x = builder.value(Shape{}), y = builder.value(Shape{});
  // It has no out= overload of its own, which would hide the result's dtype.
  builder.call("aten.rsub.Tensor", {tensor("self", x), real("other", 2.5)}, {y});
  Running run(builder);
  run[x].fill_(1);
  run.step();
  EXPECT_EQ(run[y].item<float>(), 1.5F);
}

TEST(Executor, ViewsFollowTheirBaseAndMustNotCopy) {
  PlanBuilder builder;
  uint32_t x = builder.value({3, 4}), y = builder.value({4, 3});
  uint32_t turned =
      builder.view("aten.permute.default", {tensor("self", x), integers("dims", {1, 0})}, {4, 3});
  builder.add(plan::CopyT{.source = turned, .result = y});
  Running run(builder);
  at::Tensor given = run.fill(x);
  run.step();
  EXPECT_THAT(run[y], holds(given.t()));

  builder.view("aten.reshape.default", {tensor("self", turned), integers("shape", {12})}, {12});
  EXPECT_THAT(refusalOf([&] { Running{builder}; }), HasSubstr("but it copies"));
}

TEST(Executor, EmptyOperandsAreLegal) {
  PlanBuilder builder;
  uint32_t a = builder.value({3, 0}), b = builder.value({0, 2}), c = builder.value({3, 2});
  builder.call("aten.neg.default", {tensor("self", builder.value({3, 0}))}, {a});
  builder.call("aten.mm.default", {tensor("self", a), tensor("mat2", b)}, {c});
  Running run(builder);
  run.settings.poison = true;
  run.step();
  EXPECT_TRUE(run[c].eq(0).all().item<bool>());
}

TEST(Executor, FailuresShowTheOpItsArgumentsAndTheSource) {
  auto refusalOfCall = [](const std::string &target, const std::string &second, const Shape &b) {
    PlanBuilder builder;
    builder.call(target, {tensor("self", builder.value({3, 4})), tensor(second, builder.value(b))},
                 {builder.value({3, 5})});
    return refusalOf([&] { Running(builder).step(); });
  };
  EXPECT_THAT(refusalOfCall("aten.mm.default", "mat2", {6, 5}),
              AllOf(testing::StartsWith("model.py:7: block: aten.mm.default(self=float32 [3, 4], "
                                        "mat2=float32 [6, 5]) failed: "),
                    testing::Not(HasSubstr("frame #"))));
  EXPECT_THAT(refusalOfCall("aten.mm.default", "mat2", {4, 2}),
              HasSubstr("it gave float32 [3, 2], but the plan expects float32 [3, 5]"));
  EXPECT_THAT(refusalOfCall("aten.mm.default", "other", {4, 5}), HasSubstr("no argument 'other'"));
  EXPECT_THAT(refusalOfCall("aten.nope.default", "mat2", {4, 5}), HasSubstr("'aten.nope.default'"));
}

TEST(Executor, MicrobatchesReadTheirOwnRowsAndAccumulate) {
  Axis time{"mb", 3};
  PlanBuilder builder({{{"dp", 1}, time}});
  uint32_t rows = builder.value(Placement({Dimension({{6, {{"mb", 3}, {"", 2}}}})}, {}));
  builder.add(plan::LoadInputT{.input = builder.input("x", {6}), .result = rows});
  std::map<plan::Reduction, std::vector<float>> expected{{plan::Reduction::Sum, {606, 609}},
                                                         {plan::Reduction::Average, {202, 203}},
                                                         {plan::Reduction::Max, {204, 205}},
                                                         {plan::Reduction::Min, {200, 201}}};
  std::map<plan::Reduction, uint32_t> results;
  for (const auto &[reduction, numbers] : expected) {
    results[reduction] = builder.value(Shape{2});
    builder.add(
        plan::AccumulateT{.source = rows, .result = results[reduction], .reduction = reduction});
  }
  Running run(builder);
  run.step();
  run.settings.optimizer.step = 2;
  run.step();
  for (const auto &[reduction, numbers] : expected)
    EXPECT_THAT(run[results[reduction]], holds(at::tensor(numbers)));
}

/// Three micro-batches of two elements, and an empty schedule.
struct Looping : PlanBuilder {
  Looping() : PlanBuilder({{{"dp", 1}, {"mb", 3}}}) { stage().schedule.clear(); }

  void load(uint32_t result) { add(plan::LoadInputT{.input = input("x", {6}), .result = result}); }

  const Placement rows{{Dimension({{6, {{"mb", 3}, {"", 2}}}})}, {}};
  const Placement pair{Shape{2}};
};

TEST(Executor, FramesAndTheirViewsFollowTheSlot) {
  Looping builder;
  uint32_t x = builder.inFrame(builder.rows, 3), scaled = builder.inFrame(builder.pair, 3);
  uint32_t flipped = builder.inFrame(builder.pair, 3);
  uint32_t packed = builder.inFrame(Placement(Shape{3}), 3);
  uint32_t seed = builder.inFrame(builder.pair, 3, DType::Int64);
  builder.load(x);
  builder.add(plan::LoadSeedT{.result = seed});
  builder.call("aten.mul.Tensor", {tensor("self", x), integer("other", 2)}, {scaled});
  builder.call("hyperplan.reversed.default", {tensor("self", scaled)}, {flipped});
  builder.add(plan::FillT{.sources = {flipped}, .offsets = {1}, .result = packed});
  for (uint32_t microbatch : {0, 1, 2})
    builder.schedule(0, microbatch);

  // A function for each micro-batch, which sees the frame only through a view.
  uint32_t row =
      builder.view("aten.unsqueeze.default", {tensor("self", packed), integer("dim", 0)}, {1, 3});
  std::map<uint32_t, std::pair<uint32_t, uint32_t>> copies;
  for (uint32_t microbatch : {1, 0, 2}) {
    builder.schedule(builder.beginFunction("read"), microbatch);
    copies[microbatch] = {builder.value({1, 3}), builder.value(Shape{2}, DType::Int64)};
    builder.add(plan::CopyT{.source = row, .result = copies[microbatch].first});
    builder.add(plan::CopyT{.source = seed, .result = copies[microbatch].second});
  }
  Running run(builder);
  run.settings.poison = true;
  run.settings.seed = 9;
  run.step();
  EXPECT_EQ(run.step(), 0);
  for (const auto &[microbatch, values] : copies) {
    auto first = static_cast<float>(2 * (100 + 2 * microbatch));
    EXPECT_THAT(run[values.first], holds(at::tensor({0.F, first + 2, first}).view({1, 3})));
    EXPECT_THAT(run[values.second], holds(at::tensor({9, 1}, c10::kLong)));
  }
}

TEST(Executor, AccumulationStartsAtAFunctionsFirstTask) {
  Looping builder;
  uint32_t x = builder.value(builder.rows);
  uint32_t sum = builder.value(Shape{2}), term = builder.value(Shape{2});
  builder.load(x);
  builder.add(plan::AccumulateT{.source = x, .result = sum});
  builder.add(
      plan::AccumulateT{.source = x, .result = term, .reduction = plan::Reduction::Average});
  builder.schedule(0, 2);
  builder.schedule(0, 1);
  Running run(builder);
  run.step();
  run.step();
  EXPECT_THAT(run[sum], holds(at::tensor({104.F + 102, 105.F + 103})));
  EXPECT_THAT(run[term], holds(run[sum].div(3)));
}

TEST(Executor, ARanksLinkToItselfKeepsTheOrderWhicheverEndStartsFirst) {
  enum Function : uint8_t { Send, Receive, Finish };
  using Tasks = std::vector<std::pair<Function, uint32_t>>;
  auto sumOfProducts = [](const Tasks &tasks) {
    Looping builder;
    uint32_t x = builder.inFrame(builder.rows, 3), y = builder.inFrame(builder.rows, 3);
    uint32_t product = builder.value(Shape{2}), sum = builder.value(Shape{2});
    builder.load(x);
    builder.add(plan::TransferT{.is_send = true, .value = x, .peer = -1});
    builder.beginFunction("receive");
    builder.add(plan::TransferT{.value = y, .peer = 0});
    builder.beginFunction("finish");
    builder.add(plan::FinishTransferT{.value = y});
    builder.add(plan::FinishTransferT{.is_send = true, .value = x});
    builder.call("aten.mul.Tensor", {tensor("self", x), tensor("other", y)}, {product});
    builder.add(plan::AccumulateT{.source = product, .result = sum});
    for (auto [function, microbatch] : tasks)
      builder.schedule(function, microbatch, 0);
    Running run(builder);
    run.step();
    return run[sum][0].item<float>();
  };
  constexpr float kExpected = 100 * 100 + 102 * 102;
  EXPECT_EQ(
      sumOfProducts({{Send, 0}, {Send, 1}, {Receive, 0}, {Receive, 1}, {Finish, 1}, {Finish, 0}}),
      kExpected);
  EXPECT_EQ(
      sumOfProducts({{Receive, 0}, {Receive, 1}, {Send, 0}, {Finish, 0}, {Send, 1}, {Finish, 1}}),
      kExpected);
  EXPECT_THAT(refusalOf([&] {
                sumOfProducts(
                    {{Send, 0}, {Receive, 1}, {Receive, 0}, {Finish, 0}, {Send, 1}, {Finish, 1}});
              }),
              HasSubstr("before it starts the other end"));
}

TEST(Executor, FillCopiesWhatLiesElsewhereAndZeroesTheGaps) {
  PlanBuilder builder;
  uint32_t flat = builder.value(Shape{9}), apart = builder.columnMajor({2, 2});
  uint32_t inside = builder.value(Shape{2});
  builder.homeOf(inside).offset = builder.homeOf(flat).offset + 6 * sizeof(float);
  builder.add(plan::FillT{.sources = {inside, apart}, .offsets = {6, 1}, .result = flat});
  Running run(builder);
  run[flat].fill_(7);
  run[apart].copy_(at::arange(1, 5).view({2, 2}));
  run.step();
  EXPECT_THAT(run[flat], holds(at::tensor(std::vector<float>{0, 1, 2, 3, 4, 0, 7, 7, 0})));
}

TEST(Executor, PoisonSparesOnlyTheState) {
  PlanBuilder builder;
  uint32_t before = builder.value(Shape{3}), weight = builder.parameter({"w"}, {3});
  uint32_t constant = builder.value(Shape{2}, DType::UInt8), after = builder.value(Shape{3});
  builder.stage().constants.push_back(
      std::make_unique<plan::ConstantT>(plan::ConstantT{.value = constant, .data = {4, 5}}));
  Running run(builder);
  at::Tensor given = run.fill(weight);
  run.settings.poison = true;
  run.step();
  EXPECT_TRUE(run[before].isnan().all().item<bool>() && run[after].isnan().all().item<bool>());
  EXPECT_THAT(run[weight], holds(given));
  EXPECT_EQ(run[constant].sum().item<int64_t>(), 9);
}

} // namespace
} // namespace hp

// The plans are written by hand, so that they have every awkward layout at once.

#include "runtime/dtensor/Model.h"

#include "test/unit/dtensor/Ranks.h"
#include "test/unit/runtime/PlanBuilder.h"

#include <unistd.h>

namespace hp::dtensor {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const Mesh kGrid{{{"dp", 2}, {"fsdp", 2}, {"tp", 2}}};
using Members = std::vector<std::pair<std::string, Layout>>;

Layout alongTp(const Placement &placement, const Shape &shape) {
  return layoutOf({kWhole, kWhole, placement}, kGrid, shape);
}

/// Each member's gradient is the member itself, doubled.
void addBucket(PlanBuilder &builder, const Members &members, const std::vector<Axis> &shardAxes) {
  auto bucket = std::make_unique<plan::BucketT>();
  for (const auto &[name, layout] : members) {
    bucket->members.push_back(std::make_unique<plan::MemberT>(plan::MemberT{
        .names = {name, name + ".tied"}, .type = builder.type(layout), .offset = bucket->length}));
    bucket->length += layout.localElements() / 2 * 2 + 2;
  }
  bucket->shard_axes = plan::encode(shardAxes);
  Segment flat{bucket->length, {}};
  for (const Axis &axis : members.front().second.splitAxes()) {
    flat.size *= axis.size;
    flat.pieces.push_back({axis.name, axis.size});
  }
  for (const Axis &axis : shardAxes)
    flat.pieces.push_back({axis.name, axis.size});
  flat.pieces.push_back({"", bucket->length / Mesh{shardAxes}.worldSize()});
  Layout stored({Dimension(std::vector{flat})}, {});
  bucket->value = builder.value(stored);
  uint32_t gradient = builder.value(stored);
  builder.call("aten.mul.Tensor", {tensor("self", bucket->value), integer("other", 2)}, {gradient});
  builder.add(plan::AdamWT{.bucket = static_cast<uint32_t>(builder.stage().buckets.size()),
                           .gradient = gradient,
                           .first_moment = builder.value(stored),
                           .second_moment = builder.value(stored),
                           .norm = builder.stage().gradient_norm});
  builder.stage().buckets.push_back(std::move(bucket));
}

LoadedPlan planWithWeights() {
  PlanBuilder builder(kGrid);
  std::vector<Axis> fsdp{{"fsdp", 2}};
  addBucket(builder,
            {{"uneven", alongTp(kRows, {5, 3})},
             {"one row", alongTp(kRows, {1, 4})},
             {"fused", alongTp(Placement::shard(1, {{4, 2}, {3, 0}, {5, 1}}), {3, 12})},
             {"shared heads", alongTp(Placement::shard(0, {{2, 0}, {4, 2}}), {6, 2})}},
            fsdp);
  addBucket(builder, {{"plain", Layout({7, 3})}, {"scalar", Layout(Shape{})}}, fsdp);
  addBucket(builder, {{"pinned", alongTp(Placement::shard(1), {2, 3})}}, {});
  // It spans windows of the file.
  addBucket(builder, {{"large", alongTp(Placement::shard(1), {1025, 1101})}}, fsdp);
  builder.stage().buffers.push_back(std::make_unique<plan::BufferT>(
      plan::BufferT{.names = {"calls"},
                    .value = builder.value(Shape{3}, plan::DType::Int16),
                    .persistent = true}));
  return builder.load();
}

at::Tensor valuesFor(const Model &model, const std::string &name) {
  TensorType type = model.weightType(name);
  return counting(type.layout.shape(), type.dtype).mul(-std::ssize(name));
}

at::Tensor readWhole(const std::filesystem::path &path, const std::string &name) {
  StoredTensor stored = openSafetensors(path).at(name);
  at::Tensor whole = counting(stored.shape, stored.dtype);
  stored.read(0, stored.elements(), stored.dtype, whole.data_ptr());
  return whole;
}

TEST(Model, SetsReadsSavesAndLoadsWeightsAndGradientsInAnyLayout) {
  LoadedPlan plan = planWithWeights();
  std::filesystem::path folder = testing::TempDir() + "hp-model-" + std::to_string(getpid());
  std::filesystem::create_directories(folder);
  onMesh(kGrid, [&](const DeviceMesh &mesh) {
    Model model(plan, mesh);
    EXPECT_EQ(model.weightNames().size(), 9);
    for (const std::string &name : model.weightNames())
      model.setWeight(name, DTensor::distribute(valuesFor(model, name), mesh,
                                                model.weightType(name).layout, Check::Off));
    model.saveWeights(folder / "weights");

    Model loaded(plan, mesh);
    loaded.loadWeights(WeightFiles(folder / "weights", plan));
    for (const std::string &name : model.weightNames()) {
      at::Tensor whole = valuesFor(model, name);
      EXPECT_TRUE(readWhole(folder / "weights", name).equal(whole)) << name;
      DTensor weight = loaded.weight(name);
      EXPECT_TRUE(weight.toLocal().equal(partOf(whole, weight.layout(), mesh.coordinates())))
          << name;
    }
    loaded.weight("pinned.tied").zero_();
    EXPECT_THAT(loaded.weight("pinned").fullTensor(), holds(valuesFor(model, "pinned")));

    EXPECT_THAT(messageOf([&] { loaded.gradient("plain"); }), HasSubstr("before the first step"));
    loaded.step(Batch{});
    loaded.saveGradients(folder / "gradients");
    EXPECT_EQ(loaded.gradientNames().size(), 8);
    for (const std::string &name : loaded.gradientNames()) {
      at::Tensor doubled = valuesFor(model, name).mul(2);
      EXPECT_TRUE(loaded.gradient(name).fullTensor().equal(doubled)) << name;
      EXPECT_TRUE(readWhole(folder / "gradients", name).equal(doubled)) << name;
    }
    EXPECT_THAT(messageOf([&] { loaded.gradient("calls"); }), HasSubstr("no trained weight"));
  });
  std::filesystem::remove_all(folder);
}

TEST(Model, AllRanksRefuseAWeightThatDoesNotFitOnOne) {
  LoadedPlan plan = planWithWeights();
  onMesh(kGrid, [&](const DeviceMesh &mesh) {
    Model model(plan, mesh);
    auto refusal = [&](const at::Tensor &whole, const Placement &placement) {
      bool isOdd = mesh.rank() == 5;
      return messageOf([&] {
        model.setWeight("uneven", DTensor::distribute(isOdd ? whole : counting({5, 3}), mesh,
                                                      {kWhole, kWhole, isOdd ? placement : kRows},
                                                      Check::Off));
      });
    };
    EXPECT_EQ(refusal(counting({5, 3}), kWhole),
              "the weight does not fit the plan:\n  on rank 5, 'uneven' is float32 [5, 3] (dp: "
              "replicate, fsdp: replicate, tp: replicate), but the plan needs float32 [5, 3] (dp: "
              "replicate, fsdp: replicate, tp: shard(0))");
    EXPECT_THAT(refusal(counting({6, 3}), kRows), HasSubstr("'uneven' is float32 [6, 3]"));
    EXPECT_THAT(refusal(counting({5, 3}, c10::kDouble), kRows), HasSubstr("'uneven' is float64"));
    EXPECT_THAT(model.weight("uneven").fullTensor(), holds(counting({5, 3}).zero_()));
    EXPECT_THAT(messageOf([&] { model.weight("odd"); }),
                HasSubstr("no weight 'odd'; it has uneven"));
    EXPECT_THAT(messageOf([&] { model.weight(mesh.rank() == 7 ? "odd" : "plain"); }),
                HasSubstr("plain on ranks 0, 1, 2, 3, 4, 5, 6; odd on rank 7"));
    EXPECT_THAT(messageOf([&] { Model(plan, mesh["dp"]); }), HasSubstr("got the mesh dp=2;"));
  });
}

/// Reads "x" whole and by micro-batch, and never reads "spare". Its loss is the sum of what the
/// last micro-batch holds on this rank, and its gradient norm that of all of "x".
LoadedPlan planWithInputs() {
  PlanBuilder builder({{{"dp", 2}, {"fsdp", 1}, {"mb", 2}}});
  uint32_t x = builder.input("x", {8});
  builder.input("spare", {2}, plan::DType::Int64);
  builder.stage().loss = builder.value(Shape{});
  uint32_t whole = builder.value(Shape{8});
  uint32_t part = builder.value(Layout({Dimension({{8, {{"mb", 2}, {"dp", 2}, {"", 2}}}})}, {}));
  for (auto [value, sum] :
       {std::pair{whole, builder.stage().gradient_norm}, {part, builder.stage().loss}}) {
    builder.add(plan::LoadInputT{.input = x, .result = value});
    builder.call("aten.sum.default", {tensor("self", value)}, {sum});
  }
  return builder.load();
}

TEST(Model, TakesEachInputOnceHoweverThePlanReadsIt) {
  LoadedPlan plan = planWithInputs();
  // Two copies of the model, each on a sub-mesh.
  onMesh({{{"copy", 2}, {"dp", 2}}}, [&](const DeviceMesh &world) {
    DeviceMesh mesh = world["dp"];
    Model model(plan, mesh);
    EXPECT_THAT(model.inputNames(), ElementsAre("x", "spare"));
    EXPECT_EQ(model.inputType("x").str(mesh), "float32 [8] (dp: shard(0: 8 by 2))");
    auto batchTimes = [&](int64_t factor) {
      return Batch{
          {"x", DTensor::distribute(counting({8}).mul(factor), mesh, model.inputType("x").layout)},
          {"spare", DTensor::distribute(counting({2}, c10::kLong), mesh, {kRows})}};
    };
    int64_t factor = 1 + world.coordinate("copy");
    StepOutputs outputs = model.step(batchTimes(factor));
    model.step(batchTimes(0));
    EXPECT_EQ(outputs.gradientNorm.fullTensor().item<float>(), 36 * factor);
    EXPECT_EQ(outputs.loss.toLocal().item<float>(),
              (mesh.coordinate("dp") == 0 ? 5 + 6 : 7 + 8) * factor);
    EXPECT_THAT(outputs.loss.placements(), ElementsAre(kWhole));
  });
}

TEST(Model, AllRanksListWhatIsWrongWithABatch) {
  LoadedPlan plan = planWithInputs();
  onMesh({{{"dp", 2}}}, [&](const DeviceMesh &mesh) {
    Model model(plan, mesh);
    DTensor rows = DTensor::distribute(counting({8}), mesh, {kRows});
    Batch batch{{"x", rows}};
    if (mesh.rank() == 1)
      batch.insert({{"spare", DTensor::distribute(counting({2}, c10::kLong), mesh.flatten("all"),
                                                  {kRows}, Check::Off)},
                    {"y", rows}});
    EXPECT_EQ(messageOf([&] { model.step(batch); }),
              "the batch does not fit the plan:\n"
              "  on ranks 0, 1, 'x' is float32 [8] (dp: shard(0)), but the plan needs float32 [8] "
              "(dp: shard(0: 8 by 2))\n"
              "  on rank 0, 'spare' is missing; the plan needs int64 [2] (dp: replicate)\n"
              "  on rank 1, 'spare' lies on the mesh all=2, which is not the mesh dp=2 that runs "
              "the plan\n"
              "  on rank 1, 'y' is not an input of the plan");
    EXPECT_EQ(messageOf([&] { model.inputType("y"); }),
              "the plan has no input 'y'; it has x, spare");
  });
}

} // namespace
} // namespace hp::dtensor

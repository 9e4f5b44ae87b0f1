#include "runtime/plan/Schema.h"
#include "test/unit/placement/RandomPlacements.h"

#include <gmock/gmock.h>

#include <limits>

namespace hp::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;

const Axis kCp{"cp", 2};
const std::vector<Axis> kAxes = {kDp, kCp, kTp};

Dimension segment(int64_t size, std::vector<Piece> pieces) {
  return Dimension({Segment{size, std::move(pieces)}});
}

/// Valid, and as far from canonical as they come.
std::vector<Segment> randomSegments(RandomPlacements &random) {
  std::vector<Segment> segments(1 + random.below(3));
  for (Segment &segment : segments) {
    std::vector<Axis> unused = {kDp, kCp, kTp, {"one", 1}};
    int64_t product = 1;
    for (int64_t pieces = random.below(5); pieces > 0; --pieces) {
      Piece piece{"", 1 + random.below(3)};
      if (random.below(2) == 0) {
        auto axis = unused.begin() + random.below(std::ssize(unused));
        piece = {axis->name, axis->size};
        unused.erase(axis);
      }
      product *= piece.size;
      segment.pieces.push_back(piece);
    }
    segment.size = random.below(2) == 0 ? product : random.below(product + 1);
  }
  return segments;
}

std::vector<std::vector<int64_t>> indexSets(const std::vector<Segment> &segments) {
  std::vector<std::vector<int64_t>> sets;
  for (const Coordinates &at : positionsOn(kAxes))
    sets.push_back(indicesAt(segments, at));
  return sets;
}

TEST(Mesh, CountsRanksThroughTheSpatialAxes) {
  Mesh mesh{{{"dp", 2}, {"fsdp", 3}, {"mb", 4}}};
  EXPECT_EQ(mesh.str(), "dp=2,fsdp=3,mb=4");
  EXPECT_EQ(mesh.worldSize(), 6);
  EXPECT_EQ(mesh.coordinatesOf(5), (Coordinates{{"dp", 1}, {"fsdp", 2}}));
  EXPECT_EQ(mesh.rankAt({{"dp", 1}, {"mb", 3}}), 3);
  EXPECT_THAT(mesh.groupOf(4, {{"dp", 2}}), ElementsAre(1, 4));
  EXPECT_THAT(mesh.groupOf(4, {{"fsdp", 3}, {"dp", 2}}), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(mesh.groupOf(4, {}), ElementsAre(4));
  EXPECT_EQ(mesh.find("tp"), nullptr);
}

TEST(Dimension, PrintsItsCanonicalForm) {
  EXPECT_EQ(Dimension(0).str(), "0");
  EXPECT_EQ(segment(8, {{"", 2}, {"dp", 1}, {"", 4}}).str(), "8");
  EXPECT_EQ(segment(8, {{"dp", 8}, {"", 1}}).str(), "dp(8)");
  EXPECT_EQ(segment(101, {{"tp", 4}, {"", 26}}).str(), "tp(4) * 26 of 101");
  EXPECT_EQ(segment(5, {{"", 9}, {"tp", 2}}).str(), "3 * tp(2) of 5");
  EXPECT_EQ(segment(3, {{"tp", 2}, {"", 8}}).str(), "tp(2) * 3 of 3");
  Segment query{32, {{"tp", 2}, {"", 16}}};
  Segment key{16, {{"tp", 2}, {"", 8}}};
  EXPECT_EQ(Dimension({query, key, key}).str(), "tp(2) * 16 + 2 * tp(2) * 8");
  EXPECT_EQ(Dimension({{1, {}}, {0, {{"tp", 2}}}, {2, {{"", 3}}}, key, {1, {}}}).str(),
            "3 + tp(2) * 8 + 1");
}

TEST(Dimension, AgreesWithItsDefinition) {
  RandomPlacements random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<Segment> segments = randomSegments(random);
    ASSERT_EQ(Dimension::check(segments), std::nullopt);
    Dimension dimension(segments);
    SCOPED_TRACE(dimension.str());
    ASSERT_EQ(Dimension(dimension.segments()), dimension);
    bool isEven = true;
    for (const Coordinates &at : positionsOn(kAxes)) {
      std::vector<int64_t> indices;
      for (hp::Run run : dimension.runs(at)) {
        ASSERT_GT(run.length, 0);
        ASSERT_TRUE(indices.empty() || indices.back() + 1 < run.start);
        for (int64_t i = 0; i < run.length; ++i)
          indices.push_back(run.start + i);
      }
      ASSERT_EQ(indices, indicesAt(segments, at));
      ASSERT_EQ(dimension.localSize(at), std::ssize(indices));
      ASSERT_LE(dimension.localSize(at), dimension.localSize());
      isEven = isEven && dimension.localSize(at) == dimension.localSize();
    }
    ASSERT_EQ(dimension.isEven(), isEven);
  }
}

TEST(Dimension, EqualIndexSetsCompareEqual) {
  RandomPlacements random(2);
  std::map<std::vector<std::vector<int64_t>>, Dimension> single, even;
  for (int trial = 0; trial < 10000; ++trial) {
    std::vector<Segment> segments = randomSegments(random);
    Dimension dimension(segments);
    if (segments.size() == 1) {
      ASSERT_EQ(single.try_emplace(indexSets(segments), dimension).first->second, dimension);
    }
    if (dimension.isEven()) {
      ASSERT_EQ(even.try_emplace(indexSets(segments), dimension).first->second, dimension);
    }
  }
}

TEST(Dimension, AnAxisCanBeTakenOutAndPutBack) {
  RandomPlacements random(3);
  for (int trial = 0; trial < 10000; ++trial) {
    Dimension dimension(randomSegments(random));
    for (const Axis &axis : kAxes)
      ASSERT_THAT(dimension.without(axis.name).with(axis, dimension.along(axis.name)),
                  Optional(dimension))
          << axis.name;
  }
}

TEST(Dimension, ANewAxisKeepsTheIndicesOfItsStripes) {
  RandomPlacements random(4);
  int accepted = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    Dimension before = Dimension(randomSegments(random)).without("dp");
    std::vector<Stripe> stripes = random.stripes(before.size(), kDp.size);
    std::optional<Dimension> after = before.with(kDp, stripes);
    ASSERT_TRUE(after || !before.isWhole());
    if (!after)
      continue;
    accepted += before.isWhole() ? 0 : 1;
    ASSERT_EQ(after->without("dp"), before);
    std::vector<int64_t> owners;
    for (Stripe stripe : stripes)
      for (int64_t i = 0; i < stripe.size; ++i)
        owners.push_back(stripe.block == 0 ? -1 : i / stripe.block % kDp.size);
    for (const Coordinates &at : positionsOn(kAxes)) {
      std::vector<int64_t> expected = indicesAt(before.segments(), at);
      std::erase_if(expected, [&](int64_t i) { return owners[i] == 1 - at.at("dp"); });
      ASSERT_EQ(indicesAt(after->segments(), at), expected) << after->str();
    }
  }
  EXPECT_GT(accepted, 200);
}

TEST(Dimension, AxesMustNest) {
  Dimension halves = Dimension(24).with(kDp, {{24, 12}}).value();
  EXPECT_EQ(halves.with(kTp, {{24, 4}}).value().str(), "dp(2) * tp(3) * 4");
  EXPECT_EQ(halves.with(kTp, {{24, 8}}), std::nullopt);
  EXPECT_EQ(halves.with(kCp, {{24, 12}}), std::nullopt);
  EXPECT_EQ(halves.with(kDp, {{24, 1}}), std::nullopt);
  EXPECT_EQ(halves.with(kCp, {{23, 1}}), std::nullopt);
  // The boundary between another axis's stripes must fall where this one starts over.
  Dimension pairs = Dimension(24).with(kDp, {{24, 2}}).value();
  EXPECT_EQ(pairs.with(kCp, {{16, 8}, {8, 4}}).value().str(),
            "cp(2) * 2 * dp(2) * 2 + cp(2) * dp(2) * 2");
  EXPECT_EQ(halves.with(kCp, {{16, 2}, {8, 1}}), std::nullopt);
}

TEST(Dimension, UnevenSegmentsThatLineUp) {
  EXPECT_EQ(Dimension(12).with(kDp, {{9, 4}, {3, 3}}).value().str(), "2 * dp(2) * 4 of 12");
  // Both give index 1 alone to coordinate 1.
  Dimension early = Dimension(6).with(kDp, {{2, 1}, {4, 4}}).value();
  Dimension late = Dimension(6).with(kDp, {{3, 1}, {3, 3}}).value();
  EXPECT_TRUE(early.isEquivalentTo(late));
  EXPECT_FALSE(early.isEquivalentTo(Dimension(6).with(kDp, {{4, 1}, {2, 2}}).value()));
  Placement from({Dimension(6).with(kCp, {{3, 0}, {3, 3}}).value()}, {});
  for (const Step &step : planRedistribution(from, Placement({early}, {})))
    EXPECT_EQ(step.check(), std::nullopt);
}

TEST(Dimension, CheckRefusesNonsense) {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  auto problem = [](const std::vector<Segment> &segments) {
    return Dimension::check(segments).value_or("");
  };
  EXPECT_THAT(problem({{-1, {}}}), HasSubstr("negative"));
  EXPECT_THAT(problem({{0, {{"dp", 0}}}}), HasSubstr("'dp' has size 0"));
  EXPECT_THAT(problem({{4, {{"", -2}, {"", -2}}}}), HasSubstr("has size -2"));
  EXPECT_THAT(problem({{9, {{"dp", 2}, {"", 4}}}}), HasSubstr("cover only 8"));
  EXPECT_THAT(problem({{4, {{"dp", 2}, {"dp", 2}}}}), HasSubstr("twice"));
  EXPECT_THAT(problem({{2, {{"dp", 2}}}, {3, {{"dp", 3}}}}), HasSubstr("two sizes"));
  EXPECT_THAT(problem({{1, {{"dp", 2}, {"", kHuge}}}}), HasSubstr("64 bits"));
  EXPECT_THAT(problem({{kHuge, {{"", kHuge}}}, {1, {}}}), HasSubstr("64 bits"));
  EXPECT_EQ(Dimension(kHuge).with(kTp, {{kHuge, kHuge / 2}}), std::nullopt);
  EXPECT_THAT(Placement::check({Dimension(kHuge), Dimension(0), Dimension(2)}, {}),
              Optional(HasSubstr("64 bits")));
  EXPECT_THAT(Placement::check({segment(2, {{"dp", 2}})}, {kDp}), Optional(HasSubstr("twice")));
}

TEST(Placement, FewerRowsThanRanksLeaveEmptyShards) {
  Split rows = Split::inChunks(0, 1, 4);
  Placement placement = Placement({1, 3}).with({"dp", 4}, rows).value();
  EXPECT_EQ(placement.str(), "[dp(4) of 1, 3]");
  EXPECT_THAT(placement.localShape(), ElementsAre(1, 3));
  EXPECT_THAT(placement.localShape({{"dp", 3}}), ElementsAre(0, 3));
  EXPECT_EQ(placement.along("dp"), AxisState(rows));
  // Another axis on the one row neither depends on the order nor changes this one's state.
  Placement both = placement.with(kCp, rows).value();
  EXPECT_THAT(Placement({1, 3}).with(kCp, rows).value().with({"dp", 4}, rows), Optional(both));
  EXPECT_EQ(both.along("cp"), AxisState(rows));
}

TEST(Placement, SplitsThatDivideNothingAreReplication) {
  Placement whole({0, 6});
  EXPECT_THAT(whole.with(kDp, Split::inChunks(0, 0, 2)), Optional(whole));
  EXPECT_THAT(whole.with({"dp", 1}, Split::inChunks(1, 6, 1)), Optional(whole));
  EXPECT_THAT(whole.with({"dp", 1}, Partial{Reduction::Max}), Optional(whole));
  EXPECT_EQ(whole.with(kDp, Split::inChunks(2, 6, 2)), std::nullopt);
}

TEST(Placement, PartialAxesShareOneReduction) {
  Placement whole({8, 16});
  Placement maximum = whole.with(kTp, Partial{Reduction::Max}).value();
  EXPECT_EQ(maximum.with(kDp, Partial{Reduction::Max}).value().str(),
            "[8, 16], max [dp(2), tp(3)]");
  EXPECT_EQ(maximum.with(kDp, Partial{}), std::nullopt);
  EXPECT_EQ(maximum.with(kTp, Partial{}).value().str(), "[8, 16], sum [tp(3)]");
  EXPECT_EQ(maximum.without("tp"), whole);
}

TEST(Placement, NeverListsRanks) {
  // No loop over this many ranks or rows would end.
  Axis dp{"dp", int64_t{1} << 40};
  int64_t rows = 3 * dp.size - 1;
  Placement split = Placement({rows, 2}).with(dp, Split::inChunks(0, rows, dp.size)).value();
  EXPECT_EQ(split.localElements({{"dp", dp.size - 1}}), 4);
  EXPECT_THAT(split.dims()[0].runs({{"dp", 5}}), ElementsAre(hp::Run{15, 3}));
  std::vector<Step> steps = planRedistribution(split.with(dp, Partial{}).value(), split);
  ASSERT_EQ(steps.size(), 1U);
  EXPECT_EQ(steps[0].sentElements(), 6 * (dp.size - 1));
}

TEST(Schema, PlacementsSurviveThePlanFormat) {
  RandomPlacements random(5);
  for (int trial = 0; trial < 300; ++trial) {
    Placement placement = random.placement(random.shape(), kAxes);
    flatbuffers::FlatBufferBuilder builder;
    builder.Finish(plan::Placement::Pack(builder, plan::encode(placement).get()));
    plan::PlacementT table;
    flatbuffers::GetRoot<plan::Placement>(builder.GetBufferPointer())->UnPackTo(&table);
    ASSERT_EQ(plan::decode(table), placement);
  }
}

TEST(Schema, RefusesTablesThatMakeNoSense) {
  auto table = plan::encode(Placement({segment(2, {{"dp", 2}})}, {kTp}));
  table->partial_axes[0]->name = "dp";
  EXPECT_THROW(plan::decode(*table), std::invalid_argument);
  table->dims[0]->segments[0]->size = 3;
  EXPECT_THROW(plan::decode(*table->dims[0]), std::invalid_argument);
  EXPECT_THROW(plan::decode(plan::encode(std::vector<Axis>{{"dp", 0}})), std::invalid_argument);
  EXPECT_THROW(plan::decode(static_cast<plan::Reduction>(4)), std::invalid_argument);
  EXPECT_THROW(plan::decode(static_cast<plan::StepKind>(6)), std::invalid_argument);
}

} // namespace
} // namespace hp::test

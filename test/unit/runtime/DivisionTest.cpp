// How elements, samples, cores and seats are divided among ranks.

#include "runtime/data/Shuffle.h"
#include "runtime/launch/Cores.h"
#include "runtime/state/Shard.h"
#include "test/unit/runtime/PlanBuilder.h"

#include <numeric>

namespace hp {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<Stretch> stretchesOf(const Placement &placement, const Coordinates &at, Run held) {
  std::vector<Stretch> stretches;
  forEachStretch(placement, at, held, [&](const Stretch &part) { stretches.push_back(part); });
  return stretches;
}

TEST(Stretches, AreAsLongAsTheyCanBe) {
  EXPECT_THAT(stretchesOf(Placement({3, 4}), {}, {2, 7}), ElementsAre(Stretch{2, 0, 7}));
  EXPECT_THAT(stretchesOf(Placement(Shape{}), {}, {0, 1}), ElementsAre(Stretch{0, 0, 1}));
  // The second rank has columns 3 and 4 of 5, and stores three of its six elements.
  Placement columns({Dimension(3), Dimension({{5, {{"tp", 2}, {"", 3}}}})}, {});
  EXPECT_THAT(stretchesOf(columns, {{"tp", 1}}, {1, 3}),
              ElementsAre(Stretch{4, 0, 1}, Stretch{8, 1, 2}));
}

TEST(Stretches, OfAllShardsCoverAParameterOnce) {
  Mesh mesh{{{"fsdp", 4}, {"tp", 2}}};
  Placement fused({Dimension(3), Dimension({{4, {{"tp", 2}, {"", 2}}}, {3, {{"tp", 2}, {"", 2}}}})},
                  {});
  PlanBuilder builder(mesh);
  plan::MemberT member{.names = {"w"}, .type = builder.type(fused), .offset = 7};
  plan::BucketT bucket;
  bucket.length = 24;
  bucket.shard_axes = plan::encode(std::vector<Axis>{{"fsdp", 4}});
  LoadedPlan plan = builder.load();

  std::vector<int> owners(21);
  for (int64_t rank = 0; rank < mesh.worldSize(); ++rank) {
    Coordinates at = mesh.coordinatesOf(rank);
    Shard shard = shardOf(plan, bucket, member, at);
    if (shard.held.length != 0) {
      EXPECT_EQ(at["fsdp"] * 6 + shard.offset, member.offset + shard.held.start);
    }
    for (const Stretch &part : stretchesOf(fused, at, shard.held))
      for (int64_t i = 0; i < part.length; ++i)
        ++owners.at(part.whole + i);
  }
  EXPECT_THAT(owners, testing::Each(1));
}

std::vector<int64_t> orderOf(int64_t count, int64_t seed, int64_t epoch) {
  std::vector<int64_t> order(count);
  for (int64_t i = 0; i < count; ++i)
    order[i] = shuffledIndex(i, count, seed, epoch);
  return order;
}

TEST(Shuffle, IsAPermutationOfItsOwnForEachSeedAndEpoch) {
  for (int64_t count : {1, 2, 3, 16, 17, 1000}) {
    std::vector<int64_t> order = orderOf(count, 5, 1), all(count);
    std::ranges::sort(order);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(order, all);
  }
  EXPECT_NE(orderOf(20, 0, 0), orderOf(20, 0, 1));
  EXPECT_NE(orderOf(20, 0, 1), orderOf(20, 1, 0));
}

TEST(Shuffle, FavoursNoOrder) {
  std::map<std::vector<int64_t>, int> counts;
  for (int64_t epoch = 0; epoch < 24000; ++epoch)
    ++counts[orderOf(4, 0, epoch)];
  EXPECT_EQ(counts.size(), 24U);
  // Five standard deviations.
  for (const auto &[order, count] : counts)
    EXPECT_NEAR(count, 1000, 155);
}

TEST(Cores, AreSharedEquallyAndPinnedOnlyIfThereAreEnough) {
  std::vector<int> cores{0, 4, 1, 5, 2};
  Seat second{.localRank = 1, .localSize = 2};
  EXPECT_EQ(shareOfCores(cores, 5, second, {}), (CoreShare{2, {1, 5}}));
  EXPECT_EQ(shareOfCores(cores, 5, second, 1), (CoreShare{1, {1, 5}}));
  EXPECT_EQ(shareOfCores(cores, 5, second, 3), (CoreShare{3, {}}));
  EXPECT_EQ(shareOfCores(cores, 2, second, {}), (CoreShare{1, {}}));
  EXPECT_EQ(shareOfCores(cores, 5, {.localRank = 7, .localSize = 8}, {}), (CoreShare{1, {}}));
  EXPECT_EQ(shareOfCores(cores, 5, {.localSize = 8, .isBound = true}, {}), (CoreShare{5, {}}));
}

std::optional<Seat> seatIn(const std::map<std::string, std::string> &variables) {
  return assignedSeat([&](const std::string &name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  });
}

TEST(Seat, ComesFromSlurmOnlyInAStepOfSeveralTasks) {
  Seat seat = seatIn({{"SLURM_PROCID", "5"},
                      {"SLURM_NTASKS", "8"},
                      {"SLURM_NNODES", "2"},
                      {"SLURM_LOCALID", "1"},
                      {"SLURM_JOB_ID", "31234"},
                      {"SLURM_STEP_NODELIST", "rack2-n[08-09,12],big1"}})
                  .value_or(Seat());
  EXPECT_EQ(std::tuple(seat.rank, seat.worldSize, seat.localRank, seat.localSize),
            std::tuple(5, 8, 1, 4));
  EXPECT_EQ(seat.host, "rack2-n08");
  EXPECT_EQ(seat.port, 21234);
  EXPECT_FALSE(seatIn({}));
  EXPECT_FALSE(seatIn({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "1"}}));
  EXPECT_FALSE(seatIn({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"ENVIRONMENT", "BATCH"}}));
}

TEST(Seat, NamesABadVariable) {
  auto refusal = [](const std::string &rank) {
    return refusalOf([&] { seatIn({{"RANK", rank}, {"WORLD_SIZE", "2"}}); });
  };
  EXPECT_THAT(refusal("2"), HasSubstr("RANK=2"));
  EXPECT_THAT(refusal("1x"), HasSubstr("RANK=1x"));
  EXPECT_THAT(refusal("1"), HasSubstr("lacks MASTER_ADDR"));
}

} // namespace
} // namespace hp

#include "passes/memory/Packing.h"

#include <gtest/gtest.h>

#include <random>

namespace hp {
namespace {

TEST(Packing, ReusesMemoryOnlyAfterTheLastUse) {
  EXPECT_EQ(pack({{100, 0, 1}, {100, 2, 3}}, 64).bytes, 128);
  EXPECT_EQ(pack({{100, 0, 2}, {100, 2, 3}}, 64).bytes, 256);
  EXPECT_EQ(pack({{0, 0, 9}}, 64).bytes, 0);
}

TEST(Packing, NestedLifetimesLeaveNoHoles) {
  EXPECT_EQ(pack({{64, 0, 9}, {256, 1, 2}, {128, 3, 8}, {128, 4, 7}}, 64).bytes, 320);
}

TEST(Packing, LiveItemsNeverOverlap) {
  std::mt19937 random(1);
  auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  for (int round = 0; round < 100; ++round) {
    std::vector<PackingItem> items(40);
    for (PackingItem &item : items) {
      item = {1 + below(1000), below(50)};
      item.end = item.begin + below(20);
    }
    Packing packing = pack(items, 16);
    for (size_t a = 0; a < items.size(); ++a) {
      ASSERT_EQ(packing.offsets[a] % 16, 0);
      ASSERT_LE(packing.offsets[a] + items[a].bytes, packing.bytes);
      for (size_t b = 0; b < a; ++b)
        ASSERT_TRUE(items[a].end < items[b].begin || items[b].end < items[a].begin ||
                    packing.offsets[a] + items[a].bytes <= packing.offsets[b] ||
                    packing.offsets[b] + items[b].bytes <= packing.offsets[a]);
    }
  }
}

} // namespace
} // namespace hp

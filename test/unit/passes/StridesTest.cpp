#include "passes/memory/Strides.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace hp {
namespace {

/// The address of each element, in row-major order of the indices.
std::vector<int64_t> addressesOf(const Strided &tensor) {
  std::vector<int64_t> addresses = {0};
  for (size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    std::vector<int64_t> longer;
    for (int64_t base : addresses)
      for (int64_t index = 0; index < tensor.shape[dim]; ++index)
        longer.push_back(base + (index * tensor.strides[dim]));
    addresses = longer;
  }
  return addresses;
}

Shape randomShapeOf24(std::mt19937 &random) {
  Shape shape(1 + (random() % 4), 1);
  for (int64_t prime : {2, 2, 2, 3})
    shape[random() % shape.size()] *= prime;
  return shape;
}

TEST(Strides, AReshapeIsAViewExactlyWhenStridesExist) {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    Shape from = randomShapeOf24(random), to = randomShapeOf24(random);
    Order order = rowMajorOrder(from.size());
    std::ranges::shuffle(order, random);
    Strided source = Strided::dense(from, order);
    source.strides[random() % from.size()] *= static_cast<int64_t>(random() % 3);
    std::vector<int64_t> addresses = addressesOf(source);

    // If any strides do, they are the addresses of the first step along each dimension.
    Strided only = Strided::dense(to, rowMajorOrder(to.size()));
    for (int64_t &stride : only.strides)
      stride = addresses[stride % 24];
    std::optional<Strided> view = source.reshaped(to);
    ASSERT_EQ(view.has_value(), addressesOf(only) == addresses);
    ASSERT_TRUE(view.value_or(only).matches(only));
  }
}

TEST(Strides, SizesOfOneDoNotCount) {
  Strided tensor{{3, 1, 2}, {1, 77, 3}};
  EXPECT_EQ(tensor.order(), (Order{2, 1, 0}));
  EXPECT_FALSE(tensor.isRowMajor());
  EXPECT_TRUE((Strided{{1, 4}, {0, 1}}.isRowMajor()));
  EXPECT_FALSE((Strided{{1, 4}, {0, 1}}.isBroadcast()));
  EXPECT_TRUE((Strided{{2, 4}, {0, 1}}.isBroadcast()));
}

} // namespace
} // namespace hp

#include "kernels/Product.h"
#include "test/unit/kernels/KernelTest.h"

namespace hp::kernels {
namespace {

class OwnProduct : public KernelTest {
protected:
  OwnProduct() { chooseProducts(Products::Own); }
  ~OwnProduct() override { chooseProducts(Products::Auto); }

  /// Small integers, whose sums are exact in any order. It lies inside a frame of NaN.
  Tensor matrix(int64_t rows, int64_t columns, bool isTransposed = false) {
    if (isTransposed)
      return matrix(columns, rows).t();
    Tensor frame = at::empty({rows + 2, columns + 3}).fill_(kNan);
    return frame.narrow(0, 1, rows)
        .narrow(1, 1, columns)
        .copy_(integers({rows, columns}, 9).sub(4));
  }

  static Tensor unwritten(int64_t rows, int64_t columns, bool isTransposed = false) {
    return isTransposed ? unwritten(columns, rows).t() : at::empty({rows, columns}).fill_(kNan);
  }
};
HP_ON_EACH_INSTRUCTION_SET(OwnProduct);

TEST_P(OwnProduct, MatchesAtenInEachLayout) {
  // Beyond a tile and a block along each dimension, with every count of rows left over.
  const std::vector<std::array<int64_t, 3>> shapes = {
      {1, 1, 1}, {2, 7, 3}, {9, 33, 5}, {16, 64, 16}, {23, 17, 531}, {1045, 9, 6}, {18, 421, 258}};
  for (auto [rows, columns, depth] : shapes)
    for (int layout = 0; layout < 8; ++layout) {
      Tensor left = matrix(rows, depth, layout & 1), right = matrix(depth, columns, layout & 2);
      Tensor expected = left.mm(right);
      for (const Tensor &addend : {Tensor(), matrix(rows, columns), matrix(rows, columns, true),
                                   matrix(1, columns)[0], matrix(rows, 1), matrix(1, 1)[0][0]}) {
        Tensor result = unwritten(rows, columns, layout & 4);
        ASSERT_TRUE(tryOwnProduct(addend, left, right, result));
        EXPECT_TRUE(result.equal(addend.defined() ? expected.add(addend) : expected))
            << rows << " x " << columns << " x " << depth << ", layout " << layout;
      }
      Tensor sum = unwritten(rows, columns, layout & 4).copy_(expected);
      ASSERT_TRUE(tryOwnProduct(sum, left, right, sum));
      EXPECT_TRUE(sum.equal(expected.mul(2)));
    }
}

TEST_P(OwnProduct, KeepsNonFiniteValuesInTheirRowsAndColumns) {
  Tensor left = matrix(13, 20), right = matrix(20, 19), result = unwritten(13, 19);
  left[12][3] = kNan;
  left[5][19] = kInf;
  right[7][18] = -kInf;
  ASSERT_TRUE(tryOwnProduct({}, left, right, result));
  EXPECT_TRUE(isClose(result, left.to(at::kDouble).unsqueeze(2).mul(right).sum(1)));
}

TEST_P(OwnProduct, DoesNotDependOnThreads) {
  Tensor left = normal({100, 300}), right = normal({300, 210}), bias = normal({210});
  expectSameBitsOnAnyThreads([&]() -> std::vector<Tensor> {
    Tensor wide = unwritten(100, 210), tall = unwritten(210, 100);
    EXPECT_TRUE(tryOwnProduct(bias, left, right, wide));
    EXPECT_TRUE(tryOwnProduct({}, right.t(), left.t(), tall));
    return {wide, tall};
  });
}

TEST_P(OwnProduct, LeavesTheRestToLibtorch) {
  Tensor square = matrix(4, 4), result = unwritten(4, 4);
  EXPECT_FALSE(tryOwnProduct({}, square.to(at::kDouble), square, result));
  EXPECT_FALSE(tryOwnProduct({}, scattered(square), square, result));
  EXPECT_FALSE(tryOwnProduct({}, square, matrix(5, 4), result));
  EXPECT_FALSE(tryOwnProduct({}, square, matrix(4, 5), result));
  EXPECT_FALSE(tryOwnProduct({}, matrix(4, 0), matrix(0, 4), result));
  EXPECT_FALSE(tryOwnProduct(matrix(2, 4), square, square, result));
  chooseProducts(Products::Auto);
  EXPECT_FALSE(tryOwnProduct({}, square, square, result));
  chooseProducts(Products::Libtorch);
  EXPECT_FALSE(tryOwnProduct({}, matrix(99, 99), matrix(99, 99), unwritten(99, 99)));
  EXPECT_TRUE(result.isnan().all().item<bool>());
}

} // namespace
} // namespace hp::kernels

#include "kernels/ScatterRows.h"

#include "test/unit/kernels/KernelTest.h"

#include <ATen/ops/tensor.h>

namespace hp::kernels {
namespace {

Tensor counting(at::IntArrayRef shape, double from = 0) {
  return at::arange(c10::multiply_integers(shape), at::kDouble).add(from).view(shape);
}

Tensor marks(at::IntArrayRef flags) { return at::tensor(flags).view({2, 3}).to(at::kBool); }

void expectToActAsMaskedScatter(const Tensor &mask, int64_t samples) {
  Tensor self = counting({2, 3, 4}), source = counting({2, 2, 4}, 100), grad = self.sin();
  Tensor features = leaf(source), expected = self.masked_scatter(mask.unsqueeze(2), features);
  expected.backward(grad);

  Tensor out = poisoned(self), gradSource = poisoned(source);
  scatterRowsOut(scattered(self), scattered(mask), scattered(source), samples, out);
  scatterRowsBackwardOut(scattered(grad), scattered(mask), 2, samples, gradSource);
  EXPECT_TRUE(out.equal(expected));
  EXPECT_TRUE(gradSource.equal(features.grad()));
  EXPECT_TRUE(scatterRows(self, mask, source, samples).equal(expected));
  EXPECT_TRUE(scatterRowsBackward(grad, mask, 2, samples).equal(features.grad()));
}

TEST(ScatterRows, TakesAnyCountsOnTheWholeBatch) {
  expectToActAsMaskedScatter(marks({1, 1, 1, 0, 0, 1}), 2);
  expectToActAsMaskedScatter(marks({0, 0, 0, 1, 0, 1}), 2);
  expectToActAsMaskedScatter(marks({0, 0, 0, 0, 0, 0}), 2);
}

TEST(ScatterRows, NeedsEqualCountsOnAPartOfTheBatch) {
  expectToActAsMaskedScatter(marks({1, 0, 1, 0, 1, 1}), 6);
  Tensor self = counting({2, 3, 4}), uneven = marks({1, 1, 1, 0, 0, 1});
  const char *cause = "a sample has 3 placeholders for its 2 rows";
  expectError([&] { scatterRows(self, uneven, counting({2, 2, 4}), 6); }, cause);
  expectError([&] { scatterRowsBackward(self, uneven, 2, 6); }, cause);
}

TEST(ScatterRows, TakesAnEmptyPart) {
  Tensor none = counting({0, 3, 4}), mask = counting({0, 3}).to(at::kBool);
  EXPECT_EQ(scatterRows(none, mask, counting({0, 2, 4}), 1).sizes(), none.sizes());
  EXPECT_EQ(scatterRowsBackward(none, mask, 2, 1).sizes(), at::IntArrayRef({0, 2, 4}));
}

TEST(ScatterRows, NamesWhatDoesNotFit) {
  Tensor self = counting({2, 3, 4}), source = counting({2, 2, 4}), all = marks({1, 1, 1, 1, 1, 1});
  expectError([&] { scatterRows(self, all, source, 2); }, "6 placeholders, but only 4 rows");
  expectError([&] { scatterRows(self, all.t(), source, 2); }, "'mask'");
  expectError([&] { scatterRows(self, all, source.to(at::kFloat), 2); }, "'source'");
}

} // namespace
} // namespace hp::kernels

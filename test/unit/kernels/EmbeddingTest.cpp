#include "test/unit/kernels/KernelTest.h"

#include <ATen/ops/embedding.h>

namespace hp::kernels {
namespace {

class Embedding : public KernelTest {};
HP_ON_EACH_INSTRUCTION_SET(Embedding);

void expectPartsToMakeTheWhole(const Tensor &weight, const Tensor &tokens, const Tensor &grad,
                               int64_t padding, bool inTurns) {
  const int64_t size = weight.size(0);
  Tensor table = leaf(weight), expected = at::embedding(table, tokens, padding);
  expected.backward(grad.to(at::kDouble));

  Tensor sum = weight.new_zeros(expected.sizes());
  for (const Tensor &rows : partsOf(size, inTurns)) {
    Tensor part = weight.index_select(0, rows), gradOut = poisoned(part), out = poisoned(sum);
    Tensor lookup = embedding(part, tokens, rows, size);
    EXPECT_TRUE(embeddingOut(scattered(part), scattered(tokens), rows, size, out).equal(lookup));
    sum.add_(lookup);

    Tensor gradient = embeddingBackward(grad, tokens, rows, size, padding);
    EXPECT_TRUE(isClose(gradient, table.grad().index_select(0, rows)));
    embeddingBackwardOut(scattered(grad), scattered(tokens), rows, size, padding, gradOut);
    EXPECT_TRUE(gradOut.equal(gradient));
  }
  EXPECT_TRUE(sum.to(at::kDouble).equal(expected));
}

TEST_P(Embedding, MatchesAtenOnAnyPartOfTheTable) {
  for (at::ScalarType dtype : kDtypes) {
    for (int64_t size : {1, 5, 101}) {
      for (int64_t samples : {0, 3}) {
        Tensor weight = normal({size, 19}, dtype), grad = normal({samples, 7, 19}, dtype);
        Tensor tokens = integers({samples, 7}, size);
        tokens.select(1, 2).fill_(size - 1);
        expectPartsToMakeTheWhole(weight, tokens, grad, -1, /*inTurns=*/false);
        expectPartsToMakeTheWhole(weight, tokens.to(at::kInt), grad, size - 1, /*inTurns=*/true);
      }
    }
  }
}

TEST_P(Embedding, AcceptsOneTokenAndNoWidth) {
  Tensor rows = at::arange(4), weight = normal({4, 3}), tokens = integers({2}, 4);
  EXPECT_TRUE(embedding(weight, rows[2], rows, 4).equal(weight[2]));
  EXPECT_EQ(embedding(normal({4, 0}), tokens, rows, 4).size(0), 2);
  EXPECT_EQ(embeddingBackward(normal({2, 0}), tokens, rows, 4, -1).size(0), 4);
}

TEST_P(Embedding, DoesNotDependOnThreads) {
  Tensor weight = normal({300, 257}), tokens = integers({900}, 400), grad = normal({900, 257});
  Tensor rows = at::arange(50, 350);
  expectSameBitsOnAnyThreads([&]() -> std::vector<Tensor> {
    return {embedding(weight, tokens, rows, 400), embeddingBackward(grad, tokens, rows, 400, -1)};
  });
}

TEST_P(Embedding, NamesTheWrongOperand) {
  Tensor weight = normal({4, 3}), rows = at::arange(4), tokens = at::arange(6, 10);
  expectError([&] { embedding(weight, tokens, rows, 9); },
              "the token 9 is outside the vocabulary of 9");
  expectError([&] { embeddingBackward(weight, rows.sub(1), rows, 9, -1); },
              "the token -1 is outside");
  expectError([&] { embedding(weight, weight, rows, 9); }, "'indices' is Float");
  expectError([&] { embedding(weight, rows, at::arange(5), 9); },
              "'rows' is Long[5], but must be Long[4]");
  expectError([&] { embedding(weight, rows, rows.sub(1), 9); },
              "'rows' holds -1, which is negative");
  expectError([&] { embeddingBackward(weight, at::arange(3), rows, 9, -1); },
              "'grad' is Float[4, 3], but must be Float[3, 3]");
}

} // namespace
} // namespace hp::kernels

#include "kernels/Operands.h"
#include "test/unit/kernels/KernelTest.h"

#include <ATen/ops/cross_entropy_loss.h>

namespace hp::kernels {
namespace {

class CrossEntropy : public KernelTest {};
HP_ON_EACH_INSTRUCTION_SET(CrossEntropy);

constexpr int64_t kIgnore = -100;

/// Works as four ranks do that each hold a part of the vocabulary.
void expectPartsToMakeTheWhole(const Tensor &logits, const Tensor &labels, const Tensor &grad,
                               bool inTurns, const Tensor &expected, const Tensor &expectedGrad) {
  const int64_t classes = logits.size(1);
  std::vector<Tensor> parts = partsOf(classes, inTurns);
  auto own = [&](const Tensor &columns) {
    Tensor part = logits.index_select(1, columns);
    return inTurns ? scattered(part) : part;
  };
  Tensor maximum = rowMaximum(own(parts[0]));
  for (const Tensor &columns : parts) {
    Tensor out = poisoned(maximum);
    maximum = maximum.maximum(rowMaximumOut(own(columns), out));
  }
  Tensor sum = maximum.new_zeros(maximum.sizes()), atLabel = sum.clone();
  for (const Tensor &columns : parts) {
    Tensor first = poisoned(sum), second = poisoned(sum);
    crossEntropySumsOut(own(columns), maximum, labels, kIgnore, columns, classes, first, second);
    sum.add_(first);
    atLabel.add_(second);
  }
  Tensor losses = sum.log().sub(atLabel).masked_fill(labels.eq(kIgnore), 0);
  EXPECT_TRUE(isClose(losses, expected));
  for (const Tensor &columns : parts) {
    Tensor inPlace = own(columns);
    crossEntropyBackwardOut(grad, inPlace, sum.log().add(maximum.to(at::kDouble)), labels, kIgnore,
                            columns, classes, inPlace);
    EXPECT_TRUE(isClose(inPlace, expectedGrad.index_select(1, columns)));
  }
}

void expectAtenResults(const Tensor &logits, const Tensor &labels, const Tensor &upstream) {
  Tensor x = leaf(logits), grad = widened(upstream);
  Tensor expected = at::cross_entropy_loss(x, labels, {}, at::Reduction::None, kIgnore);
  expected.backward(grad.to(at::kDouble));

  auto [losses, logSumExp] = crossEntropy(logits, labels, kIgnore);
  EXPECT_EQ(losses.scalar_type(), wideType(logits));
  EXPECT_TRUE(isClose(losses, expected));
  EXPECT_TRUE(isClose(crossEntropyBackward(grad, logits, logSumExp, labels, kIgnore), x.grad()));

  Tensor out = poisoned(losses), saved = poisoned(logSumExp), gradOut = poisoned(logits);
  crossEntropyOut(scattered(logits), scattered(labels), kIgnore, out, saved);
  crossEntropyBackwardOut(scattered(grad), scattered(logits), saved, scattered(labels), kIgnore, {},
                          {}, gradOut);
  EXPECT_TRUE(isClose(out, expected));
  EXPECT_TRUE(isClose(gradOut, x.grad()));

  Tensor inPlace = logits.clone();
  crossEntropyBackwardOut(grad, inPlace, logSumExp, labels, kIgnore, {}, {}, inPlace);
  EXPECT_TRUE(isClose(inPlace, x.grad()));

  for (bool inTurns : {false, true})
    expectPartsToMakeTheWhole(logits, labels, grad, inTurns, expected, x.grad());
}

TEST_P(CrossEntropy, MatchesAten) {
  for (at::ScalarType dtype : kDtypes) {
    for (int64_t rows : {0, 1, 7}) {
      for (int64_t classes : {1, 5, 32, 1003}) {
        Tensor logits = normal({rows, classes}, dtype).mul(3), labels = integers({rows}, classes);
        labels.slice(0, 2, 4).fill_(kIgnore);
        expectAtenResults(logits, labels, normal({rows}, dtype));
        expectAtenResults(logits, labels, normal({}, dtype).expand({rows}));
        EXPECT_TRUE(isClose(std::get<1>(crossEntropy(logits, labels, kIgnore)).to(wideType(logits)),
                            logits.to(at::kDouble).logsumexp(1)));
      }
    }
  }
}

TEST_P(CrossEntropy, HandlesALargeVocabularyThatDoesNotDivide) {
  Tensor logits = normal({3, 50257}), labels = integers({3}, 12565);
  labels[0] = 50256;
  logits[0].slice(0, 0, 12565).fill_(-kInf); // all that the first rank holds
  expectAtenResults(logits, labels, normal({3}));
}

TEST_P(CrossEntropy, TreatsNonFiniteLogitsAsAtenDoes) {
  for (at::ScalarType dtype : kDtypes) {
    Tensor logits = normal({6, 19}, dtype), labels = integers({6}, 3);
    logits[0][5] = kNan;
    logits[1][18] = kNan;
    logits[2][7] = kInf;
    logits[3][7] = -kInf;
    logits[4].fill_(-kInf);
    logits[5].slice(0, 0, 3).fill_(-kInf);
    expectAtenResults(logits, labels, normal({6}, dtype));
  }
}

TEST_P(CrossEntropy, KeepsSmallProbabilitiesAccurate) {
  Tensor logits = normal({1, 2000}).abs().mul(-25).clamp(-85, -20), labels = integers({1}, 1);
  logits[0][0] = 0;
  Tensor one = logits.new_ones({1});
  Tensor grad =
      crossEntropyBackward(one, logits, one.mul(0).to(at::kDouble), labels, kIgnore).slice(1, 1);
  EXPECT_TRUE(grad.to(at::kDouble).allclose(logits.slice(1, 1).to(at::kDouble).exp(), 2e-7, 0));
}

TEST_P(CrossEntropy, LosesNothingToAnOffsetOfAllLogits) {
  Tensor logits = normal({8, 33}).sub(4000), labels = integers({8}, 33);
  expectAtenResults(logits, labels, logits.new_ones({8}));
}

TEST_P(CrossEntropy, GivesIgnoredRowsExactlyZero) {
  for (at::ScalarType dtype : kDtypes) {
    Tensor logits = normal({2, 9}, dtype), labels = integers({2}, 1).fill_(4);
    logits[0].fill_(kNan);
    auto [losses, logSumExp] = crossEntropy(logits, labels, 4);
    Tensor grad = crossEntropyBackward(losses.new_full({2}, kInf), logits, logSumExp, labels, 4);
    EXPECT_FALSE(losses.any().item<bool>());
    EXPECT_FALSE(grad.any().item<bool>());
  }
}

TEST_P(CrossEntropy, DoesNotDependOnThreads) {
  Tensor logits = normal({50, 2001}), labels = integers({50}, 2001), grad = normal({50});
  expectSameBitsOnAnyThreads([&]() -> std::vector<Tensor> {
    auto [losses, logSumExp] = crossEntropy(logits, labels, kIgnore);
    return {losses, crossEntropyBackward(grad, logits, logSumExp, labels, kIgnore)};
  });
}

TEST_P(CrossEntropy, NamesTheWrongOperand) {
  Tensor logits = normal({2, 9}), row = normal({2}), labels = integers({2}, 9);
  expectError([&] { crossEntropy(logits, labels.new_full({2}, 9), kIgnore); },
              "the label 9 is outside the vocabulary of 9");
  expectError([&] { crossEntropyBackward(row, logits, row, labels.new_full({2}, -1), kIgnore); },
              "the label -1 is outside");
  expectError([&] { crossEntropy(logits, integers({3}, 9), kIgnore); },
              "'labels' is Long[3], but must be Long[2]");
  expectError([&] { crossEntropy(row, labels, kIgnore); }, "'logits' has the shape [2]");
  expectError(
      [&] {
        crossEntropyBackwardOut(row, logits, row.to(at::kDouble), labels, kIgnore, {}, {}, row);
      },
      "'grad_logits' is Float[2]");
  Tensor columns = at::arange(9);
  expectError(
      [&] { crossEntropySums(logits, row, labels.new_full({2}, 20), kIgnore, columns, 20); },
      "the label 20 is outside the vocabulary of 20");
  expectError([&] { crossEntropySums(logits, row, labels, kIgnore, columns.add(4), 12); },
              "'columns' holds 12, which is not below 12");
  expectError([&] { crossEntropyBackward(row, logits, row, labels, kIgnore, columns); },
              "'columns' and 'classes' go together");
}

} // namespace
} // namespace hp::kernels

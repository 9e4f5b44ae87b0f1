#include "test/unit/kernels/KernelTest.h"

#include <ATen/ops/rms_norm.h>

namespace hp::kernels {
namespace {

class RmsNorm : public KernelTest {};
HP_ON_EACH_INSTRUCTION_SET(RmsNorm);

constexpr double kEps = 0.05;

void expectAtenNorm(const Tensor &self, const Tensor &weight, const Tensor &grad) {
  Tensor x = leaf(self), w = leaf(weight);
  Tensor expected = at::rms_norm(x, weight.sizes(), w, kEps);
  expected.backward(grad.to(at::kDouble));

  auto [output, rstd] = rmsNorm(self, weight, kEps);
  auto [gradSelf, gradWeight] = rmsNormBackward(grad, self, weight, rstd);
  EXPECT_TRUE(isClose(output, expected));
  EXPECT_TRUE(isClose(rstd, x.square().mean(-1).add(kEps).rsqrt()));
  EXPECT_TRUE(isClose(gradSelf, x.grad()));
  EXPECT_TRUE(isClose(gradWeight, w.grad()));

  Tensor out = poisoned(self), saved = poisoned(rstd), dx = poisoned(self), dw = poisoned(weight);
  rmsNormOut(scattered(self), scattered(weight), kEps, out, saved);
  rmsNormBackwardOut(scattered(grad), scattered(self), scattered(weight), saved, dx, dw);
  EXPECT_TRUE(isClose(out, expected));
  EXPECT_TRUE(isClose(dx, x.grad()));
  EXPECT_TRUE(isClose(dw, w.grad()));

  Tensor overSelf = self.clone(), overGrad = grad.clone();
  rmsNormOut(overSelf, weight, kEps, overSelf, saved);
  rmsNormBackwardOut(overGrad, self, weight, saved, overGrad, dw);
  EXPECT_TRUE(isClose(overSelf, expected));
  EXPECT_TRUE(isClose(overGrad, x.grad()));
  EXPECT_TRUE(isClose(dw, w.grad()));
}

TEST_P(RmsNorm, MatchesAten) {
  std::vector<std::vector<int64_t>> shapes = {{5}, {3, 1}, {0, 8}, {2, 3, 32}, {131, 77}};
  for (at::ScalarType dtype : kDtypes)
    for (const auto &shape : shapes)
      expectAtenNorm(normal(shape, dtype), normal({shape.back()}, dtype),
                     normal(shape, dtype).mul(0.25));
}

TEST_P(RmsNorm, TreatsNonFiniteInputsAsAtenDoes) {
  Tensor self = normal({4, 19});
  self[0][3] = kNan;
  self[1][18] = kInf;
  self[2].zero_();
  expectAtenNorm(self, normal({19}), normal({4, 19}));
}

TEST_P(RmsNorm, DoesNotDependOnThreads) {
  Tensor self = normal({500, 130}), weight = normal({130}), grad = normal({500, 130});
  expectSameBitsOnAnyThreads([&]() -> std::vector<Tensor> {
    auto [output, rstd] = rmsNorm(self, weight, kEps);
    auto [gradSelf, gradWeight] = rmsNormBackward(grad, self, weight, rstd);
    return {output, gradSelf, gradWeight};
  });
}

TEST_P(RmsNorm, NamesTheWrongOperand) {
  Tensor self = normal({2, 4}), weight = normal({4});
  expectError([&] { rmsNorm(self, normal({3}), kEps); },
              "'weight' is Float[3], but must be Float[4]");
  expectError([&] { rmsNorm(normal({}), weight, kEps); }, "'self' is a scalar");
  expectError([&] { rmsNormBackward(self, self, weight, normal({2, 1})); },
              "'rstd' is Float[2, 1]");
}

} // namespace
} // namespace hp::kernels

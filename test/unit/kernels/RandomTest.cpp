#include "kernels/Philox.h"
#include "test/unit/kernels/KernelTest.h"

#include <ATen/ops/arange.h>

namespace hp::kernels {
namespace {

class Random : public KernelTest {};
HP_ON_EACH_INSTRUCTION_SET(Random);

constexpr RandomStream kStream{.seed = 0x123456789ABCDEF0, .step = 7, .op = 3};

Tensor seedOf(const RandomStream &stream) {
  Tensor seed = at::empty({2}, at::kLong);
  seed[0] = int64_t(stream.seed);
  seed[1] = int64_t(stream.step);
  return seed;
}

Tensor draw(at::TensorList positions, at::IntArrayRef shape, const RandomStream &stream = kStream) {
  return uniform(positions, shape, seedOf(stream), stream.op);
}

// The known answers that Philox's authors publish with Random123.
TEST(Philox, GivesTheKnownAnswers) {
  using Words = std::array<uint32_t, 4>;
  EXPECT_EQ(philox({0, 0, 0, 0}, {0, 0}), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

// test_reference_ops.py expects the same numbers of the Python op.
TEST_P(Random, DrawsWhatTheExporterDraws) {
  Tensor positions = at::arange(4);
  positions[2] = 6;
  positions[3] = (1L << 34) + 3;
  Tensor drawn = draw(positions, 1L << 40).mul(1 << 24);
  EXPECT_THAT(std::vector(drawn.data_ptr<float>(), drawn.data_ptr<float>() + 4),
              testing::ElementsAre(5564702, 16202374, 11755267, 9885481));
}

TEST_P(Random, MatchesTheReference) {
  // The last run carries into the counter's second word.
  for (int64_t first : {0L, 1L, 66L, (1L << 34) - 21}) {
    for (int64_t count : {0, 1, 3, 64, 5000}) {
      Tensor expected = at::empty({count}, at::kFloat);
      for (int64_t i = 0; i < count; ++i)
        expected.mutable_data_ptr<float>()[i] = kStream.at(first + i);
      EXPECT_TRUE(draw(at::arange(first, first + count), 1L << 40).equal(expected))
          << first << " " << count;
    }
  }
  EXPECT_EQ(draw({}, {}).item<float>(), kStream.at(0));
}

TEST_P(Random, GivesAnyPartTheValuesOfTheWhole) {
  std::vector<int64_t> shape = {6, 45, 37};
  Tensor whole = draw(at::arange(6 * 45 * 37), 6 * 45 * 37).view(shape);
  for (int trial = 0; trial < 64; ++trial) {
    std::vector<Tensor> positions;
    Tensor expected = whole;
    for (int d = 0; d < 3; ++d) {
      Tensor all = at::arange(shape[d]);
      std::array choices = {all, all.slice(0, 1, -2), all.slice(0, 0, shape[d], 2),
                            integers({trial % 9}, shape[d])};
      positions.push_back(choices[(trial >> (2 * d)) % 4]);
      expected = expected.index_select(d, positions.back());
    }
    Tensor out = poisoned(expected);
    EXPECT_TRUE(draw(positions, shape).equal(expected)) << trial;
    EXPECT_TRUE(uniformOut(positions, shape, seedOf(kStream), kStream.op, out).equal(expected));
  }
}

TEST_P(Random, IsUniformAndDiffersBySeedStepAndOp) {
  constexpr int64_t kCount = 100000;
  Tensor all = at::arange(kCount), base = draw(all, kCount);
  EXPECT_GE(base.min().item<float>(), 0);
  EXPECT_LT(base.max().item<float>(), 1);
  // Five standard deviations, here and below.
  EXPECT_LT(base.histc(10, 0, 1).sub(kCount / 10).abs().max().item<float>(), 475);
  auto [seed, step, op] = kStream;
  for (RandomStream other : {RandomStream{seed + 1, step, op},
                             {seed + (1UL << 32), step, op},
                             {seed, step + 1, op},
                             {seed, step, op + 1}})
    EXPECT_NEAR(draw(all, kCount, other).sub(0.5).mul(base.sub(0.5)).mean().item<float>(), 0,
                1.4e-3);
}

TEST_P(Random, DropoutMasksAndScales) {
  std::vector<Tensor> positions = {at::arange(2, 5), at::arange(1501)};
  std::vector<int64_t> shape = {8, 1501};
  Tensor seed = seedOf(kStream), random = draw(positions, shape);
  for (at::ScalarType dtype : kDtypes) {
    for (double p : {0.0, 0.3, 1.0}) {
      Tensor self = normal({3, 1501}, dtype), out = poisoned(self);
      self[0].slice(0, 0, 20).fill_(kInf);
      Tensor expected = self.to(at::kDouble).mul(random.ge(p)).div(p < 1 ? 1 - p : 1);
      EXPECT_TRUE(isClose(dropout(self, positions, shape, p, seed, kStream.op), expected));
      EXPECT_TRUE(isClose(dropoutOut(scattered(self), positions, shape, p, seed, kStream.op, out),
                          expected));
      EXPECT_TRUE(isClose(dropoutOut(self, positions, shape, p, seed, kStream.op, self), expected));
    }
  }
}

TEST_P(Random, DoesNotDependOnThreads) {
  Tensor self = normal({70001}), all = at::arange(70001);
  expectSameBitsOnAnyThreads([&]() -> std::vector<Tensor> {
    return {dropout(self, all, 70001, 0.5, seedOf(kStream), 0)};
  });
}

TEST_P(Random, NamesTheWrongOperand) {
  Tensor four = at::arange(4), seed = seedOf(kStream);
  expectError([&] { draw(four, 3); }, "'positions' holds 3, which is outside dimension 0 of [3]");
  expectError([&] { draw(four, {4, 4}); }, "'positions' has 1 tensors");
  expectError([&] { uniform(four, 4, four, 0); }, "'seed' is Long[4]");
  expectError([&] { dropout(normal({5}), four, 4, 0.5, seed, 0); }, "'self' is Float[5]");
  expectError([&] { dropout(normal({4}), four, 4, 1.5, seed, 0); }, "'p' is 1.5");
}

} // namespace
} // namespace hp::kernels

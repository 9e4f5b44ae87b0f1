// What the tests of all kernels share. Each test runs once for each instruction set of this CPU.

#pragma once

#include "kernels/Ops.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/core/Generator.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <functional>
#include <limits>
#include <vector>

namespace hp::kernels {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline const std::vector<at::ScalarType> kDtypes = {at::kFloat, at::kDouble, at::kBFloat16,
                                                    at::kHalf};

class KernelTest : public testing::TestWithParam<int64_t> {
protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  Tensor normal(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
    return at::empty(shape, dtype).normal_(0, 1, generator);
  }

  Tensor integers(at::IntArrayRef shape, int64_t end) {
    return at::empty(shape, at::kLong).random_(0, end, generator);
  }

private:
  at::Generator generator = at::detail::createCPUGenerator(/*seed_val=*/1);
};

#define HP_ON_EACH_INSTRUCTION_SET(Name)                                                           \
  INSTANTIATE_TEST_SUITE_P(Cpu, Name, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),      \
                           [](const auto &test) { return hwy::TargetName(test.param); })

/// The same elements with a gap after each, and the dimensions in reverse order in memory.
inline Tensor scattered(const Tensor &tensor) {
  std::vector<int64_t> strides;
  int64_t stride = 2;
  for (int64_t size : tensor.sizes()) {
    strides.push_back(stride);
    stride *= size + 1;
  }
  return tensor.new_empty_strided(tensor.sizes(), strides).copy_(tensor);
}

/// The indices that each of four ranks holds of `size`, in chunks or in turns. Some may hold none.
inline std::vector<Tensor> partsOf(int64_t size, bool inTurns) {
  constexpr int64_t kRanks = 4;
  const int64_t chunk = at::divup(size, kRanks);
  Tensor all = at::arange(size);
  std::vector<Tensor> parts(kRanks);
  for (int64_t rank = 0; rank < kRanks; ++rank)
    parts[rank] =
        inTurns ? all.slice(0, rank, size, kRanks) : all.slice(0, rank * chunk, (rank + 1) * chunk);
  return parts;
}

/// A place for a result like `model`, in which an element that is not written shows.
inline Tensor poisoned(const Tensor &model) { return scattered(model).fill_(kNan); }

/// Whether `actual` is the float64 `expected` up to a few roundings of its own dtype, relative to
/// the element or to 1. NaN and infinity must be in the same places.
inline testing::AssertionResult isClose(const Tensor &actual, const Tensor &expected) {
  double tolerance = 1e-12;
  if (actual.scalar_type() != at::kDouble)
    tolerance = actual.scalar_type() == at::kFloat  ? 4e-6
                : actual.scalar_type() == at::kHalf ? 2e-3
                                                    : 16e-3;
  if (actual.sizes() != expected.sizes())
    return testing::AssertionFailure() << c10::str(actual.sizes(), " is not ", expected.sizes());
  Tensor wide = actual.to(at::kDouble);
  if (wide.allclose(expected, tolerance, tolerance, /*equal_nan=*/true))
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << actual.scalar_type() << c10::str(actual.sizes()) << " is off by "
         << wide.sub(expected).abs().max().item<double>();
}

/// A float64 copy for ATen's autograd to differentiate.
inline Tensor leaf(const Tensor &tensor) { return tensor.to(at::kDouble).clone().requires_grad_(); }

inline void expectSameBitsOnAnyThreads(const std::function<std::vector<Tensor>()> &compute) {
  int before = at::get_num_threads();
  at::set_num_threads(1);
  std::vector<Tensor> alone = compute();
  at::set_num_threads(3);
  std::vector<Tensor> together = compute();
  at::set_num_threads(before);
  for (size_t i = 0; i < alone.size(); ++i)
    EXPECT_TRUE(alone[i].equal(together[i])) << "result " << i;
}

inline void expectError(const std::function<void()> &call, const char *text) {
  EXPECT_THAT(call, testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text)));
}

} // namespace hp::kernels

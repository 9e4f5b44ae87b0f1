#include "test/unit/mhc/Problem.h"

#include <hwy/base.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace hp::kernels::mhc {
namespace {

/// An odd number of elements, and more than any vector has.
constexpr int64_t kMargin = 33;
/// Any run of these bytes is a NaN.
constexpr unsigned char kPoison = 0xff;

int64_t bytesOf(Dtype dtype) {
  if (dtype == Dtype::BFloat16)
    return 2;
  return dtype == Dtype::Float32 ? 4 : 8;
}

} // namespace

Array::Array(Dtype dtype, int64_t size)
    : type(dtype), count(size), bytes((size + 2 * kMargin) * bytesOf(dtype), kPoison) {}

void *Array::data() { return &bytes[kMargin * bytesOf(type)]; }

double Array::operator[](int64_t index) const {
  const void *element = &bytes[(kMargin + index) * bytesOf(type)];
  if (type == Dtype::BFloat16)
    return hwy::F32FromBF16(*static_cast<const hwy::bfloat16_t *>(element));
  return type == Dtype::Float32 ? *static_cast<const float *>(element)
                                : *static_cast<const double *>(element);
}

void Array::set(int64_t index, double value) {
  if (type == Dtype::BFloat16)
    static_cast<hwy::bfloat16_t *>(data())[index] = hwy::BF16FromF64(value);
  else if (type == Dtype::Float32)
    static_cast<float *>(data())[index] = float(value);
  else
    static_cast<double *>(data())[index] = value;
}

void Array::fill(const std::vector<double> &pattern) {
  for (int64_t i = 0; i < count; ++i)
    set(i, pattern[i % pattern.size()]);
}

bool Array::marginsAreIntact() const {
  const int64_t margin = kMargin * bytesOf(type);
  return std::count(bytes.begin(), bytes.begin() + margin, kPoison) == margin &&
         std::count(bytes.end() - margin, bytes.end(), kPoison) == margin;
}

testing::AssertionResult isClose(const Array &actual, const Array &expected, double tolerance) {
  const double step = actual.dtype() == Dtype::BFloat16 ? 0x1p-7 : 0;
  double errors = 0, squares = 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    if (!std::isfinite(actual[i]))
      return testing::AssertionFailure() << "element " << i << " is " << actual[i];
    double error = std::max(std::abs(actual[i] - expected[i]) - step * std::abs(expected[i]), 0.0);
    errors += error * error;
    squares += expected[i] * expected[i];
  }
  if (std::sqrt(errors) <= tolerance * std::sqrt(squares))
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "off by " << std::sqrt(errors) << " in a norm of " << std::sqrt(squares);
}

void expectClose(Problem<float> &actual, Problem<float> &expected, const Names &names,
                 double tolerance) {
  for (const std::string &name : names) {
    EXPECT_TRUE(isClose(actual[name], expected[name], tolerance)) << name;
    EXPECT_TRUE(actual[name].marginsAreIntact()) << name;
  }
}

Names gradientsOf(Names names) {
  for (std::string &name : names)
    name.insert(0, "grad_");
  return names;
}

std::string describe(const Shape &shape) {
  return (testing::Message() << shape.tokens << " tokens of width " << shape.width << ", "
                             << 8 * bytesOf(shape.streams) << "-bit streams, "
                             << 8 * bytesOf(shape.gain) << "-bit gain")
      .GetString();
}

template <typename Real>
Problem<Real>::Problem(const Shape &shape) : shape(shape) {
  std::mt19937 generator(1);
  auto random = [&](Dtype dtype, int64_t size, double low, double high) {
    Array array(dtype, size);
    for (int64_t i = 0; i < size; ++i)
      array.set(i, std::uniform_real_distribution(low, high)(generator));
    return array;
  };
  auto input = [&](const std::string &name, Dtype dtype, int64_t size, double low, double high) {
    arrays.emplace(name, random(dtype, size, low, high));
    arrays.emplace("grad_" + name, Array(dtype, size));
  };
  auto output = [&](const std::string &name, Dtype dtype, int64_t size) {
    arrays.emplace(name, Array(dtype, size));
    arrays.emplace("grad_" + name, random(dtype, size, -1, 1));
  };

  const auto [tokens, width, streams, gain] = shape;
  const Dtype real = std::is_same_v<Real, float> ? Dtype::Float32 : Dtype::Float64;
  const double phiRange = 1 / std::sqrt(double(width));
  input("y", streams, tokens * width, -2, 2);
  input("x", streams, tokens * kStreams * width, -2, 2);
  input("pre", real, tokens * kStreams, 0, 1);
  input("post", real, tokens * kStreams, 0, 2);
  input("mix", real, tokens * kStreams * kStreams, 0, 1);
  input("phi", real, width * kLogits * kStreams, -phiRange, phiRange);
  input("alpha", real, kGroups, 0.5, 1.5);
  input("bias", real, kLogits, -1, 1);
  input("gain", gain, width, 0.5, 1.5);
  output("new_x", streams, tokens * kStreams * width);
  output("next_pre", real, tokens * kStreams);
  output("next_post", real, tokens * kStreams);
  output("next_mix", real, tokens * kStreams * kStreams);
  output("block_input", streams, tokens * width);
  output("collapsed", streams, tokens * width);
  arrays.emplace("projection", Array(real, tokens * kLogits));
  arrays.emplace("inv_rms", Array(real, tokens));
  arrays.emplace("rstd", Array(real, tokens));
}

template <typename Real>
template <typename T>
T *Problem<Real>::data(const std::string &name) {
  return arrays.contains(name) ? static_cast<T *>(arrays.at(name).data()) : nullptr;
}

template <typename Real>
template <typename T>
Coefficients<T> Problem<Real>::coefficients(const std::string &prefix) {
  return {data<T>(prefix + "pre"), data<T>(prefix + "post"), data<T>(prefix + "mix")};
}

template <typename Real>
template <typename T>
Mapping<T> Problem<Real>::mapping(const std::string &prefix) {
  return {data<T>(prefix + "phi"), data<T>(prefix + "alpha"), data<T>(prefix + "bias")};
}

template <typename Real>
template <typename T>
Cache<T> Problem<Real>::cache() {
  return {data<T>("projection"), data<T>("inv_rms"), data<T>("rstd")};
}

template <typename Real>
Inputs<Real> Problem<Real>::inputs() {
  return {data("y"), data("x"), coefficients<const Real>(""), mapping<const Real>(), data("gain")};
}

template <typename Real>
Forward<Real> Problem<Real>::forward() {
  return {.shape = shape,
          .inputs = inputs(),
          .hcEps = hcEps,
          .normEps = normEps,
          .newX = data("new_x"),
          .next = coefficients<Real>("next_"),
          .blockInput = data("block_input"),
          .cache = cache<Real>()};
}

template <typename Real>
Backward<Real> Problem<Real>::backward() {
  return {.shape = shape,
          .inputs = inputs(),
          .hcEps = hcEps,
          .newX = data("new_x"),
          .blockInput = data("block_input"),
          .cache = cache<const Real>(),
          .gradNewX = data("grad_new_x"),
          .gradNext = coefficients<const Real>("grad_next_"),
          .gradBlockInput = data("grad_block_input"),
          .gradY = data("grad_y"),
          .gradX = data("grad_x"),
          .gradCoefficients = coefficients<Real>("grad_"),
          .gradMapping = mapping<Real>("grad_"),
          .gradGain = data("grad_gain")};
}

template <typename Real>
Collapse<Real> Problem<Real>::collapse() {
  return {.shape = shape,
          .x = data("x"),
          .mapping = mapping<const Real>(),
          .hcEps = hcEps,
          .normEps = normEps,
          .rounds = rounds,
          .coefficients = {nullptr, data<Real>("next_post"), data<Real>("next_mix")},
          .collapsed = data("collapsed"),
          .cache = {data<Real>("projection"), data<Real>("inv_rms"), nullptr}};
}

template <typename Real>
CollapseBackward<Real> Problem<Real>::collapseBackward() {
  return {.shape = shape,
          .x = data("x"),
          .mapping = mapping<const Real>(),
          .hcEps = hcEps,
          .rounds = rounds,
          .cache = {data<Real>("projection"), data<Real>("inv_rms"), nullptr},
          .gradCoefficients = {nullptr, data<Real>("grad_next_post"), data<Real>("grad_next_mix")},
          .gradCollapsed = data("grad_collapsed"),
          .gradX = data("grad_x"),
          .gradMapping = mapping<Real>("grad_")};
}

template struct Problem<float>;
template struct Problem<double>;

} // namespace hp::kernels::mhc

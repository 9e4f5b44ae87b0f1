#include "runtime/comm/Arithmetic.h"

#include "runtime/Error.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace hp {
namespace {

template <typename T>
constexpr bool kIsFloat = !std::is_integral_v<T>;

/// The type to compute in.
template <typename T>
using Wide = std::conditional_t<kIsFloat<T> && sizeof(T) == 2, float, T>;

/// Calls `action` with a value of the type of `dtype`'s real components, and their number.
template <typename Action>
void dispatch(c10::ScalarType dtype, Action action) {
  switch (dtype) {
  case c10::kFloat:
    return action(float{}, 1);
  case c10::kDouble:
    return action(double{}, 1);
  case c10::kComplexFloat:
    return action(float{}, 2);
  case c10::kComplexDouble:
    return action(double{}, 2);
  case c10::kHalf:
    return action(c10::Half{}, 1);
  case c10::kBFloat16:
    return action(c10::BFloat16{}, 1);
  case c10::kLong:
    return action(int64_t{}, 1);
  case c10::kInt:
    return action(int32_t{}, 1);
  case c10::kShort:
    return action(int16_t{}, 1);
  case c10::kChar:
    return action(int8_t{}, 1);
  case c10::kByte:
    return action(uint8_t{}, 1);
  case c10::kBool:
    return action(bool{}, 1);
  default:
    throw Error(std::string("tensors of type ") + c10::toString(dtype) + " cannot be reduced");
  }
}

constexpr auto kAdd = []<typename T>(T a, T b) -> T {
  if constexpr (std::is_same_v<T, bool>)
    return a || b;
  else if constexpr (kIsFloat<T>)
    return a + b;
  else // Wraps round, as PyTorch's integers do.
    return static_cast<T>(static_cast<std::make_unsigned_t<T>>(a) + b);
};

template <typename T>
bool isNan(T value) {
  if constexpr (kIsFloat<T>)
    return std::isnan(value);
  return false;
}
constexpr auto kLarger = []<typename T>(T a, T b) { return a > b || isNan(a) ? a : b; };
constexpr auto kSmaller = []<typename T>(T a, T b) { return a < b || isNan(a) ? a : b; };

/// Works in tiles that stay in the first-level cache, so that each term is read once. The last
/// term's pass also writes the result, so two terms take a single pass.
template <typename T, typename Combine>
void fold(std::span<const std::byte *const> terms, T *result, int64_t count, Combine combine) {
  constexpr int64_t kTile = 1024;
  std::array<Wide<T>, kTile> partial;
  for (int64_t start = 0; start < count; start += kTile) {
    int64_t length = std::min(kTile, count - start);
    auto term = [&](size_t index) { return reinterpret_cast<const T *>(terms[index]) + start; };
    auto pass = [&](const auto *left, const T *right, auto *out) {
#pragma omp simd
      for (int64_t i = 0; i < length; ++i)
        out[i] = combine(static_cast<Wide<T>>(left[i]), static_cast<Wide<T>>(right[i]));
    };
    if (terms.size() == 2) {
      pass(term(0), term(1), result + start);
      continue;
    }
    pass(term(0), term(1), partial.data());
    for (size_t index = 2; index + 1 < terms.size(); ++index)
      pass(partial.data(), term(index), partial.data());
    pass(partial.data(), term(terms.size() - 1), result + start);
  }
}

template <typename T>
void average(std::span<const std::byte *const> terms, T *result, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    Wide<T> sum = reinterpret_cast<const T *>(terms.front())[i];
    for (const std::byte *term : terms.subspan(1))
      sum += static_cast<Wide<T>>(reinterpret_cast<const T *>(term)[i]);
    result[i] = sum / static_cast<Wide<T>>(terms.size());
  }
}

} // namespace

void requireReducible(c10::ScalarType dtype, Reduction reduction) {
  dispatch(dtype, [&]<typename T>(T, int components) {
    bool orders = reduction == Reduction::Max || reduction == Reduction::Min;
    if ((reduction == Reduction::Average && !kIsFloat<T>) || (orders && components > 1))
      throw Error("the reduction '" + std::string(nameOf(reduction)) +
                  "' is not defined for tensors of type " + c10::toString(dtype));
  });
}

void reduceTerms(std::span<const std::byte *const> terms, std::byte *result, int64_t count,
                 c10::ScalarType dtype, Reduction reduction) {
  dispatch(dtype, [&]<typename T>(T, int components) {
    auto *out = reinterpret_cast<T *>(result);
    if (reduction == Reduction::Sum)
      fold(terms, out, count * components, kAdd);
    else if (reduction == Reduction::Max)
      fold(terms, out, count, kLarger);
    else if (reduction == Reduction::Min)
      fold(terms, out, count, kSmaller);
    else if constexpr (kIsFloat<T>)
      average(terms, out, count * components);
  });
}

void writeIdentity(std::byte *element, c10::ScalarType dtype, Reduction reduction) {
  dispatch(dtype, [&]<typename T>(T, int components) {
    using Limits = std::numeric_limits<Wide<T>>;
    Wide<T> value = 0;
    if (reduction == Reduction::Min)
      value = kIsFloat<T> ? Limits::infinity() : Limits::max();
    if (reduction == Reduction::Max)
      value = kIsFloat<T> ? -Limits::infinity() : Limits::lowest();
    std::fill_n(reinterpret_cast<T *>(element), components, static_cast<T>(value));
  });
}

} // namespace hp

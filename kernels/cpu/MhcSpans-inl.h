// How the mHC kernels load and store columns: a span of two vectors at a time, in float32.
//
// A span of bfloat16 fills one vector. Its even columns widen with a shift and its odd ones with a
// mask, and both round together, at less than half the cost of converting them in order. So with
// such streams the first vector of every span has the even columns, and the second the odd ones.
// Arithmetic on columns does not mind, as long as phi and the gain are in the same order.

#if defined(HP_KERNELS_CPU_MHC_SPANS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HP_KERNELS_CPU_MHC_SPANS_INL_H
#undef HP_KERNELS_CPU_MHC_SPANS_INL_H
#else
#define HP_KERNELS_CPU_MHC_SPANS_INL_H
#endif

#include "kernels/cpu/Vectors-inl.h"

#include <array>
#include <concepts>
#include <type_traits>

/// For the body of an inner loop, whose vectors would otherwise go through memory.
#define HP_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

using hwy::bfloat16_t;

/// Calls `body` with each index below N. The indices are constants, so that the arrays of vectors
/// which they index can live in registers.
template <int N, typename Body>
HWY_INLINE void unrolled(const Body &body) {
  if constexpr (N > 0) {
    unrolled<N - 1>(body);
    body(N - 1);
  }
}

template <int N>
HWY_INLINE std::array<Floats, N> splats(const float *values) {
  std::array<Floats, N> vectors;
  unrolled<N>([&](int i) HP_INLINE_LAMBDA { vectors[i] = splat(values[i]); });
  return vectors;
}

template <int N>
HWY_INLINE std::array<Floats, N> zeros() {
  std::array<Floats, N> vectors;
  unrolled<N>([&](int i) HP_INLINE_LAMBDA { vectors[i] = splat(0); });
  return vectors;
}

HWY_INLINE Floats loadAligned(const float *place) { return hn::Load(kFloats, place); }
HWY_INLINE void storeAligned(Floats value, float *place) { hn::Store(value, kFloats, place); }
HWY_INLINE float total(Floats value) { return hn::ReduceSum(kFloats, value); }

inline constexpr hn::Full128<float> kFourFloats;

template <typename Tag>
HWY_INLINE hn::Vec<decltype(kFourFloats)> sumOfBlocks(Tag, hn::Vec<Tag> v) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return v;
  } else {
    hn::Half<Tag> half;
    return sumOfBlocks(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}

/// The totals of four vectors, for little more than the price of one.
HWY_INLINE hn::Vec<decltype(kFourFloats)> totals(const std::array<Floats, 4> &v) {
  auto fold = [](Floats a, Floats b) HP_INLINE_LAMBDA {
    return hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
  };
  return sumOfBlocks(kFloats, fold(fold(v[0], v[2]), fold(v[1], v[3])));
}

inline constexpr int64_t kSpan = 2 * kLanes;

struct Span {
  /// For memory of our own, which is aligned and has room for whole spans.
  static HWY_INLINE Span from(const float *place) {
    return {loadAligned(place), loadAligned(place + kLanes)};
  }
  HWY_INLINE void to(float *place) const {
    storeAligned(first, place);
    storeAligned(second, place + kLanes);
  }

  Floats first, second;
};

HWY_INLINE Span add(Span a, Span b) {
  return {hn::Add(a.first, b.first), hn::Add(a.second, b.second)};
}
HWY_INLINE Span mul(Span a, Span b) {
  return {hn::Mul(a.first, b.first), hn::Mul(a.second, b.second)};
}
HWY_INLINE Span mul(Floats a, Span b) { return mul({a, a}, b); }
HWY_INLINE Span mulAdd(Span a, Span b, Span sum) {
  return {hn::MulAdd(a.first, b.first, sum.first), hn::MulAdd(a.second, b.second, sum.second)};
}
HWY_INLINE Span mulAdd(Floats a, Span b, Span sum) { return mulAdd({a, a}, b, sum); }
/// Adds the products to the lanes of a dot product.
HWY_INLINE void addProducts(Span a, Span b, Floats &sum) {
  sum = hn::MulAdd(a.second, b.second, hn::MulAdd(a.first, b.first, sum));
}

/// A span of the columns of arrays, from `offset` on.
struct WholeSpan {
  template <typename Tag>
  HWY_INLINE hn::Vec<Tag> load(Tag tag, const hn::TFromD<Tag> *array, int64_t skip = 0) const {
    return hn::LoadU(tag, array + offset + skip);
  }
  template <typename Tag>
  HWY_INLINE void store(hn::Vec<Tag> v, Tag tag, hn::TFromD<Tag> *array, int64_t skip = 0) const {
    hn::StoreU(v, tag, array + offset + skip);
  }

  int64_t offset;
};

/// The `count` columns that are left over after the whole spans. The rest load as zero.
struct PartialSpan {
  template <typename Tag>
  HWY_INLINE hn::Vec<Tag> load(Tag tag, const hn::TFromD<Tag> *array, int64_t skip = 0) const {
    return count > skip ? hn::LoadN(tag, array + offset + skip, count - skip) : hn::Zero(tag);
  }
  template <typename Tag>
  HWY_INLINE void store(hn::Vec<Tag> v, Tag tag, hn::TFromD<Tag> *array, int64_t skip = 0) const {
    if (count > skip)
      hn::StoreN(v, tag, array + offset + skip, count - skip);
  }

  int64_t offset, count;
};

template <typename Body>
HWY_INLINE void forEachSpan(int64_t count, const Body &body) {
  int64_t offset = 0;
  for (; offset + kSpan <= count; offset += kSpan)
    body(WholeSpan{offset});
  if (offset < count)
    body(PartialSpan{offset, count - offset});
}

inline constexpr hn::Repartition<uint16_t, decltype(kFloats)> kHalves;
inline constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
using Halves = hn::Vec<decltype(kHalves)>;

HWY_INLINE Span widen(Halves halves) {
  auto words = hn::BitCast(kWords, halves);
  return {hn::BitCast(kFloats, hn::ShiftLeft<16>(words)),
          hn::BitCast(kFloats, hn::And(words, hn::Set(kWords, 0xffff0000)))};
}

/// To the nearest bfloat16, with ties to even. A NaN must be quiet, as any result of arithmetic is.
HWY_INLINE Halves narrow(Span span) {
  auto even = hn::BitCast(kWords, span.first), odd = hn::BitCast(kWords, span.second);
  Halves high =
      hn::OddEven(hn::BitCast(kHalves, odd), hn::BitCast(kHalves, hn::ShiftRight<16>(even)));
  Halves low =
      hn::OddEven(hn::BitCast(kHalves, hn::ShiftLeft<16>(odd)), hn::BitCast(kHalves, even));
  // The carry of low + 0x7fff + high % 2. An average keeps the seventeenth bit, and adds the
  // last 1.
  Halves bias = hn::OrAnd(hn::Set(kHalves, 0x7ffe), high, hn::Set(kHalves, 1));
  Halves carry = hn::ShiftRight<15>(hn::AverageRound(low, bias));
  // The carry must not turn the NaNs 0xffff and 0x7fff into zeros.
  hn::RebindToSigned<decltype(kHalves)> withSign;
  return hn::BitCast(
      kHalves, hn::SaturatedAdd(hn::BitCast(withSign, hn::Min(high, hn::Set(kHalves, 0xfffe))),
                                hn::BitCast(withSign, carry)));
}

/// Loads a span in the order that streams of the type `Stream` have.
template <typename Stream, typename At>
HWY_INLINE Span load(At at, const float *array) {
  Floats lower = at.load(kFloats, array), upper = at.load(kFloats, array, kLanes);
  if constexpr (std::is_same_v<Stream, float>)
    return {lower, upper};
  else
    return {hn::ConcatEven(kFloats, upper, lower), hn::ConcatOdd(kFloats, upper, lower)};
}
template <std::same_as<bfloat16_t> Stream, typename At>
HWY_INLINE Span load(At at, const bfloat16_t *array) {
  return widen(at.load(kHalves, reinterpret_cast<const uint16_t *>(array)));
}

/// Stores a span that has that order. Returns it as it was stored, which is after rounding.
template <typename Stream, typename At>
HWY_INLINE Span store(At at, Span span, float *array) {
  Span ordered = span;
  if constexpr (!std::is_same_v<Stream, float>)
    ordered = {hn::InterleaveWholeLower(kFloats, span.first, span.second),
               hn::InterleaveWholeUpper(kFloats, span.first, span.second)};
  at.store(ordered.first, kFloats, array);
  at.store(ordered.second, kFloats, array, kLanes);
  return span;
}
template <std::same_as<bfloat16_t> Stream, typename At>
HWY_INLINE Span store(At at, Span span, bfloat16_t *array) {
  Halves rounded = narrow(span);
  at.store(rounded, kHalves, reinterpret_cast<uint16_t *>(array));
  return widen(rounded);
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// The vector type, loop and exponential that the kernels share.
//
// Highway includes this once for each instruction set, hence the toggle in place of #pragma once.

#if defined(HP_KERNELS_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HP_KERNELS_CPU_VECTORS_INL_H
#undef HP_KERNELS_CPU_VECTORS_INL_H
#else
#define HP_KERNELS_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <limits>

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<decltype(kFloats)>;
/// A constant, because the build leaves out the instruction sets whose vectors have no fixed size.
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

/// A vector's worth of the elements of arrays, from `offset` on.
struct WholeVector {
  int64_t offset;

  HWY_INLINE Floats load(const float *array, float padding = 0) const {
    return hn::LoadU(kFloats, array + offset);
  }
  HWY_INLINE void store(Floats value, float *array) const {
    hn::StoreU(value, kFloats, array + offset);
  }
};

/// The `count` elements that are left over after the whole vectors.
struct PartialVector {
  int64_t offset;
  int64_t count;

  HWY_INLINE Floats load(const float *array, float padding = 0) const {
    return hn::LoadNOr(splat(padding), kFloats, array + offset, count);
  }
  HWY_INLINE void store(Floats value, float *array) const {
    hn::StoreN(value, kFloats, array + offset, count);
  }
};

/// Calls `body` with each vector of `count` elements. The last few go through the same arithmetic
/// as the rest, so an element's result does not depend on where a thread's or a rank's share ends.
template <typename Body>
HWY_INLINE void forEachVector(int64_t count, const Body &body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes)
    body(WholeVector{offset});
  if (offset < count)
    body(PartialVector{offset, count - offset});
}

/// exp(x) for x up to 88, and zero where that would be subnormal. Highway's own turns NaN into
/// zero, which would hide a model that has diverged.
HWY_INLINE Floats exponential(Floats x) {
  // exp(x) = 2^n exp(r). Adding 1.5 * 2^23 rounds x / ln 2 to n, and leaves 2^n's biased exponent
  // in the low bits. ln 2 is taken in two parts, the first so short that its product is exact.
  Floats rounder = splat(0x1.8p23F + 127);
  Floats rounded = hn::MulAdd(x, splat(1.44269504F), rounder);
  Floats n = hn::Sub(rounded, rounder);
  Floats r = hn::NegMulAdd(n, splat(0.693359375F), x);
  r = hn::NegMulAdd(n, splat(-2.12194440e-4F), r);

  // |r| <= 0.35, where this much of Taylor's series is within 1e-8.
  Floats series = hn::MulAdd(splat(1.0F / 5040), r, splat(1.0F / 720));
  series = hn::MulAdd(series, r, splat(1.0F / 120));
  series = hn::MulAdd(series, r, splat(1.0F / 24));
  series = hn::MulAdd(series, r, splat(1.0F / 6));
  series = hn::MulAdd(series, r, splat(0.5F));
  series = hn::MulAdd(series, r, splat(1));
  series = hn::MulAdd(series, r, splat(1));

  hn::RebindToUnsigned<decltype(kFloats)> words;
  Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(words, rounded)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87)), hn::Mul(series, power));
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

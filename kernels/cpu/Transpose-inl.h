// Transposition through registers.
//
// Highway includes this once for each instruction set, hence the toggle in place of #pragma once.

#if defined(HP_KERNELS_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HP_KERNELS_CPU_TRANSPOSE_INL_H
#undef HP_KERNELS_CPU_TRANSPOSE_INL_H
#else
#define HP_KERNELS_CPU_TRANSPOSE_INL_H
#endif

#include "kernels/cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR
/// Four floats from every fourth line, as many as fill a vector.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> loadQuads(Tag tag, const float *first, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, first);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, loadQuads(half, first + hn::MaxLanes(half) * stride, stride),
                       loadQuads(half, first, stride));
  }
}

/// Turns four floats of each of kLanes lines into four vectors, which go to four lines.
HWY_INLINE void transposeQuads(const float *from, int64_t stride, float *to, int64_t toStride,
                               float scale = 1) {
  const Floats a = loadQuads(kFloats, from, stride), b = loadQuads(kFloats, from + stride, stride),
               c = loadQuads(kFloats, from + 2 * stride, stride),
               d = loadQuads(kFloats, from + 3 * stride, stride);
  const Floats lowAc = hn::InterleaveLower(kFloats, a, c),
               lowBd = hn::InterleaveLower(kFloats, b, d),
               highAc = hn::InterleaveUpper(kFloats, a, c),
               highBd = hn::InterleaveUpper(kFloats, b, d);
  auto store = [&](int64_t line, Floats values) HWY_ATTR {
    hn::StoreU(hn::Mul(values, splat(scale)), kFloats, to + line * toStride);
  };
  store(0, hn::InterleaveLower(kFloats, lowAc, lowBd));
  store(1, hn::InterleaveUpper(kFloats, lowAc, lowBd));
  store(2, hn::InterleaveLower(kFloats, highAc, highBd));
  store(3, hn::InterleaveUpper(kFloats, highAc, highBd));
}
#else
HWY_INLINE void transposeQuads(const float *from, int64_t stride, float *to, int64_t toStride,
                               float scale = 1) {
  for (int64_t i = 0; i < 4; ++i)
    to[i * toStride] = from[i] * scale;
}
#endif

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#include "kernels/cpu/Kernels.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/Random.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
using Words = hn::Vec<decltype(kWords)>;
/// Each lane runs one counter, which gives four values.
constexpr int64_t kBatch = 4 * kLanes;

HWY_INLINE Floats toUnitInterval(Words words) {
  auto top = hn::BitCast(hn::RebindToSigned<decltype(kFloats)>(), hn::ShiftRight<8>(words));
  return hn::Mul(hn::ConvertTo(kFloats, top), splat(0x1p-24F));
}

/// Writes the kBatch values from index 4 * group on.
HWY_INLINE void generateBatch(const RandomStream &stream, uint64_t group, float *result) {
  Words c0 = hn::Iota(kWords, uint32_t(group));
  Words high = hn::Set(kWords, uint32_t(group >> 32));
  auto wrapped = hn::Lt(c0, hn::Set(kWords, uint32_t(group)));
  Words c1 = hn::MaskedAddOr(high, wrapped, high, hn::Set(kWords, 1));
  Words c2 = hn::Set(kWords, stream.step), c3 = hn::Set(kWords, stream.op);
  Words m0 = hn::Set(kWords, kPhiloxMultipliers[0]), m1 = hn::Set(kWords, kPhiloxMultipliers[1]);
  auto [key0, key1] = stream.key();
  for (int round = 0; round < kPhiloxRounds; ++round) {
    Words next0 = hn::Xor3(hn::MulHigh(m1, c2), c1, hn::Set(kWords, key0));
    Words next2 = hn::Xor3(hn::MulHigh(m0, c0), c3, hn::Set(kWords, key1));
    c1 = hn::Mul(m1, c2);
    c3 = hn::Mul(m0, c0);
    c0 = next0;
    c2 = next2;
    key0 += kPhiloxKeyIncrements[0];
    key1 += kPhiloxKeyIncrements[1];
  }
  hn::StoreInterleaved4(toUnitInterval(c0), toUnitInterval(c1), toUnitInterval(c2),
                        toUnitInterval(c3), kFloats, result);
}

} // namespace

void uniform(const RandomStream &stream, uint64_t first, int64_t count, float *result) {
  for (int64_t done = 0; done < count;) {
    uint64_t index = first + done;
    int64_t skipped = int64_t(index % 4), taken = std::min(kBatch - skipped, count - done);
    if (taken == kBatch) {
      generateBatch(stream, index / 4, result + done);
    } else {
      std::array<float, kBatch> batch;
      generateBatch(stream, index / 4, batch.data());
      std::copy_n(batch.begin() + skipped, taken, result + done);
    }
    done += taken;
  }
}

void dropout(const float *values, const float *random, float p, float scale, int64_t count,
             float *result) {
  // A product rather than a choice: as in PyTorch, a dropped NaN or infinity gives NaN.
  forEachVector(count, [&](auto at) HWY_ATTR {
    Floats factor = hn::IfThenElseZero(hn::Ge(at.load(random), splat(p)), splat(scale));
    at.store(hn::Mul(at.load(values), factor), result);
  });
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hp::kernels::cpu {

void uniform(const RandomStream &stream, uint64_t first, int64_t count, float *result) {
  HWY_EXPORT(uniform);
  HWY_DYNAMIC_DISPATCH(uniform)(stream, first, count, result);
}

void dropout(const float *values, const float *random, float p, float scale, int64_t count,
             float *result) {
  HWY_EXPORT(dropout);
  HWY_DYNAMIC_DISPATCH(dropout)(values, random, p, scale, count, result);
}

} // namespace hp::kernels::cpu
#endif

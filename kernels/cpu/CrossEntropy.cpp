#include "kernels/cpu/Kernels.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/CrossEntropy.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

float maximum(const float *logits, int64_t count) {
  Floats maxima = splat(-kInfinity);
  forEachVector(count,
                [&](auto at) HWY_ATTR { maxima = hn::Max(maxima, at.load(logits, -kInfinity)); });
  return hn::ReduceMax(kFloats, maxima);
}

float sumOfExponentials(const float *logits, float shift, int64_t count) {
  Floats sums = splat(0);
  forEachVector(count, [&](auto at) HWY_ATTR {
    sums = hn::Add(sums, exponential(hn::Sub(at.load(logits, -kInfinity), splat(shift))));
  });
  return hn::ReduceSum(kFloats, sums);
}

void crossEntropyBackward(float grad, const float *logits, double logSumExp, int64_t label,
                          int64_t count, float *result) {
  const auto high = static_cast<float>(logSumExp), low = static_cast<float>(logSumExp - high);
  float atLabel = label < 0 ? 0 : grad * std::expm1(logits[label] - high - low);
  forEachVector(count, [&](auto at) HWY_ATTR {
    Floats probability = exponential(hn::Sub(hn::Sub(at.load(logits), splat(high)), splat(low)));
    at.store(hn::Mul(probability, splat(grad)), result);
  });
  if (label >= 0)
    result[label] = atLabel;
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hp::kernels::cpu {

float maximum(const float *logits, int64_t count) {
  HWY_EXPORT(maximum);
  return HWY_DYNAMIC_DISPATCH(maximum)(logits, count);
}

float sumOfExponentials(const float *logits, float shift, int64_t count) {
  HWY_EXPORT(sumOfExponentials);
  return HWY_DYNAMIC_DISPATCH(sumOfExponentials)(logits, shift, count);
}

void crossEntropyBackward(float grad, const float *logits, double logSumExp, int64_t label,
                          int64_t count, float *result) {
  HWY_EXPORT(crossEntropyBackward);
  HWY_DYNAMIC_DISPATCH(crossEntropyBackward)(grad, logits, logSumExp, label, count, result);
}

} // namespace hp::kernels::cpu
#endif

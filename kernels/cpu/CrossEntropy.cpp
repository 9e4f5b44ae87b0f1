#include "kernels/cpu/Kernels.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/CrossEntropy.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

LogSumExp logSumExp(const float *logits, int64_t count) {
  // The maximum may lose a NaN, but the sum will not.
  Floats maxima = splat(-kInfinity);
  forEachVector(count,
                [&](auto at) HWY_ATTR { maxima = hn::Max(maxima, at.load(logits, -kInfinity)); });
  Floats max = hn::MaxOfLanes(kFloats, maxima), sums = splat(0);
  forEachVector(count, [&](auto at) HWY_ATTR {
    sums = hn::Add(sums, exponential(hn::Sub(at.load(logits, -kInfinity), max)));
  });
  return {hn::GetLane(max), std::log(hn::ReduceSum(kFloats, sums))};
}

void crossEntropyBackward(float grad, const float *logits, float logSumExp, int64_t label,
                          int64_t count, float *result) {
  float atLabel = grad * std::expm1(logits[label] - logSumExp);
  forEachVector(count, [&](auto at) HWY_ATTR {
    Floats probability = exponential(hn::Sub(at.load(logits), splat(logSumExp)));
    at.store(hn::Mul(probability, splat(grad)), result);
  });
  result[label] = atLabel;
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hp::kernels::cpu {

LogSumExp logSumExp(const float *logits, int64_t count) {
  HWY_EXPORT(logSumExp);
  return HWY_DYNAMIC_DISPATCH(logSumExp)(logits, count);
}

void crossEntropyBackward(float grad, const float *logits, float logSumExp, int64_t label,
                          int64_t count, float *result) {
  HWY_EXPORT(crossEntropyBackward);
  HWY_DYNAMIC_DISPATCH(crossEntropyBackward)(grad, logits, logSumExp, label, count, result);
}

} // namespace hp::kernels::cpu
#endif

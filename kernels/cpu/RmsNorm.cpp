#include "kernels/cpu/Kernels.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/RmsNorm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

float rmsNorm(const float *row, const float *weight, float epsilon, int64_t count, float *result) {
  Floats squares = splat(0);
  forEachVector(count, [&](auto at) HWY_ATTR {
    Floats x = at.load(row);
    squares = hn::MulAdd(x, x, squares);
  });
  float rstd = 1 / std::sqrt(hn::ReduceSum(kFloats, squares) / float(count) + epsilon);
  forEachVector(count, [&](auto at) HWY_ATTR {
    at.store(hn::Mul(hn::Mul(at.load(row), splat(rstd)), at.load(weight)), result);
  });
  return rstd;
}

void rmsNormBackward(const float *grad, const float *row, const float *weight, float rstd,
                     int64_t count, float *gradRow, float *gradWeight) {
  Floats products = splat(0);
  forEachVector(count, [&](auto at) HWY_ATTR {
    products = hn::MulAdd(hn::Mul(at.load(grad), at.load(weight)), at.load(row), products);
  });
  Floats projection = splat(hn::ReduceSum(kFloats, products) * rstd / float(count));
  forEachVector(count, [&](auto at) HWY_ATTR {
    Floats g = at.load(grad), normal = hn::Mul(at.load(row), splat(rstd));
    at.store(hn::MulAdd(g, normal, at.load(gradWeight)), gradWeight);
    Floats tangent = hn::NegMulAdd(normal, projection, hn::Mul(g, at.load(weight)));
    at.store(hn::Mul(tangent, splat(rstd)), gradRow);
  });
}

void accumulate(const float *values, int64_t count, float *sums) {
  forEachVector(count,
                [&](auto at) HWY_ATTR { at.store(hn::Add(at.load(sums), at.load(values)), sums); });
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hp::kernels::cpu {

float rmsNorm(const float *row, const float *weight, float epsilon, int64_t count, float *result) {
  HWY_EXPORT(rmsNorm);
  return HWY_DYNAMIC_DISPATCH(rmsNorm)(row, weight, epsilon, count, result);
}

void rmsNormBackward(const float *grad, const float *row, const float *weight, float rstd,
                     int64_t count, float *gradRow, float *gradWeight) {
  HWY_EXPORT(rmsNormBackward);
  HWY_DYNAMIC_DISPATCH(rmsNormBackward)(grad, row, weight, rstd, count, gradRow, gradWeight);
}

void accumulate(const float *values, int64_t count, float *sums) {
  HWY_EXPORT(accumulate);
  HWY_DYNAMIC_DISPATCH(accumulate)(values, count, sums);
}

} // namespace hp::kernels::cpu
#endif

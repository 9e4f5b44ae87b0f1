#include "kernels/Optimizer.h"

#include "kernels/Operands.h"
#include "kernels/cpu/Kernels.h"

#include <ATen/Dispatch.h>

#include <cmath>
#include <numeric>
#include <vector>

namespace hp::kernels {
namespace {

constexpr int64_t kBlock = 1 << 16;

template <typename T>
cpu::AdamWFactors<T> fold(const AdamWOptions &options) {
  auto biasCorrection = [&](double beta) { return 1 - std::pow(beta, double(options.step)); };
  return {.gradientScale = T(options.gradientScale),
          .weightKept = T(1 - options.learningRate * options.weightDecay),
          .oneMinusBeta1 = T(1 - options.beta1),
          .beta2 = T(options.beta2),
          .oneMinusBeta2 = T(1 - options.beta2),
          .stepSize = T(options.learningRate / biasCorrection(options.beta1)),
          .rootCorrection = T(1 / std::sqrt(biasCorrection(options.beta2))),
          .epsilon = T(options.epsilon)};
}

template <typename T, typename Wide>
void referenceAdamW(T *weights, const T *gradient, T *firstMoment, T *secondMoment, int64_t count,
                    const cpu::AdamWFactors<Wide> &f) {
  for (int64_t i = 0; i < count; ++i) {
    Wide g = Wide(gradient[i]) * f.gradientScale;
    Wide m = Wide(firstMoment[i]) + (g - Wide(firstMoment[i])) * f.oneMinusBeta1;
    Wide v = Wide(secondMoment[i]) * f.beta2 + g * f.oneMinusBeta2 * g;
    Wide denominator = std::sqrt(v) * f.rootCorrection + f.epsilon;
    weights[i] = T(Wide(weights[i]) * f.weightKept - m / denominator * f.stepSize);
    firstMoment[i] = T(m);
    secondMoment[i] = T(v);
  }
}

template <typename T>
double referenceSquaredNorm(const T *values, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i)
    sum += double(values[i]) * double(values[i]);
  return sum;
}

template <typename T>
void updateBlocks(T *weights, const T *gradient, T *firstMoment, T *secondMoment, int64_t count,
                  const AdamWOptions &options) {
  auto factors = fold<at::opmath_type<T>>(options);
  forEachBlock(count, kBlock, [&](int64_t i, int64_t length) {
    if constexpr (std::is_same_v<T, float>)
      cpu::adamW(weights + i, gradient + i, firstMoment + i, secondMoment + i, length, factors);
    else
      referenceAdamW(weights + i, gradient + i, firstMoment + i, secondMoment + i, length, factors);
  });
}

template <typename T>
double sumBlocks(const T *values, int64_t count) {
  std::vector<double> sums(at::divup(count, kBlock));
  forEachBlock(count, kBlock, [&](int64_t first, int64_t length) {
    if constexpr (std::is_same_v<T, float>)
      sums[first / kBlock] = cpu::squaredNorm(values + first, length);
    else
      sums[first / kBlock] = referenceSquaredNorm(values + first, length);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void checkRange(const char *op, const char *name, const at::Tensor &tensor,
                const at::Tensor &model) {
  OperandCheck{op}.isFloating(name, tensor);
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), op, ": '", name,
              "' must be contiguous and on the CPU");
  TORCH_CHECK(tensor.numel() == model.numel() && tensor.dtype() == model.dtype(), op, ": '", name,
              "' has ", tensor.numel(), " elements of ", tensor.scalar_type(), ", but must have ",
              model.numel(), " of ", model.scalar_type());
}

} // namespace

void adamW(const at::Tensor &weights, const at::Tensor &gradient, const at::Tensor &firstMoment,
           const at::Tensor &secondMoment, const AdamWOptions &options) {
  checkRange("AdamW", "weights", weights, weights);
  checkRange("AdamW", "gradient", gradient, weights);
  checkRange("AdamW", "first moment", firstMoment, weights);
  checkRange("AdamW", "second moment", secondMoment, weights);
  TORCH_CHECK(options.step >= 1, "AdamW: the step is ", options.step, ", but steps count from 1");
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, weights.scalar_type(), "AdamW", [&] {
    updateBlocks(weights.mutable_data_ptr<scalar_t>(), gradient.const_data_ptr<scalar_t>(),
                 firstMoment.mutable_data_ptr<scalar_t>(),
                 secondMoment.mutable_data_ptr<scalar_t>(), weights.numel(), options);
  });
}

double squaredNorm(const at::Tensor &values) {
  checkRange("squared norm", "values", values, values);
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kBFloat16, at::kHalf, values.scalar_type(), "squared norm",
      [&] { return sumBlocks(values.const_data_ptr<scalar_t>(), values.numel()); });
}

} // namespace hp::kernels

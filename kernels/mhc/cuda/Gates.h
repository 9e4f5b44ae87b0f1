// From a token's 24 logits to its coefficients, and back. A warp takes one token and lane i takes
// logit i, so Sinkhorn's iteration and its whole history stay in registers.

#pragma once

#include "kernels/cuda/Device.h"
#include "kernels/mhc/Boundary.h"

#include <cmath>

namespace hp::kernels::mhc::cuda {

using namespace kernels::cuda;

HP_DEVICE int groupOfLogit(int logit) {
  return logit < kPostLogits ? 0 : logit < kMixLogits ? 1 : 2;
}

/// The coefficient that belongs to a logit, or null if its array is.
template <typename Real>
HP_DEVICE Real *coefficientOf(const Coefficients<Real> &arrays, int64_t token, int logit) {
  if (logit < kPostLogits)
    return arrays.pre ? arrays.pre + token * kStreams + logit : nullptr;
  if (logit < kMixLogits)
    return arrays.post ? arrays.post + token * kStreams + (logit - kPostLogits) : nullptr;
  return arrays.mix ? arrays.mix + token * kStreams * kStreams + (logit - kMixLogits) : nullptr;
}

/// `z` is this lane's element of the normalised projection.
HP_DEVICE float logitOfLane(const Mapping<const float> &mapping, float z) {
  int lane = laneIndex();
  return lane < kLogits ? fmaf(mapping.alpha[groupOfLogit(lane)], z, mapping.bias[lane]) : 0;
}

/// Lanes 8 to 23 hold the matrix. The others run the iteration too, and nothing reads their result.
class Gates {
public:
  HP_DEVICE Gates(float logit, float eps) : eps(eps) {
    sigmoid = 1 / (1 + expf(-logit));
    float largest = fmaxf(logit, shuffleXor(logit, 1));
    float power = expf(logit - fmaxf(largest, shuffleXor(largest, 2)));
    softmax = power / sumAlong(0, power);
    results[0] = softmax + eps;
    HP_UNROLL
    for (int half = 1; half < kHalves; ++half) {
      divisors[half] = sumAlong(half, results[half - 1]) + eps;
      results[half] = quickDivide(results[half - 1], divisors[half]);
    }
  }

  HP_DEVICE float coefficient() const {
    int group = groupOfLogit(laneIndex());
    return group == 0 ? sigmoid + eps : group == 1 ? 2 * sigmoid : results[kHalves - 1];
  }

  HP_DEVICE float gradLogit(float gradCoefficient) const {
    float grad = gradCoefficient;
    HP_UNROLL
    for (int half = kHalves - 1; half > 0; --half)
      grad = quickDivide(grad - sumAlong(half, grad * results[half]), divisors[half]);
    grad = softmax * (grad - sumAlong(0, grad * softmax));
    float gradOfSigmoid = gradCoefficient * sigmoid * (1 - sigmoid);
    int group = groupOfLogit(laneIndex());
    return group == 0 ? gradOfSigmoid : group == 1 ? 2 * gradOfSigmoid : grad;
  }

private:
  /// Even half-rounds normalise the rows, and odd ones the columns.
  static constexpr int kHalves = 2 * kRounds;
  HP_DEVICE static float sumAlong(int half, float value) {
    return half % 2 == 0 ? sumOverLanes<1, 2>(value) : sumOverLanes<4, 24>(value);
  }

  float eps, sigmoid, softmax;
  float results[kHalves], divisors[kHalves];
};

} // namespace hp::kernels::mhc::cuda

// What all versions of AdamW compute with.

#pragma once

#include <cfloat>

namespace hp::kernels {

/// The hyperparameters, folded for one step.
template <typename T>
struct AdamWFactors {
  T gradientScale;
  /// 1 - rate * decay
  T weightKept;
  T oneMinusBeta1;
  T beta2;
  T oneMinusBeta2;
  /// rate / (1 - beta1^step)
  T stepSize;
  /// 1 / sqrt(1 - beta2^step)
  T rootCorrection;
  T epsilon;
};

inline constexpr double kClippingEpsilon = 1e-6;

constexpr bool isFiniteNorm(double norm) { return norm <= DBL_MAX; }

/// As clip_grad_norm_ computes it.
constexpr double clippingScale(double norm, double limit) {
  double scale = limit / (norm + kClippingEpsilon);
  return scale > 1 ? 1 : scale;
}

} // namespace hp::kernels

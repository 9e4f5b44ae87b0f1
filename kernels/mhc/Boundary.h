// The operands of the mHC kernels, as the reference, the CPU and the CUDA versions all take them.
// docs/mhc.md has the mathematics.
//
// Every array is dense and row-major, and is aligned to its element type and no further. No result
// overlaps another array. A kernel writes all of each result, whatever it held before. The comments
// give shapes for T tokens of width H. `Real` is float, or double for the reference alone.

#pragma once

#include <cstdint>

namespace hp::kernels::mhc {

inline constexpr int kStreams = 4;
/// The projection yields the logits of `pre`, `post` and `mix`, in that order.
inline constexpr int kPostLogits = kStreams, kMixLogits = 2 * kStreams;
inline constexpr int kLogits = kMixLogits + kStreams * kStreams;
/// Each group of logits has its own element of `alpha`.
inline constexpr int kGroups = 3;
/// A boundary's rounds of Sinkhorn's iteration. In the first, a softmax normalises the rows.
inline constexpr int kRounds = 20;

enum class Dtype : uint8_t { BFloat16, Float32, Float64 };

struct Shape {
  /// It may be zero. The parameters' gradients are then zero.
  int64_t tokens;
  /// At least one.
  int64_t width;
  /// The type behind every `void *` but the gain and its gradient.
  Dtype streams;
  /// That of the streams, or `Real`.
  Dtype gain;
};

/// How a token's streams are read and written. `Real` is const in an input.
template <typename Real>
struct Coefficients {
  Real *pre;  // [T, 4]
  Real *post; // [T, 4]
  Real *mix;  // [T, 4, 4]
};

/// The parameters that map a token's streams to its coefficients.
template <typename Real>
struct Mapping {
  Real *phi;   // [24, 4H]
  Real *alpha; // [3]
  Real *bias;  // [24]
};

/// What a forward leaves for its backward, which repeats Sinkhorn's iteration from it.
template <typename Real>
struct Cache {
  Real *projection; // [T, 24]: phi times the streams, before `invRms`
  Real *invRms;     // [T]: of the streams
  Real *rstd;       // [T]: of the block's input, before its norm. The classic form has none.
};

template <typename Real>
struct Inputs {
  const void *y; // [T, H]
  const void *x; // [T, 4, H]
  Coefficients<const Real> coefficients;
  Mapping<const Real> mapping;
  const void *gain; // [H]
};

template <typename Real>
struct Forward {
  Shape shape;
  Inputs<Real> inputs;
  Real hcEps, normEps;

  void *newX; // [T, 4, H]
  Coefficients<Real> next;
  void *blockInput; // [T, H]
  Cache<Real> cache;
};

template <typename Real>
struct Backward {
  Shape shape;
  Inputs<Real> inputs;
  Real hcEps;
  /// The forward's results. The norm's backward needs mean(gradBlockInput * blockInput) before it
  /// can start on a token, and with `blockInput` at hand that takes no pass over the streams.
  const void *newX, *blockInput;
  Cache<const Real> cache;
  /// Any of these five may be null, which stands for zeros.
  const void *gradNewX;
  Coefficients<const Real> gradNext;
  const void *gradBlockInput;

  void *gradY, *gradX;
  Coefficients<Real> gradCoefficients;
  Mapping<Real> gradMapping;
  void *gradGain;
};

/// The classic form maps the streams as they come, and sums them with the `pre` that it has found.
template <typename Real>
struct Collapse {
  Shape shape;
  const void *x; // [T, 4, H]
  Mapping<const Real> mapping;
  Real hcEps, normEps;
  /// At least one.
  int rounds;

  /// `pre` is null.
  Coefficients<Real> coefficients;
  void *collapsed; // [T, H]
  Cache<Real> cache;
};

template <typename Real>
struct CollapseBackward {
  Shape shape;
  const void *x;
  Mapping<const Real> mapping;
  Real hcEps;
  int rounds;
  Cache<const Real> cache;
  /// `pre` is null. The other three may be, which stands for zeros.
  Coefficients<const Real> gradCoefficients;
  const void *gradCollapsed;

  void *gradX;
  Mapping<Real> gradMapping;
};

} // namespace hp::kernels::mhc

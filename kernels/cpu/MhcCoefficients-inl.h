// From mHC's projection to its coefficients, and back. Each lane of a vector is one token, so
// Sinkhorn's iteration on a 4x4 matrix needs no shuffle.

#if defined(HP_KERNELS_CPU_MHC_COEFFICIENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HP_KERNELS_CPU_MHC_COEFFICIENTS_INL_H
#undef HP_KERNELS_CPU_MHC_COEFFICIENTS_INL_H
#else
#define HP_KERNELS_CPU_MHC_COEFFICIENTS_INL_H
#endif

#include "kernels/cpu/MhcStrips-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

using mhc::kGroups;
using mhc::kMixLogits;
using mhc::kPostLogits;

inline constexpr int kCells = kStreams * kStreams;

/// N numbers of each of a vector's worth of tokens.
template <int N>
struct AcrossTokens {
  HWY_INLINE Floats operator[](int i) const { return loadAligned(values[i]); }
  HWY_INLINE void set(int i, Floats value) { storeAligned(value, values[i]); }

  /// From an array [T, N]. Spare lanes are zero, and so are all if the array is absent.
  static AcrossTokens read(const float *array, const Range &tokens) {
    AcrossTokens result;
    if (!array || tokens.count < kLanes)
      result = {};
    for (int64_t lane = 0; array && lane < tokens.count; ++lane)
      unrolled<N>([&](int i) HP_INLINE_LAMBDA {
        result.values[i][lane] = array[(tokens.first + lane) * N + i];
      });
    return result;
  }

  void write(float *array, const Range &tokens) const {
    for (int64_t lane = 0; lane < tokens.count; ++lane)
      unrolled<N>([&](int i)
                      HP_INLINE_LAMBDA { array[(tokens.first + lane) * N + i] = values[i][lane]; });
  }

  HWY_ALIGN float values[N][kLanes];
};

using Matrices = AcrossTokens<kCells>;
using Quadruples = AcrossTokens<kStreams>;

struct Sigmoid {
  explicit HWY_INLINE Sigmoid(Floats x) {
    // The exponential of -|x| cannot overflow, and neither result suffers a cancellation.
    Floats small = exponential(hn::Neg(hn::Abs(x)));
    Floats upper = hn::Div(splat(1), hn::Add(splat(1), small)), lower = hn::Mul(small, upper);
    value = hn::IfThenElse(hn::Lt(x, splat(0)), lower, upper);
    slope = hn::Mul(lower, upper);
  }

  Floats value, slope;
};

enum class Lines : uint8_t { Rows, Columns };

template <Lines lines>
constexpr int cellOf(int line, int place) {
  return lines == Lines::Rows ? line * kStreams + place : place * kStreams + line;
}

HWY_INLINE Floats sumOf(const std::array<Floats, kStreams> &v) {
  return hn::Add(hn::Add(v[0], v[1]), hn::Add(v[2], v[3]));
}

/// The result of dividing each line by its sum, and the reciprocals of the divisors.
struct SinkhornStep {
  Matrices result;
  Quadruples factors;
};

/// `m` may be the step's own result.
template <Lines lines>
HWY_INLINE void normalise(const Matrices &m, Floats eps, SinkhornStep &step) {
  unrolled<kStreams>([&](int line) HP_INLINE_LAMBDA {
    std::array<Floats, kStreams> v;
    unrolled<kStreams>([&](int k) HP_INLINE_LAMBDA { v[k] = m[cellOf<lines>(line, k)]; });
    Floats factor = hn::Div(splat(1), hn::Add(sumOf(v), eps));
    step.factors.set(line, factor);
    unrolled<kStreams>([&](int k) HP_INLINE_LAMBDA {
      step.result.set(cellOf<lines>(line, k), hn::Mul(v[k], factor));
    });
  });
}

template <Lines lines>
HWY_INLINE void normaliseBackward(const SinkhornStep &step, Matrices &grad) {
  unrolled<kStreams>([&](int line) HP_INLINE_LAMBDA {
    std::array<Floats, kStreams> products;
    unrolled<kStreams>([&](int k) HP_INLINE_LAMBDA {
      products[k] = hn::Mul(grad[cellOf<lines>(line, k)], step.result[cellOf<lines>(line, k)]);
    });
    Floats dot = sumOf(products);
    unrolled<kStreams>([&](int k) HP_INLINE_LAMBDA {
      int cell = cellOf<lines>(line, k);
      grad.set(cell, hn::Mul(hn::Sub(grad[cell], dot), step.factors[line]));
    });
  });
}

/// The coefficients of up to a vector's worth of tokens, as the cache implies them.
class TokenMapper {
public:
  /// The sums over tokens that backward() adds to: the gradients of the bias and of alpha.
  static constexpr int kSums = kLogits + kGroups;

  TokenMapper(const mhc::Mapping<const float> &mapping, const float *projections,
              const float *invRmses, float eps, int rounds, const Range &tokens)
      : mapping(mapping), tokens(tokens), eps(eps), rounds(rounds),
        projection(AcrossTokens<kLogits>::read(projections, tokens)),
        invRms(AcrossTokens<1>::read(invRmses, tokens)) {}

  void writePre(float *array, const Range &rows) const {
    Quadruples pre;
    for (int i = 0; i < kStreams; ++i)
      pre.set(i, hn::Add(Sigmoid(logit(i)).value, splat(eps)));
    pre.write(array, rows);
  }

  void writePostAndMix(const mhc::Coefficients<float> &results) const {
    Quadruples post;
    for (int i = 0; i < kStreams; ++i)
      post.set(i, hn::Mul(Sigmoid(logit(kPostLogits + i)).value, splat(2)));
    post.write(results.post, tokens);

    SinkhornStep step;
    sinkhorn([&](int) HP_INLINE_LAMBDA -> SinkhornStep & { return step; });
    step.result.write(results.mix, tokens);
  }

  /// The floats of scratch memory that backward() needs.
  static int64_t historySize(int rounds) {
    return int64_t(sizeof(SinkhornStep) / sizeof(float)) * 2 * rounds;
  }

  /// Writes the tokens' rows of `gradProjection` [T, 24]. The streams' gradient also has a part
  /// that comes through their norm: it is `shrink` [T] times the streams, which have `length`
  /// elements.
  void backward(const Quadruples &gradPre, const mhc::Coefficients<const float> &grads,
                int64_t length, float *history, float *gradProjection, float *shrink,
                float *sums) const {
    AcrossTokens<kLogits> grad;
    Quadruples gradPost = Quadruples::read(grads.post, tokens);
    for (int i = 0; i < kStreams; ++i) {
      int l = kPostLogits + i;
      grad.set(i, hn::Mul(gradPre[i], Sigmoid(logit(i)).slope));
      grad.set(l, hn::Mul(hn::Mul(gradPost[i], splat(2)), Sigmoid(logit(l)).slope));
    }
    Matrices gradMix = Matrices::read(grads.mix, tokens);
    sinkhornBackward(reinterpret_cast<SinkhornStep *>(history), gradMix);
    for (int cell = 0; cell < kCells; ++cell)
      grad.set(kMixLogits + cell, gradMix[cell]);

    auto isToken = hn::FirstN(kFloats, tokens.count);
    Floats along = splat(0);
    std::array<Floats, kGroups> gradAlpha = zeros<kGroups>();
    for (int l = 0; l < kLogits; ++l) {
      Floats g = hn::IfThenElseZero(isToken, grad[l]);
      sums[l] += total(g);
      gradAlpha[groupOf(l)] = hn::MulAdd(g, normal(l), gradAlpha[groupOf(l)]);
      grad.set(l, hn::Mul(hn::Mul(g, splat(mapping.alpha[groupOf(l)])), invRms[0]));
      along = hn::MulAdd(grad[l], normal(l), along);
    }
    for (int group = 0; group < kGroups; ++group)
      sums[kLogits + group] += total(gradAlpha[group]);
    grad.write(gradProjection, tokens);
    hn::StoreN(hn::Mul(hn::Mul(along, invRms[0]), splat(-1 / float(length))), kFloats,
               shrink + tokens.first, tokens.count);
  }

private:
  static int groupOf(int l) { return std::min(l / kStreams, kGroups - 1); }

  HWY_INLINE Floats normal(int l) const { return hn::Mul(projection[l], invRms[0]); }
  HWY_INLINE Floats logit(int l) const {
    return hn::MulAdd(splat(mapping.alpha[groupOf(l)]), normal(l), splat(mapping.bias[l]));
  }

  void softmax(SinkhornStep &step) const {
    for (int row = 0; row < kStreams; ++row) {
      std::array<Floats, kStreams> v;
      unrolled<kStreams>([&](int k)
                             HP_INLINE_LAMBDA { v[k] = logit(kMixLogits + row * kStreams + k); });
      Floats maximum = hn::Max(hn::Max(v[0], v[1]), hn::Max(v[2], v[3]));
      unrolled<kStreams>([&](int k) HP_INLINE_LAMBDA {
        step.result.set(row * kStreams + k, exponential(hn::Sub(v[k], maximum)));
      });
    }
    normalise<Lines::Rows>(step.result, splat(0), step);
  }

  /// `stepAt` gives the place for each of the 2 * rounds steps, of which the softmax is the first.
  template <typename StepAt>
  HWY_INLINE void sinkhorn(const StepAt &stepAt) const {
    softmax(stepAt(0));
    Floats epsilon = splat(eps);
    Matrices start;
    for (int cell = 0; cell < kCells; ++cell)
      start.set(cell, hn::Add(stepAt(0).result[cell], epsilon));
    normalise<Lines::Columns>(start, epsilon, stepAt(1));
    for (int step = 2; step < 2 * rounds; step += 2) {
      normalise<Lines::Rows>(stepAt(step - 1).result, epsilon, stepAt(step));
      normalise<Lines::Columns>(stepAt(step).result, epsilon, stepAt(step + 1));
    }
  }

  /// Turns the gradient of `mix` into that of its logits.
  void sinkhornBackward(SinkhornStep *steps, Matrices &grad) const {
    sinkhorn([&](int step) HP_INLINE_LAMBDA -> SinkhornStep & { return steps[step]; });
    // A softmax's backward is that of a division with these factors, times the softmax.
    for (int row = 0; row < kStreams; ++row)
      steps[0].factors.set(row, splat(1));
    for (int step = 2 * rounds - 2; step >= 0; step -= 2) {
      normaliseBackward<Lines::Columns>(steps[step + 1], grad);
      normaliseBackward<Lines::Rows>(steps[step], grad);
    }
    for (int cell = 0; cell < kCells; ++cell)
      grad.set(cell, hn::Mul(grad[cell], steps[0].result[cell]));
  }

  mhc::Mapping<const float> mapping;
  Range tokens;
  float eps;
  int rounds;
  AcrossTokens<kLogits> projection;
  AcrossTokens<1> invRms;
};

/// Calls `body` with each vector's worth of the tokens, whose first is a multiple of that.
template <typename Body>
void forEachVectorOfTokens(const Range &tokens, const Body &body) {
  for (int64_t first = tokens.first; first < tokens.end(); first += kLanes)
    body(Range(first / kLanes, kLanes, tokens.end()));
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

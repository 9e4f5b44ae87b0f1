// mHC's backward, in both forms. It has three phases:
//
//  1. For each token, the coefficients' gradients go back to the projection. That leaves a few
//     numbers per token, with which each column of the streams can be done without the others.
//  2. A task takes one strip through a chunk of the tokens, with its parts of phi and of phi's
//     gradient in the second cache all along. A boundary reads its streams only here, once.
//  3. What the tasks have summed is added up in a fixed order: over chunks for the parameters, and
//     over strips for the coefficients.

#include "kernels/cpu/Kernels.h"
#include "kernels/cpu/Mhc.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/MhcBackward.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/MhcProjectionBackward-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// Stands in for a strip of an absent gradient.
template <typename Stream>
constexpr Stream kNoGradient[kStripWidth] = {};

/// A strip of row `row` of an array that may be absent.
template <typename Stream>
const Stream *rowOf(const void *array, int64_t row, int64_t width, const Range &strip) {
  return array ? static_cast<const Stream *>(array) + row * width + strip.first
               : kNoGradient<Stream>;
}

template <typename Stream>
float dot(const void *a, int64_t rowOfA, const void *b, int64_t rowOfB, int64_t width) {
  if (!a)
    return 0;
  const Stream *left = static_cast<const Stream *>(a) + rowOfA * width;
  const Stream *right = static_cast<const Stream *>(b) + rowOfB * width;
  // Two sums take turns, so that one's latency hides the other's.
  Floats sum = splat(0), other = splat(0);
  forEachVector(width, [&](auto at) HP_INLINE_LAMBDA {
    Floats next = hn::MulAdd(load(at, left), load(at, right), other);
    other = sum;
    sum = next;
  });
  return total(hn::Add(sum, other));
}

template <typename Stream>
class BoundaryBackward {
public:
  BoundaryBackward(const mhc::Backward<float> &call, Resources &resources)
      : call(call), resources(resources), tokens(call.shape.tokens), width(call.shape.width),
        projection(call.shape, call.inputs.mapping, call.cache, call.hcEps, mhc::kRounds) {
    Carver carver;
    carver.add(gain, width);
    carver.add(means, tokens);
    carver.add(gainSums, projection.chunks() * width);
    carver.add(coefficientSums, projection.strips() * tokens * kLogits);
    projection.allocate(carver, resources);
  }

  void run() {
    widenGain(call.inputs.gain, call.shape.gain, Range(0, width, width), gain);
    std::fill_n(gainSums, projection.chunks() * width, 0.0F);
    projection.prepare(
        resources, call.gradNext, [&](const TokenMapper &, const Range &some) HWY_ATTR {
          for (int64_t t = some.first; t < some.end(); ++t)
            means[t] =
                dot<Stream>(call.gradBlockInput, t, call.blockInput, t, width) / float(width);
          return Quadruples::read(call.gradNext.pre, some);
        });

    Lookahead<Stream> lookahead(width);
    for (const void *streams : {call.newX, call.gradNewX, call.inputs.x, (const void *)call.gradX})
      lookahead.watch(streams, kStreams);
    for (const void *row : {call.gradBlockInput, call.inputs.y, (const void *)call.gradY})
      lookahead.watch(row, 1);
    projection.sweep(resources, lookahead, [&](const TokenStrip &part) HWY_ATTR {
      float *sums =
          coefficientSums + (part.strip.first / kStripWidth * tokens + part.token) * kLogits;
      completeGradient(part, sums);
      unmix(part, sums);
    });

    projection.finish(resources, call.gradMapping);
    sumCoefficientGradients();
    sumGainGradient();
  }

private:
  /// Adds what reaches the new streams directly, through their norm, and through the block's input.
  HWY_NOINLINE void completeGradient(const TokenStrip &part, float *gradPre) const {
    const auto [token, strip, chunk, shrink, streams, grad] = part;
    const Stream *newX = rowOf<Stream>(call.newX, token * kStreams, width, strip);
    const Stream *gradNewX = rowOf<Stream>(call.gradNewX, token * kStreams, width, strip);
    const Stream *gradInput = rowOf<Stream>(call.gradBlockInput, token, width, strip);
    const int64_t stride = width, gradStride = call.gradNewX ? width : 0;
    const float *weight = gain + strip.first, rstd = call.cache.rstd[token];
    float *gradWeight = gainSums + chunk * width + strip.first;

    auto pre = splats<kStreams>(call.inputs.coefficients.pre + token * kStreams);
    Floats scale = splat(rstd), along = splat(means[token] * rstd * rstd), own = splat(shrink);
    auto sums = zeros<kStreams>();
    forEachVector(strip.count, [&](auto at) HP_INLINE_LAMBDA {
      std::array<Floats, kStreams> values;
      Floats mixed = splat(0);
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        values[i] = load(at, newX + i * stride);
        storeAligned(values[i], streams + inPanel(at, i));
        mixed = hn::MulAdd(pre[i], values[i], mixed);
      });
      Floats scaled = hn::Mul(load(at, gradInput), scale);
      at.store(hn::MulAdd(scaled, mixed, at.load(gradWeight)), gradWeight);
      Floats gradMixed = hn::NegMulAdd(mixed, along, hn::Mul(scaled, at.load(weight)));
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        sums[i] = hn::MulAdd(gradMixed, values[i], sums[i]);
        float *place = grad + inPanel(at, i);
        Floats g = hn::Add(loadAligned(place), load(at, gradNewX + i * gradStride));
        storeAligned(hn::MulAdd(pre[i], gradMixed, hn::MulAdd(own, values[i], g)), place);
      });
    });
    storeTotals(sums, gradPre);
  }

  /// Takes the new streams' gradient back to the five rows that were mixed into them.
  void unmix(const TokenStrip &part, float *sums) const {
    const auto &[pre, post, mix] = call.inputs.coefficients;
    unmixRow(part, call.inputs.y, call.gradY, part.token, post, sums + kPostLogits);
    for (int j = 0; j < kStreams; ++j)
      unmixRow(part, call.inputs.x, call.gradX, part.token * kStreams + j, mix,
               sums + kMixLogits + j * kStreams);
  }

  /// Each row of `array` went into the new streams with that row of `allWeights`.
  HWY_NOINLINE void unmixRow(const TokenStrip &part, const void *array, void *gradArray,
                             int64_t row, const float *allWeights, float *gradWeights) const {
    const Stream *values = rowOf<Stream>(array, row, width, part.strip);
    Stream *result = static_cast<Stream *>(gradArray) + row * width + part.strip.first;
    const float *grad = part.grad;
    auto weights = splats<kStreams>(allWeights + row * kStreams);
    auto sums = zeros<kStreams>();
    forEachVector(part.strip.count, [&](auto at) HP_INLINE_LAMBDA {
      Floats value = load(at, values), sum = splat(0);
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        Floats g = loadAligned(grad + inPanel(at, i));
        sums[i] = hn::MulAdd(g, value, sums[i]);
        sum = hn::MulAdd(g, weights[i], sum);
      });
      store(at, sum, result);
    });
    storeTotals(sums, gradWeights);
  }

  void sumCoefficientGradients() const {
    constexpr int64_t kTokensPerTask = 256;
    forEachRange(resources, kTokensPerTask, tokens, [&](const Range &some) HWY_ATTR {
      float *sums = coefficientSums + some.first * kLogits;
      for (int64_t strip = 1; strip < projection.strips(); ++strip)
        accumulate(sums + strip * tokens * kLogits, some.count * kLogits, sums);
      const auto &[pre, post, mix] = call.gradCoefficients;
      for (int64_t t = some.first; t < some.end(); ++t, sums += kLogits) {
        std::copy_n(sums, kStreams, pre + t * kStreams);
        std::copy_n(sums + kPostLogits, kStreams, post + t * kStreams);
        std::copy_n(sums + kMixLogits, kCells, mix + t * kCells);
      }
    });
  }

  void sumGainGradient() const {
    forEachVector(width, [&](auto at) HP_INLINE_LAMBDA {
      Floats sum = splat(0);
      for (int64_t chunk = 0; chunk < projection.chunks(); ++chunk)
        sum = hn::Add(sum, at.load(gainSums + chunk * width));
      if (call.shape.gain == mhc::Dtype::BFloat16)
        store(at, sum, static_cast<bfloat16_t *>(call.gradGain));
      else
        store(at, sum, static_cast<float *>(call.gradGain));
    });
  }

  const mhc::Backward<float> &call;
  Resources &resources;
  int64_t tokens, width;
  ProjectionBackward projection;
  float *gain;            // [H]
  float *means;           // [T]: of the block's input times its gradient
  float *gainSums;        // [chunks, H]
  float *coefficientSums; // [strips, T, 24]: the gradients of pre, post and mix
};

template <typename Stream>
void runCollapse(const mhc::CollapseBackward<float> &call, Resources &resources) {
  const int64_t width = call.shape.width;
  ProjectionBackward projection(call.shape, call.mapping, call.cache, call.hcEps, call.rounds);
  Carver carver;
  float *pres = nullptr;
  carver.add(pres, call.shape.tokens * kStreams);
  projection.allocate(carver, resources);

  // The gradient of `pre` comes before all else, which costs this form a pass over the streams.
  projection.prepare(resources, call.gradCoefficients,
                     [&](const TokenMapper &mapper, const Range &some) HWY_ATTR {
                       mapper.writePre(pres, some);
                       Quadruples gradPre{};
                       for (int64_t t = some.first; t < some.end(); ++t)
                         for (int i = 0; i < kStreams; ++i)
                           gradPre.values[i][t - some.first] =
                               dot<Stream>(call.gradCollapsed, t, call.x, t * kStreams + i, width);
                       return gradPre;
                     });

  Lookahead<Stream> lookahead(width);
  lookahead.watch(call.x, kStreams);
  lookahead.watch(call.gradX, kStreams);
  lookahead.watch(call.gradCollapsed, 1);
  projection.sweep(resources, lookahead, [&](const TokenStrip &part) HWY_ATTR {
    const auto [token, strip, chunk, shrink, streams, grad] = part;
    const Stream *x = rowOf<Stream>(call.x, token * kStreams, width, strip);
    const Stream *gradCollapsed = rowOf<Stream>(call.gradCollapsed, token, width, strip);
    Stream *gradX = static_cast<Stream *>(call.gradX) + token * kStreams * width + strip.first;
    auto pre = splats<kStreams>(pres + token * kStreams);
    forEachVector(strip.count, [&](auto at) HP_INLINE_LAMBDA {
      Floats upstream = load(at, gradCollapsed);
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        Floats value = load(at, x + i * width);
        storeAligned(value, streams + inPanel(at, i));
        Floats g = hn::MulAdd(splat(shrink), value, loadAligned(grad + inPanel(at, i)));
        store(at, hn::MulAdd(pre[i], upstream, g), gradX + i * width);
      });
    });
  });
  projection.finish(resources, call.gradMapping);
}

} // namespace

void boundaryBackward(const mhc::Backward<float> &call, Resources &resources) {
  if (call.shape.streams == mhc::Dtype::BFloat16)
    BoundaryBackward<bfloat16_t>(call, resources).run();
  else
    BoundaryBackward<float>(call, resources).run();
}

void collapseBackward(const mhc::CollapseBackward<float> &call, Resources &resources) {
  if (call.shape.streams == mhc::Dtype::BFloat16)
    runCollapse<bfloat16_t>(call, resources);
  else
    runCollapse<float>(call, resources);
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hp::kernels::cpu {

void run(const mhc::Backward<float> &call, Resources &resources) {
  HWY_EXPORT(boundaryBackward);
  HWY_DYNAMIC_DISPATCH(boundaryBackward)(call, resources);
}

void run(const mhc::CollapseBackward<float> &call, Resources &resources) {
  HWY_EXPORT(collapseBackward);
  HWY_DYNAMIC_DISPATCH(collapseBackward)(call, resources);
}

} // namespace hp::kernels::cpu
#endif

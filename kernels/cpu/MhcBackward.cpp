// mHC's backward, in both forms. It has three phases:
//
//  1. For each token, the coefficients' gradients go back to the projection. That leaves a few
//     numbers per token, with which each column of the streams can be done without the others.
//  2. A task takes a chunk of the tokens through a band of strips, a tile of tokens at a time. A
//     boundary reads its streams only here, once.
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

/// A strip of row `row` of an array that may be absent.
template <typename Stream>
const Stream *rowOf(const void *array, int64_t row, int64_t width, const Range &strip) {
  return array ? static_cast<const Stream *>(array) + row * width + strip.first : kZeros<Stream>;
}

template <typename Stream>
float dot(const void *a, int64_t rowOfA, const void *b, int64_t rowOfB, int64_t width) {
  if (!a)
    return 0;
  const Stream *left = static_cast<const Stream *>(a) + rowOfA * width;
  const Stream *right = static_cast<const Stream *>(b) + rowOfB * width;
  Span sum{splat(0), splat(0)};
  forEachSpan(width, [&](auto at) HP_INLINE_LAMBDA {
    sum = mulAdd(load<Stream>(at, left), load<Stream>(at, right), sum);
  });
  return total(hn::Add(sum.first, sum.second));
}

template <typename Stream>
class BoundaryBackward {
public:
  BoundaryBackward(const mhc::Backward<float> &call, Resources &resources)
      : call(call), resources(resources), tokens(call.shape.tokens), width(call.shape.width),
        paddedWidth(roundUp(width, kSpan)),
        projection(call.shape, call.inputs.mapping, call.cache, call.hcEps, mhc::kRounds) {
    Carver carver;
    carver.add(gain, paddedWidth);
    carver.add(means, tokens);
    carver.add(gainSums, projection.chunks() * paddedWidth);
    carver.add(coefficientSums, projection.strips() * tokens * kLogits);
    projection.allocate(carver, resources);
  }

  void run() {
    packGain<Stream>(call.inputs.gain, call.shape, gain);
    std::fill_n(gainSums, projection.chunks() * paddedWidth, 0.0F);
    projection.prepare(
        resources, call.gradNext, [&](const TokenMapper &, const Range &some) HWY_ATTR {
          for (int64_t t = some.first; t < some.end(); ++t)
            means[t] =
                dot<Stream>(call.gradBlockInput, t, call.blockInput, t, width) / float(width);
          return Quadruples::read(call.gradNext.pre, some);
        });

    Lookahead<Stream> lookahead(width, ProjectionBackward<Stream>::kTurnsPerToken + kOwnTurns);
    lookahead.watch(call.newX, kStreams);
    lookahead.watch(call.gradNewX, kStreams);
    lookahead.watch(call.inputs.x, kStreams);
    lookahead.watch(call.gradBlockInput, 1);
    lookahead.watch(call.inputs.y, 1);
    lookahead.watch(call.gradY, 1);
    lookahead.watch(call.gradX, kStreams);
    projection.sweep(
        resources, lookahead, [&](const TokenStrip &part, Lookahead<Stream> &ahead) HWY_ATTR {
          float *sums =
              coefficientSums +
              (part.strip.first / ProjectionBackward<Stream>::kStripWidth * tokens + part.token) *
                  kLogits;
          completeGradient(part, sums, ahead.takeTurn());
          unmix(part, sums, ahead);
        });

    projection.finish(resources, call.gradMapping);
    sumCoefficientGradients();
    sumGainGradient();
  }

private:
  /// The lookahead's turns in completeGradient() and unmix().
  static constexpr int kOwnTurns = 2 + kStreams;

  /// Adds what reaches the new streams directly, through their norm, and through the block's input.
  HWY_NOINLINE void completeGradient(const TokenStrip &part, float *gradPre,
                                     const Stream *ahead) const {
    const auto [token, strip, chunk, shrink, streams, grad] = part;
    const Stream *newX = rowOf<Stream>(call.newX, token * kStreams, width, strip);
    const Stream *gradNewX = rowOf<Stream>(call.gradNewX, token * kStreams, width, strip);
    const Stream *gradInput = rowOf<Stream>(call.gradBlockInput, token, width, strip);
    const int64_t stride = width, gradStride = call.gradNewX ? width : 0;
    const float *weight = gain + strip.first, rstd = call.cache.rstd[token];
    float *gradWeight = gainSums + chunk * paddedWidth + strip.first;

    auto pre = splats<kStreams>(call.inputs.coefficients.pre + token * kStreams);
    Floats scale = splat(rstd), along = splat(-means[token] * rstd * rstd), own = splat(shrink);
    auto sums = zeros<kStreams>();
    forEachSpan(strip.count, [&](auto at) HP_INLINE_LAMBDA {
      fetchPart<kSpan>(ahead);
      Span mixed;
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        Span value = load<Stream>(at, newX + i * stride);
        value.to(streams + inPanel(at, i));
        mixed = i == 0 ? mul(pre[i], value) : mulAdd(pre[i], value, mixed);
      });
      Span scaled = mul(scale, load<Stream>(at, gradInput));
      mulAdd(scaled, mixed, Span::from(gradWeight + at.offset)).to(gradWeight + at.offset);
      Span gradMixed = mulAdd(along, mixed, mul(scaled, Span::from(weight + at.offset)));
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        Span value = Span::from(streams + inPanel(at, i));
        addProducts(gradMixed, value, sums[i]);
        Span g =
            add(Span::from(grad + inPanel(at, i)), load<Stream>(at, gradNewX + i * gradStride));
        mulAdd(pre[i], gradMixed, mulAdd(own, value, g)).to(grad + inPanel(at, i));
      });
    });
    hn::StoreU(totals(sums), kFourFloats, gradPre);
  }

  /// Takes the new streams' gradient back to the five rows that were mixed into them.
  void unmix(const TokenStrip &part, float *sums, Lookahead<Stream> &ahead) const {
    const auto &[pre, post, mix] = call.inputs.coefficients;
    unmixRow(part, call.inputs.y, call.gradY, part.token, post, sums + kPostLogits,
             ahead.takeTurn());
    for (int j = 0; j < kStreams; ++j)
      unmixRow(part, call.inputs.x, call.gradX, part.token * kStreams + j, mix,
               sums + kMixLogits + j * kStreams, ahead.takeTurn());
  }

  /// Each row of `array` went into the new streams with that row of `allWeights`.
  HWY_NOINLINE void unmixRow(const TokenStrip &part, const void *array, void *gradArray,
                             int64_t row, const float *allWeights, float *gradWeights,
                             const Stream *ahead) const {
    const Stream *values = rowOf<Stream>(array, row, width, part.strip);
    Stream *result = static_cast<Stream *>(gradArray) + row * width + part.strip.first;
    const float *grad = part.grad;
    auto weights = splats<kStreams>(allWeights + row * kStreams);
    auto sums = zeros<kStreams>();
    forEachSpan(part.strip.count, [&](auto at) HP_INLINE_LAMBDA {
      fetchPart<kSpan>(ahead);
      Span value = load<Stream>(at, values), sum;
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        Span g = Span::from(grad + inPanel(at, i));
        addProducts(g, value, sums[i]);
        sum = i == 0 ? mul(weights[i], g) : mulAdd(weights[i], g, sum);
      });
      store<Stream>(at, sum, result);
    });
    hn::StoreU(totals(sums), kFourFloats, gradWeights);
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
    forEachSpan(width, [&](auto at) HP_INLINE_LAMBDA {
      Span sum{splat(0), splat(0)};
      for (int64_t chunk = 0; chunk < projection.chunks(); ++chunk)
        sum = add(sum, Span::from(gainSums + chunk * paddedWidth + at.offset));
      if (call.shape.gain == call.shape.streams)
        store<Stream>(at, sum, static_cast<Stream *>(call.gradGain));
      else
        store<Stream>(at, sum, static_cast<float *>(call.gradGain));
    });
  }

  const mhc::Backward<float> &call;
  Resources &resources;
  int64_t tokens, width, paddedWidth;
  ProjectionBackward<Stream> projection;
  float *gain;            // [H]
  float *means;           // [T]: of the block's input times its gradient
  float *gainSums;        // [chunks, H]
  float *coefficientSums; // [strips, T, 24]: the gradients of pre, post and mix
};

template <typename Stream>
void runCollapse(const mhc::CollapseBackward<float> &call, Resources &resources) {
  const int64_t width = call.shape.width;
  ProjectionBackward<Stream> projection(call.shape, call.mapping, call.cache, call.hcEps,
                                        call.rounds);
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

  Lookahead<Stream> lookahead(width, ProjectionBackward<Stream>::kTurnsPerToken);
  lookahead.watch(call.x, kStreams);
  lookahead.watch(call.gradX, kStreams);
  lookahead.watch(call.gradCollapsed, 1);
  projection.sweep(resources, lookahead, [&](const TokenStrip &part, Lookahead<Stream> &) HWY_ATTR {
    const auto [token, strip, chunk, shrink, streams, grad] = part;
    const Stream *x = rowOf<Stream>(call.x, token * kStreams, width, strip);
    const Stream *gradCollapsed = rowOf<Stream>(call.gradCollapsed, token, width, strip);
    Stream *gradX = static_cast<Stream *>(call.gradX) + token * kStreams * width + strip.first;
    auto pre = splats<kStreams>(pres + token * kStreams);
    forEachSpan(strip.count, [&](auto at) HP_INLINE_LAMBDA {
      Span upstream = load<Stream>(at, gradCollapsed);
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        Span value = load<Stream>(at, x + i * width);
        value.to(streams + inPanel(at, i));
        Span g = mulAdd(splat(shrink), value, Span::from(grad + inPanel(at, i)));
        store<Stream>(at, mulAdd(pre[i], upstream, g), gradX + i * width);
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

// mHC's forward, in both forms. A task takes a tile of tokens through all strips. In each strip it
// fills a panel with the streams of a few tokens, and multiplies that by phi while it is in the
// nearest cache. The streams are read from memory once.

#include "kernels/cpu/Mhc.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/MhcForward.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/MhcCoefficients-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {
namespace {

/// The panel then takes half of the nearest cache.
constexpr int64_t kStripWidth = 256, kPanelStride = panelStride(kStripWidth);
/// The tokens of a task, which share each strip of phi while it is in the second cache.
constexpr int64_t kTile = 32;
/// Twelve sums and their operands fill AVX2's sixteen registers.
constexpr int kPanelTokens = 4, kLogitsAtOnce = 3;

/// How much of a panel's row makes a turn of the lookahead.
constexpr int kTurnSpans = 8;
constexpr int kTurnsPerToken =
    kLogits / kLogitsAtOnce * kStreams * kStripWidth / (kTurnSpans * kSpan * kPanelTokens);

float reciprocalRms(float squares, int64_t count, float eps) {
  return 1 / std::sqrt(squares / float(count) + eps);
}

/// Lays out phi in the order in which project() reads it.
template <typename Stream>
void packPhi(const float *phi, int64_t width, float *packed, Resources &resources) {
  forEachRange(resources, kStripWidth, width, [&](const Range &strip) HWY_ATTR {
    float *place = packed + kLogits * kStreams * strip.first;
    for (int64_t first = 0; first < kLogits; first += kLogitsAtOnce) {
      forEachSpan(strip.count, [&](auto at) HP_INLINE_LAMBDA {
        for (int stream = 0; stream < kStreams; ++stream, place += kLogitsAtOnce * kSpan) {
          for (int l = 0; l < kLogitsAtOnce; ++l) {
            Span span =
                load<Stream>(at, phi + ((first + l) * kStreams + stream) * width + strip.first);
            storeAligned(span.first, place + l * kLanes);
            storeAligned(span.second, place + (kLogitsAtOnce + l) * kLanes);
          }
        }
      });
    }
  });
}

/// Adds the products of the panel's rows with those of phi to their columns of `projection` [24,
/// kTile].
template <typename Stream>
HWY_NOINLINE void project(const float *panel, int64_t length, const float *phi, float *projection,
                          Lookahead<Stream> &lookahead) {
  for (int first = 0; first < kLogits; first += kLogitsAtOnce) {
    std::array<std::array<Floats, kPanelTokens>, kLogitsAtOnce> sums;
    unrolled<kLogitsAtOnce>([&](int l) HP_INLINE_LAMBDA { sums[l] = zeros<kPanelTokens>(); });
    auto addVector = [&](int64_t k) HP_INLINE_LAMBDA {
      std::array<Floats, kLogitsAtOnce> weights;
      unrolled<kLogitsAtOnce>([&](int l)
                                  HP_INLINE_LAMBDA { weights[l] = loadAligned(phi + l * kLanes); });
      phi += kLogitsAtOnce * kLanes;
      unrolled<kPanelTokens>([&](int t) HP_INLINE_LAMBDA {
        Floats value = loadAligned(panel + t * kPanelStride + k);
        unrolled<kLogitsAtOnce>([&](int l) HP_INLINE_LAMBDA {
          sums[l][t] = hn::MulAdd(value, weights[l], sums[l][t]);
        });
      });
    };
    for (int64_t k = 0; k < length;) {
      const Stream *ahead = lookahead.takeTurn();
      for (int64_t end = std::min(k + kTurnSpans * kSpan, length); k < end; k += kSpan) {
        fetchPart<kStripWidth / kTurnSpans>(ahead);
        addVector(k);
        addVector(k + kLanes);
      }
    }
    unrolled<kLogitsAtOnce>([&](int l) HP_INLINE_LAMBDA {
      float *place = projection + (first + l) * kTile;
      hn::StoreU(hn::Add(hn::LoadU(kFourFloats, place), totals(sums[l])), kFourFloats, place);
    });
  }
}

/// Writes a tile's `projection` and `invRms`. `fill(token, strip, row)` puts a token's streams into
/// a row of the panel, and returns the sum of their squares.
template <typename Stream, typename Fill>
void projectTile(const Range &tile, int64_t width, const float *packedPhi, float normEps,
                 const mhc::Cache<float> &cache, float *panel, Lookahead<Stream> &lookahead,
                 const Fill &fill) {
  float projection[kTile * kLogits] = {}, squares[kTile] = {};
  lookahead.touchPages(tile.first, tile.end(), Range(0, width, width));
  for (int64_t index = 0; index * kStripWidth < width; ++index) {
    Range strip(index, kStripWidth, width);
    for (int64_t first = 0; first < tile.count; first += kPanelTokens) {
      int64_t end = std::min(first + kPanelTokens, tile.count);
      for (int64_t t = first; t < end; ++t)
        squares[t] += fill(tile.first + t, strip, panel + (t - first) * kPanelStride);
      if (end < tile.count)
        lookahead.aimAt(tile.first + end, std::min(tile.first + end + kPanelTokens, tile.end()),
                        strip.first);
      else if (strip.end() < width)
        lookahead.aimAt(tile.first, std::min(tile.first + kPanelTokens, tile.end()), strip.end());
      // The rows past the last token hold stale values, whose products nothing reads.
      project(panel, panelLength(strip), packedPhi + kLogits * kStreams * strip.first,
              projection + first, lookahead);
    }
  }
  for (int64_t t = 0; t < tile.count; ++t) {
    for (int l = 0; l < kLogits; ++l)
      cache.projection[(tile.first + t) * kLogits + l] = projection[l * kTile + t];
    cache.invRms[tile.first + t] = reciprocalRms(squares[t], kStreams * width, normEps);
  }
}

struct Squares {
  float streams, mixed;
};

/// Writes a strip of a token's new streams, both to their place and to `row`, and their sum by
/// `pre` to `mixed`.
template <typename Stream>
HWY_NOINLINE Squares mixStreams(const mhc::Forward<float> &call, int64_t token, const Range &strip,
                                float *row, float *mixed) {
  const int64_t width = call.shape.width, start = token * kStreams * width + strip.first;
  const Stream *y = static_cast<const Stream *>(call.inputs.y) + token * width + strip.first;
  const Stream *x = static_cast<const Stream *>(call.inputs.x) + start;
  Stream *newX = static_cast<Stream *>(call.newX) + start;
  const float *pre = call.inputs.coefficients.pre + token * kStreams;
  const float *post = call.inputs.coefficients.post + token * kStreams;
  const float *mix = call.inputs.coefficients.mix + token * kCells;

  auto squares = zeros<2>();
  Floats mixedSquares = splat(0);
  forEachSpan(strip.count, [&](auto at) HP_INLINE_LAMBDA {
    std::array<Span, kStreams> streams;
    Span output = load<Stream>(at, y), sum;
    unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA { streams[i] = mul(splat(post[i]), output); });
    unrolled<kStreams>([&](int j) HP_INLINE_LAMBDA {
      Span old = load<Stream>(at, x + j * width);
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        streams[i] = mulAdd(splat(mix[j * kStreams + i]), old, streams[i]);
      });
    });
    unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
      Span rounded = store<Stream>(at, streams[i], newX + i * width);
      rounded.to(row + inPanel(at, i));
      addProducts(rounded, rounded, squares[i % 2]);
      sum = i == 0 ? mul(splat(pre[i]), rounded) : mulAdd(splat(pre[i]), rounded, sum);
    });
    sum.to(mixed + at.offset);
    addProducts(sum, sum, mixedSquares);
  });
  return {total(hn::Add(squares[0], squares[1])), total(mixedSquares)};
}

template <typename Stream>
void runTile(const mhc::Forward<float> &call, const Range &tile, const float *packedPhi,
             const float *gain) {
  const int64_t width = call.shape.width, mixedStride = roundUp(width, kSpan);
  float *panel = scratch(kPanelTokens * kPanelStride + kTile * mixedStride);
  float *mixed = panel + kPanelTokens * kPanelStride, mixedSquares[kTile] = {};
  Lookahead<Stream> lookahead(width, kTurnsPerToken);
  lookahead.watch(call.inputs.y, 1);
  lookahead.watch(call.inputs.x, kStreams);
  lookahead.watch(call.newX, kStreams);
  projectTile(tile, width, packedPhi, call.normEps, call.cache, panel, lookahead,
              [&](int64_t token, const Range &strip, float *row) HWY_ATTR {
                int64_t t = token - tile.first;
                Squares squares = mixStreams<Stream>(call, token, strip, row,
                                                     mixed + t * mixedStride + strip.first);
                mixedSquares[t] += squares.mixed;
                return squares.streams;
              });

  for (int64_t t = 0; t < tile.count; ++t) {
    float rstd = reciprocalRms(mixedSquares[t], width, call.normEps);
    call.cache.rstd[tile.first + t] = rstd;
    const float *row = mixed + t * mixedStride;
    Stream *result = static_cast<Stream *>(call.blockInput) + (tile.first + t) * width;
    forEachSpan(width, [&](auto at) HP_INLINE_LAMBDA {
      Span normal = mul(splat(rstd), Span::from(row + at.offset));
      store<Stream>(at, mul(normal, Span::from(gain + at.offset)), result);
    });
  }
  forEachVectorOfTokens(tile, [&](const Range &tokens) HWY_ATTR {
    TokenMapper mapper(call.inputs.mapping, call.cache.projection, call.cache.invRms, call.hcEps,
                       mhc::kRounds, tokens);
    mapper.writePre(call.next.pre, tokens);
    mapper.writePostAndMix(call.next);
  });
}

template <typename Stream>
void runTile(const mhc::Collapse<float> &call, const Range &tile, const float *packedPhi) {
  const int64_t width = call.shape.width;
  auto streamsOf = [&](int64_t token) {
    return static_cast<const Stream *>(call.x) + token * kStreams * width;
  };
  Lookahead<Stream> lookahead(width, kTurnsPerToken);
  lookahead.watch(call.x, kStreams);
  projectTile(tile, width, packedPhi, call.normEps, call.cache,
              scratch(kPanelTokens * kPanelStride), lookahead,
              [&](int64_t token, const Range &strip, float *row) HWY_ATTR {
                const Stream *x = streamsOf(token) + strip.first;
                auto squares = zeros<kStreams>();
                forEachSpan(strip.count, [&](auto at) HP_INLINE_LAMBDA {
                  unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
                    Span value = load<Stream>(at, x + i * width);
                    value.to(row + inPanel(at, i));
                    addProducts(value, value, squares[i]);
                  });
                });
                return total(sumOf(squares));
              });

  forEachVectorOfTokens(tile, [&](const Range &tokens) HWY_ATTR {
    TokenMapper mapper(call.mapping, call.cache.projection, call.cache.invRms, call.hcEps,
                       call.rounds, tokens);
    float pres[kLanes * kStreams];
    mapper.writePre(pres, Range(0, kLanes, tokens.count));
    mapper.writePostAndMix(call.coefficients);
    for (int64_t t = 0; t < tokens.count; ++t) {
      const Stream *x = streamsOf(tokens.first + t);
      Stream *result = static_cast<Stream *>(call.collapsed) + (tokens.first + t) * width;
      auto pre = splats<kStreams>(pres + t * kStreams);
      forEachSpan(width, [&](auto at) HP_INLINE_LAMBDA {
        Span sum{splat(0), splat(0)};
        unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
          sum = mulAdd(pre[i], load<Stream>(at, x + i * width), sum);
        });
        store<Stream>(at, sum, result);
      });
    }
  });
}

template <typename Stream>
void runTiles(const mhc::Forward<float> &call, Resources &resources) {
  const int64_t width = call.shape.width;
  float *phi = resources.workspace(packedPhiSize(width) + roundUp(width, kSpan));
  float *gain = phi + packedPhiSize(width);
  packPhi<Stream>(call.inputs.mapping.phi, width, phi, resources);
  packGain<Stream>(call.inputs.gain, call.shape, gain);
  forEachRange(resources, kTile, call.shape.tokens,
               [&](const Range &tile) HWY_ATTR { runTile<Stream>(call, tile, phi, gain); });
}

template <typename Stream>
void runTiles(const mhc::Collapse<float> &call, Resources &resources) {
  float *phi = resources.workspace(packedPhiSize(call.shape.width));
  packPhi<Stream>(call.mapping.phi, call.shape.width, phi, resources);
  forEachRange(resources, kTile, call.shape.tokens,
               [&](const Range &tile) HWY_ATTR { runTile<Stream>(call, tile, phi); });
}

} // namespace

void boundary(const mhc::Forward<float> &call, Resources &resources) {
  if (call.shape.streams == mhc::Dtype::BFloat16)
    runTiles<bfloat16_t>(call, resources);
  else
    runTiles<float>(call, resources);
}

void collapse(const mhc::Collapse<float> &call, Resources &resources) {
  if (call.shape.streams == mhc::Dtype::BFloat16)
    runTiles<bfloat16_t>(call, resources);
  else
    runTiles<float>(call, resources);
}

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hp::kernels::cpu {

void run(const mhc::Forward<float> &call, Resources &resources) {
  HWY_EXPORT(boundary);
  HWY_DYNAMIC_DISPATCH(boundary)(call, resources);
}

void run(const mhc::Collapse<float> &call, Resources &resources) {
  HWY_EXPORT(collapse);
  HWY_DYNAMIC_DISPATCH(collapse)(call, resources);
}

} // namespace hp::kernels::cpu
#endif

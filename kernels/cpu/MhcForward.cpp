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

/// The tokens of a task, which share each strip of phi while it is in the second cache.
#ifndef FTILE
#define FTILE 32
#endif
constexpr int64_t kTile = FTILE;
/// Twelve sums and their operands fill AVX2's sixteen registers.
constexpr int kPanelTokens = 4, kLogitsAtOnce = 3;

float reciprocalRms(float squares, int64_t count, float eps) {
  return 1 / std::sqrt(squares / float(count) + eps);
}

/// Lays out a strip of phi in the order in which project() reads it.
void packPhi(const float *phi, int64_t width, const Range &strip, float *packed) {
  for (int64_t first = 0; first < kLogits; first += kLogitsAtOnce) {
    forEachVector(strip.count, [&](auto at) HP_INLINE_LAMBDA {
      for (int stream = 0; stream < kStreams; ++stream)
        for (int64_t l = first; l < first + kLogitsAtOnce; ++l, packed += kLanes)
          storeAligned(at.load(phi + (l * kStreams + stream) * width + strip.first), packed);
    });
  }
}

/// Adds the products of the panel's rows with those of phi to `projection` [kPanelTokens, 24].
template <typename Stream>
HWY_NOINLINE void project(const float *panel, int64_t length, const float *phi, float *projection,
                          Lookahead<Stream> &lookahead) {
  constexpr int64_t kBetweenFetches = kStripWidth * 3 / 4 / kLanes * kLanes;
  for (int first = 0; first < kLogits; first += kLogitsAtOnce) {
    auto sums = zeros<kPanelTokens * kLogitsAtOnce>();
    for (int64_t k = 0; k < length;) {
      lookahead.fetchRow();
      for (int64_t end = std::min(k + kBetweenFetches, length); k < end; k += kLanes) {
        std::array<Floats, kLogitsAtOnce> weights;
        unrolled<kLogitsAtOnce>(
            [&](int l) HP_INLINE_LAMBDA { weights[l] = loadAligned(phi + l * kLanes); });
        phi += kLogitsAtOnce * kLanes;
        unrolled<kPanelTokens>([&](int t) HP_INLINE_LAMBDA {
          Floats value = loadAligned(panel + t * kPanelStride + k);
          unrolled<kLogitsAtOnce>([&](int l) HP_INLINE_LAMBDA {
            Floats &sum = sums[t * kLogitsAtOnce + l];
            sum = hn::MulAdd(value, weights[l], sum);
          });
        });
      }
    }
    unrolled<kPanelTokens * kLogitsAtOnce>([&](int i) HP_INLINE_LAMBDA {
      projection[i / kLogitsAtOnce * kLogits + first + i % kLogitsAtOnce] += total(sums[i]);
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
  for (int64_t index = 0; index * kStripWidth < width; ++index) {
    Range strip(index, kStripWidth, width);
    for (int64_t first = 0; first < tile.count; first += kPanelTokens) {
      int64_t end = std::min(first + kPanelTokens, tile.count);
      for (int64_t t = first; t < end; ++t)
        squares[t] += fill(tile.first + t, strip, panel + (t - first) * kPanelStride);
      if (end < tile.count)
        lookahead.aimAt(tile.first + end, std::min(tile.first + end + kPanelTokens, tile.end()),
                        strip);
      else if (strip.end() < width)
        lookahead.aimAt(tile.first, std::min(tile.first + kPanelTokens, tile.end()),
                        Range(index + 1, kStripWidth, width));
      // The rows past the last token hold stale values, whose products nothing reads.
      project(panel, panelLength(strip), packedPhi + kLogits * kStreams * strip.first,
              projection + first * kLogits, lookahead);
    }
  }
  std::copy_n(projection, tile.count * kLogits, cache.projection + tile.first * kLogits);
  for (int64_t t = 0; t < tile.count; ++t)
    cache.invRms[tile.first + t] = reciprocalRms(squares[t], kStreams * width, normEps);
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
  auto pre = splats<kStreams>(call.inputs.coefficients.pre + token * kStreams);
  auto post = splats<kStreams>(call.inputs.coefficients.post + token * kStreams);
  auto mix = splats<kCells>(call.inputs.coefficients.mix + token * kCells);

  auto squares = zeros<kStreams>();
  Floats mixedSquares = splat(0);
  forEachVector(strip.count, [&](auto at) HP_INLINE_LAMBDA {
    std::array<Floats, kStreams> streams;
    Floats output = load(at, y), sum = splat(0);
    unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA { streams[i] = hn::Mul(post[i], output); });
    unrolled<kStreams>([&](int j) HP_INLINE_LAMBDA {
      Floats old = load(at, x + j * width);
      unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
        streams[i] = hn::MulAdd(mix[j * kStreams + i], old, streams[i]);
      });
    });
    unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
      Floats rounded = store(at, streams[i], newX + i * width);
      storeAligned(rounded, row + inPanel(at, i));
      squares[i] = hn::MulAdd(rounded, rounded, squares[i]);
      sum = hn::MulAdd(pre[i], rounded, sum);
    });
    storeAligned(sum, mixed + at.offset);
    mixedSquares = hn::MulAdd(sum, sum, mixedSquares);
  });
  return {total(sumOf(squares)), total(mixedSquares)};
}

template <typename Stream>
void runTile(const mhc::Forward<float> &call, const Range &tile, const float *packedPhi,
             const float *gain) {
  const int64_t width = call.shape.width, mixedStride = roundUp(width, kFloatsPerLine);
  float *panel = scratch(kPanelTokens * kPanelStride + kTile * mixedStride);
  float *mixed = panel + kPanelTokens * kPanelStride, mixedSquares[kTile] = {};
  Lookahead<Stream> lookahead(width);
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
    forEachVector(width, [&](auto at) HP_INLINE_LAMBDA {
      store(at, hn::Mul(hn::Mul(at.load(row), splat(rstd)), at.load(gain)), result);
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
  Lookahead<Stream> lookahead(width);
  lookahead.watch(call.x, kStreams);
  projectTile(tile, width, packedPhi, call.normEps, call.cache,
              scratch(kPanelTokens * kPanelStride), lookahead,
              [&](int64_t token, const Range &strip, float *row) HWY_ATTR {
                const Stream *x = streamsOf(token) + strip.first;
                auto squares = zeros<kStreams>();
                forEachVector(strip.count, [&](auto at) HP_INLINE_LAMBDA {
                  unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
                    Floats value = load(at, x + i * width);
                    storeAligned(value, row + inPanel(at, i));
                    squares[i] = hn::MulAdd(value, value, squares[i]);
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
      forEachVector(width, [&](auto at) HP_INLINE_LAMBDA {
        Floats sum = splat(0);
        unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA {
          sum = hn::MulAdd(pre[i], load(at, x + i * width), sum);
        });
        store(at, sum, result);
      });
    }
  });
}

int64_t packedPhiSize(int64_t width) { return kLogits * kStreams * roundUp(width, kLanes); }

void packAllOfPhi(const float *phi, int64_t width, float *packed, Resources &resources) {
  forEachRange(resources, kStripWidth, width, [&](const Range &strip) HWY_ATTR {
    packPhi(phi, width, strip, packed + kLogits * kStreams * strip.first);
  });
}

} // namespace

void boundary(const mhc::Forward<float> &call, Resources &resources) {
  const int64_t width = call.shape.width;
  float *phi = resources.workspace(packedPhiSize(width) + width),
        *gain = phi + packedPhiSize(width);
  packAllOfPhi(call.inputs.mapping.phi, width, phi, resources);
  widenGain(call.inputs.gain, call.shape.gain, Range(0, width, width), gain);
  forEachRange(resources, kTile, call.shape.tokens, [&](const Range &tile) HWY_ATTR {
    if (call.shape.streams == mhc::Dtype::BFloat16)
      runTile<bfloat16_t>(call, tile, phi, gain);
    else
      runTile<float>(call, tile, phi, gain);
  });
}

void collapse(const mhc::Collapse<float> &call, Resources &resources) {
  float *phi = resources.workspace(packedPhiSize(call.shape.width));
  packAllOfPhi(call.mapping.phi, call.shape.width, phi, resources);
  forEachRange(resources, kTile, call.shape.tokens, [&](const Range &tile) HWY_ATTR {
    if (call.shape.streams == mhc::Dtype::BFloat16)
      runTile<bfloat16_t>(call, tile, phi);
    else
      runTile<float>(call, tile, phi);
  });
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

// The backward of mHC's way from the streams to the coefficients, which both forms share. It sets
// the order of the work, and calls back for what a form does with a token. MhcBackward.cpp tells
// the phases.

#if defined(HP_KERNELS_CPU_MHC_PROJECTION_BACKWARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HP_KERNELS_CPU_MHC_PROJECTION_BACKWARD_INL_H
#undef HP_KERNELS_CPU_MHC_PROJECTION_BACKWARD_INL_H
#else
#define HP_KERNELS_CPU_MHC_PROJECTION_BACKWARD_INL_H
#endif

#include "kernels/cpu/MhcCoefficients-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

/// Cuts one workspace into arrays that each start a cache line.
class Carver {
public:
  void add(float *&array, int64_t count) {
    arrays.at(arrayCount++) = {&array, size};
    size += roundUp(count, kFloatsPerLine);
  }

  /// Sets the pointers that were added.
  void allocate(Resources &resources) const {
    float *memory = resources.workspace(size);
    for (int i = 0; i < arrayCount; ++i)
      *arrays[i].first = memory + arrays[i].second;
  }

private:
  std::array<std::pair<float **, int64_t>, 8> arrays;
  int arrayCount = 0;
  int64_t size = 0;
};

/// One token's part of a strip, in the second phase.
struct TokenStrip {
  int64_t token;
  Range strip;
  int64_t chunk;
  /// The streams' gradient through their norm is this times the streams.
  float shrink;
  /// A panel's row, for the form to fill with the streams that were projected.
  float *streams;
  /// A panel's row with their gradient through phi. The form may overwrite it.
  float *grad;
};

class ProjectionBackward {
public:
  ProjectionBackward(const mhc::Shape &shape, const mhc::Mapping<const float> &mapping,
                     const mhc::Cache<const float> &cache, float eps, int rounds)
      : tokens(shape.tokens), width(shape.width), mapping(mapping), cache(cache), eps(eps),
        rounds(rounds) {
    // Each chunk has its own sum of phi's gradient, which costs about as much as a few tokens.
    constexpr int64_t kEnoughTasks = 64, kFewestTokens = 128;
    int64_t most = std::min(divideUp(kEnoughTasks, strips()), tokens / kFewestTokens);
    chunkSize = std::max<int64_t>(divideUp(tokens, std::max<int64_t>(most, 1)), 1);
  }

  int64_t strips() const { return divideUp(width, kStripWidth); }
  int64_t chunks() const { return divideUp(tokens, chunkSize); }

  /// Adds its own arrays to the form's, and allocates them all.
  void allocate(Carver &carver, Resources &resources) {
    carver.add(gradProjection, (tokens + kRows) * kLogits);
    carver.add(shrinks, tokens);
    carver.add(blockSums, divideUp(tokens, kBlock) * TokenMapper::kSums);
    carver.add(phiSums, chunks() * phiSize());
    carver.allocate(resources);
    // A product takes kRows tokens even where fewer are left.
    std::fill_n(gradProjection + tokens * kLogits, kRows * kLogits, 0.0F);
  }

  /// The first phase. `gradPreOf(mapper, tokens)` is called for each vector's worth of tokens.
  template <typename GradPreOf>
  void prepare(Resources &resources, const mhc::Coefficients<const float> &grads,
               const GradPreOf &gradPreOf) const {
    forEachRange(resources, kBlock, tokens, [&](const Range &block) HWY_ATTR {
      float *history = scratch(TokenMapper::historySize(rounds));
      float *sums = blockSums + block.first / kBlock * TokenMapper::kSums;
      std::fill_n(sums, TokenMapper::kSums, 0.0F);
      forEachVectorOfTokens(block, [&](const Range &some) HWY_ATTR {
        TokenMapper mapper(mapping, cache.projection, cache.invRms, eps, rounds, some);
        mapper.backward(gradPreOf(mapper, some), grads, kStreams * width, history, gradProjection,
                        shrinks, sums);
      });
    });
  }

  /// The second phase. `form` is called with each TokenStrip, and `lookahead` watches its arrays.
  template <typename Stream, typename Form>
  void sweep(Resources &resources, const Lookahead<Stream> &lookahead, const Form &form) const {
    forEachRange(resources, 1, chunks() * strips(), [&](const Range &task) HWY_ATTR {
      sweepStrip(task.first / strips(), Range(task.first % strips(), kStripWidth, width), lookahead,
                 form);
    });
  }

  /// The third phase, for phi, alpha and the bias.
  void finish(Resources &resources, const mhc::Mapping<float> &gradients) const {
    constexpr int64_t kColumnsPerTask = 64;
    forEachRange(resources, kColumnsPerTask, width, [&](const Range &columns) HWY_ATTR {
      const float *sums = phiSums + kLogits * kStreams * columns.first;
      const int64_t count = chunks(), stride = phiSize();
      forEachOfPhi(columns, [&](auto at, int64_t inPhi, int64_t packed) HP_INLINE_LAMBDA {
        Floats sum = splat(0);
        for (int64_t chunk = 0; chunk < count; ++chunk)
          sum = hn::Add(sum, loadAligned(sums + chunk * stride + packed));
        at.store(sum, gradients.phi + inPhi);
      });
    });

    std::array<double, TokenMapper::kSums> sums{};
    for (int64_t block = 0; block * kBlock < tokens; ++block)
      for (int i = 0; i < TokenMapper::kSums; ++i)
        sums[i] += blockSums[block * TokenMapper::kSums + i];
    std::copy_n(sums.begin(), kLogits, gradients.bias);
    std::copy_n(sums.begin() + kLogits, kGroups, gradients.alpha);
  }

private:
  /// The tokens of a task in the first phase.
  static constexpr int64_t kBlock = 32;
  /// A product yields this many rows of two vectors: twelve sums, for AVX2's sixteen registers.
  static constexpr int kRows = 6;
  static constexpr int64_t kSpan = 2 * kLanes;
  /// The tokens that go into phi's gradient at once.
#ifndef BTILE
#define BTILE 24
#endif
  static constexpr int64_t kTile = BTILE;

  /// The extra line keeps the chunks' sums out of each other's cache sets.
  int64_t phiSize() const { return kLogits * kStreams * roundUp(width, kLanes) + kFloatsPerLine; }

  /// Calls `body(at, offset in phi, packed offset)` for each vector of some columns. Packed, phi
  /// and its gradient are a matrix [24, kSpan] for each span of a panel's row.
  template <typename Body>
  HWY_INLINE void forEachOfPhi(const Range &columns, const Body &body) const {
    for (int64_t row = 0; row < kLogits * kStreams; ++row) {
      forEachVector(columns.count, [&](auto at) HP_INLINE_LAMBDA {
        int64_t k = inPanel(at, int(row % kStreams));
        body(at, row * width + columns.first,
             k / kSpan * kSpan * kLogits + row / kStreams * kSpan + k % kSpan);
      });
    }
  }

  /// A [kRows, depth] times B [depth, kSpan].
  template <int64_t aRowStride, int64_t aDepthStride, int64_t bStride>
  static HWY_INLINE std::array<Floats, 2 * kRows> multiply(const float *a, const float *b,
                                                           int64_t depth) {
    auto sums = zeros<2 * kRows>();
    for (int64_t d = 0; d < depth; ++d, a += aDepthStride, b += bStride) {
      Floats left = loadAligned(b), right = loadAligned(b + kLanes);
      unrolled<kRows>([&](int row) HP_INLINE_LAMBDA {
        Floats factor = splat(a[row * aRowStride]);
        sums[2 * row] = hn::MulAdd(factor, left, sums[2 * row]);
        sums[2 * row + 1] = hn::MulAdd(factor, right, sums[2 * row + 1]);
      });
    }
    return sums;
  }

  /// Fills kRows rows of a panel with the gradient that reaches the streams through phi.
  template <typename Stream>
  static HWY_NOINLINE void backProject(const float *grad, const float *phi, int64_t length,
                                       float *panel, Lookahead<Stream> &lookahead) {
    for (int64_t k = 0; k < length; k += kSpan) {
      lookahead.fetchRow();
      auto sums = multiply<kLogits, 1, kSpan>(grad, phi + k * kLogits, kLogits);
      unrolled<2 * kRows>([&](int i) HP_INLINE_LAMBDA {
        storeAligned(sums[i], panel + i / 2 * kPanelStride + k + i % 2 * kLanes);
      });
    }
  }

  /// Adds the share of the `count` tokens whose streams are in the panel.
  template <typename Stream>
  static HWY_NOINLINE void addToGradPhi(const float *grad, const float *panel, int64_t count,
                                        int64_t length, float *gradPhi,
                                        Lookahead<Stream> &lookahead) {
    for (int64_t k = 0; k < length; k += kSpan) {
      for (int l = 0; l < kLogits; l += kRows, gradPhi += kRows * kSpan) {
        lookahead.fetchRow();
        auto sums = multiply<1, kLogits, kPanelStride>(grad + l, panel + k, count);
        unrolled<2 * kRows>([&](int i) HP_INLINE_LAMBDA {
          storeAligned(hn::Add(loadAligned(gradPhi + i * kLanes), sums[i]), gradPhi + i * kLanes);
        });
      }
    }
  }

  template <typename Stream, typename Form>
  void sweepStrip(int64_t chunk, const Range &strip, Lookahead<Stream> lookahead,
                  const Form &form) const {
    const int64_t length = panelLength(strip);
    float *grads = scratch((kRows + kTile) * kPanelStride + kLogits * length);
    float *streams = grads + kRows * kPanelStride, *phi = streams + kTile * kPanelStride;
    float *gradPhi = phiSums + chunk * phiSize() + kLogits * kStreams * strip.first;
    std::fill_n(gradPhi, kLogits * length, 0.0F);
    forEachOfPhi(strip, [&](auto at, int64_t inPhi, int64_t packed) HP_INLINE_LAMBDA {
      storeAligned(at.load(mapping.phi + inPhi), phi + packed);
    });

    const Range all(chunk, chunkSize, tokens);
    lookahead.aimAt(all.first, all.first, strip);
    for (int64_t tile = all.first; tile < all.end(); tile += kTile) {
      const int64_t tileEnd = std::min(tile + kTile, all.end());
#ifndef AHEAD
#define AHEAD 18
#endif
      for (int64_t first = tile; first < tileEnd; first += kRows) {
        lookahead.advance(first, std::min(first + AHEAD, all.end()));
        backProject(gradProjection + first * kLogits, phi, length, grads, lookahead);
        for (int64_t t = first; t < std::min(first + kRows, tileEnd); ++t)
          form(TokenStrip{t, strip, chunk, shrinks[t], streams + (t - tile) * kPanelStride,
                          grads + (t - first) * kPanelStride});
      }
      lookahead.advance(tileEnd, std::min(tileEnd + AHEAD, all.end()));
      addToGradPhi(gradProjection + tile * kLogits, streams, tileEnd - tile, length, gradPhi,
                   lookahead);
    }
  }

  int64_t tokens, width, chunkSize;
  mhc::Mapping<const float> mapping;
  mhc::Cache<const float> cache;
  float eps;
  int rounds;
  float *gradProjection = nullptr; // [T + kRows, 24]
  float *shrinks = nullptr;        // [T]
  float *blockSums = nullptr;      // [blocks, TokenMapper::kSums]
  float *phiSums = nullptr;        // [chunks, phiSize()]
};

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

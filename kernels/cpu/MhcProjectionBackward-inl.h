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
  std::array<std::pair<float **, int64_t>, 9> arrays;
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

template <typename Stream>
class ProjectionBackward {
  /// A product yields this many rows of a span: twelve sums, for AVX2's sixteen registers.
  static constexpr int kRows = 6;

public:
  /// Shorter rows come from memory more slowly, and with longer ones a tile outgrows the second
  /// cache.
  static constexpr int64_t kStripWidth = 1024 / sizeof(Stream);
  static_assert(kStripWidth <= kWidestStrip);
  /// The lookahead's turns in the two products.
  static constexpr int kTurnsPerToken = 2 * kStreams * kStripWidth / (kSpan * kRows);

  ProjectionBackward(const mhc::Shape &shape, const mhc::Mapping<const float> &mapping,
                     const mhc::Cache<const float> &cache, float eps, int rounds)
      : tokens(shape.tokens), width(shape.width), mapping(mapping), cache(cache), eps(eps),
        rounds(rounds) {
    // Each chunk has its own sum of phi's gradient, which costs as much as several tokens, and more
    // where those sums outgrow the cache.
    constexpr int64_t kEnoughTasks = 64;
    const int64_t fewestTokens = width < kBandWidth ? 128 : 256;
    int64_t most = std::min(divideUp(kEnoughTasks, bands()), tokens / fewestTokens);
    chunkSize = std::max<int64_t>(divideUp(tokens, std::max<int64_t>(most, 1)), 1);
  }

  int64_t strips() const { return divideUp(width, kStripWidth); }
  int64_t chunks() const { return divideUp(tokens, chunkSize); }

  /// Adds its own arrays to the form's, and allocates them all.
  void allocate(Carver &carver, Resources &resources) {
    carver.add(gradProjection, (tokens + kRows) * kLogits);
    carver.add(shrinks, tokens);
    carver.add(blockSums, divideUp(tokens, kBlock) * TokenMapper::kSums);
    carver.add(packedPhi, phiSize());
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

  /// The second phase. `lookahead` watches the form's arrays, and `form(part, lookahead)` is called
  /// for each TokenStrip.
  template <typename Form>
  void sweep(Resources &resources, const Lookahead<Stream> &lookahead, const Form &form) const {
    forEachRange(resources, kStripWidth, width, [&](const Range &strip) HWY_ATTR {
      float *place = packedPhi + kLogits * kStreams * strip.first;
      forEachOfPhi(strip, [&](auto at, int64_t inPhi, int64_t packed) HP_INLINE_LAMBDA {
        load<Stream>(at, mapping.phi + inPhi).to(place + packed);
      });
    });
    forEachRange(resources, 1, chunks() * bands(), [&](const Range &task) HWY_ATTR {
      sweepBand(task.first / bands(), Range(task.first % bands(), kBandWidth, width), lookahead,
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
        Span sum{splat(0), splat(0)};
        for (int64_t chunk = 0; chunk < count; ++chunk)
          sum = add(sum, Span::from(sums + chunk * stride + packed));
        store<Stream>(at, sum, gradients.phi + inPhi);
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
  /// A task has a page of each row, so that few addresses have to be translated twice.
  static constexpr int64_t kBandWidth = kPage / sizeof(Stream);
  /// The tokens of a task in the first phase.
  static constexpr int64_t kBlock = 32;
  /// The tokens that go into phi's gradient at once. That product is then as deep as the other.
  static constexpr int64_t kTile = kLogits;
  static constexpr int64_t kPanelStride = panelStride(kStripWidth);
  /// The steps of a product between two fetches.
  static constexpr int kUnroll = 3;

  int64_t bands() const { return divideUp(width, kBandWidth); }
  /// The extra line keeps the chunks' sums out of each other's cache sets.
  int64_t phiSize() const { return packedPhiSize(width) + kFloatsPerLine; }

  /// Calls `body(at, offset in phi, packed offset)` for each span of some columns. Packed, phi and
  /// its gradient are a matrix [24, kSpan] for each span of a panel's row.
  template <typename Body>
  HWY_INLINE void forEachOfPhi(const Range &columns, const Body &body) const {
    for (int stream = 0; stream < kStreams; ++stream)
      for (int l = 0; l < kLogits; ++l)
        forEachSpan(columns.count, [&](auto at) HP_INLINE_LAMBDA {
          body(at, (l * kStreams + stream) * width + columns.first,
               inPanel(at, stream) * kLogits + l * kSpan);
        });
  }

  /// A [kRows, depth] times B [depth, kSpan], with the depth rounded up to kUnroll.
  template <int64_t aRowStride, int64_t aDepthStride, int64_t bStride>
  static HWY_INLINE std::array<Span, kRows> multiply(const float *a, const float *b, int64_t depth,
                                                     const Stream *ahead) {
    std::array<Span, kRows> sums;
    unrolled<kRows>([&](int row) HP_INLINE_LAMBDA { sums[row] = {splat(0), splat(0)}; });
    for (int64_t d = 0; d < depth; d += kUnroll) {
      fetchPart<kStripWidth * kUnroll / kLogits>(ahead);
      unrolled<kUnroll>([&](int) HP_INLINE_LAMBDA {
        Span span = Span::from(b);
        unrolled<kRows>([&](int row) HP_INLINE_LAMBDA {
          sums[row] = mulAdd(splat(a[row * aRowStride]), span, sums[row]);
        });
        a += aDepthStride;
        b += bStride;
      });
    }
    return sums;
  }

  /// Fills kRows rows of a panel with the gradient that reaches the streams through phi.
  static HWY_NOINLINE void backProject(const float *grad, const float *phi, int64_t length,
                                       float *panel, Lookahead<Stream> &lookahead) {
    for (int64_t k = 0; k < length; k += kSpan) {
      auto sums =
          multiply<kLogits, 1, kSpan>(grad, phi + k * kLogits, kLogits, lookahead.takeTurn());
      unrolled<kRows>([&](int row)
                          HP_INLINE_LAMBDA { sums[row].to(panel + row * kPanelStride + k); });
    }
  }

  /// Adds the share of the `count` tokens whose streams are in the panel.
  static HWY_NOINLINE void addToGradPhi(const float *grad, const float *panel, int64_t count,
                                        int64_t length, float *gradPhi,
                                        Lookahead<Stream> &lookahead) {
    for (int64_t k = 0; k < length; k += kSpan) {
      for (int l = 0; l < kLogits; l += kRows, gradPhi += kRows * kSpan) {
        auto sums =
            multiply<1, kLogits, kPanelStride>(grad + l, panel + k, count, lookahead.takeTurn());
        unrolled<kRows>([&](int row) HP_INLINE_LAMBDA {
          add(Span::from(gradPhi + row * kSpan), sums[row]).to(gradPhi + row * kSpan);
        });
      }
    }
  }

  template <typename Form>
  void sweepBand(int64_t chunk, const Range &band, Lookahead<Stream> lookahead,
                 const Form &form) const {
    float *grads = scratch((kRows + kTile) * kPanelStride), *streams = grads + kRows * kPanelStride;
    const Range all(chunk, chunkSize, tokens);
    auto endOf = [&](int64_t tile) { return std::min(tile + kTile, all.end()); };
    auto aimAtTile = [&](int64_t tile) HWY_ATTR {
      lookahead.touchPages(tile, endOf(tile), band);
      lookahead.aimAt(tile, endOf(tile), band.first);
    };

    aimAtTile(all.first);
    for (int64_t tile = all.first; tile < all.end(); tile += kTile) {
      const int64_t end = endOf(tile), count = end - tile;
      // The product for phi's gradient takes whole steps, and a stale row might hold a NaN.
      std::fill(streams + count * kPanelStride, streams + roundUp(count, kUnroll) * kPanelStride,
                0.0F);
      for (int64_t column = band.first; column < band.end(); column += kStripWidth) {
        const Range strip(column / kStripWidth, kStripWidth, width);
        const int64_t length = panelLength(strip), inPhi = kLogits * kStreams * column;
        for (int64_t first = tile; first < end; first += kRows) {
          backProject(gradProjection + first * kLogits, packedPhi + inPhi, length, grads,
                      lookahead);
          for (int64_t t = first; t < std::min(first + kRows, end); ++t)
            form(TokenStrip{t, strip, chunk, shrinks[t], streams + (t - tile) * kPanelStride,
                            grads + (t - first) * kPanelStride},
                 lookahead);
        }

        if (strip.end() < band.end())
          lookahead.aimAt(tile, end, strip.end());
        else
          aimAtTile(end);
        float *gradPhi = phiSums + chunk * phiSize() + inPhi;
        if (tile == all.first)
          std::fill_n(gradPhi, kLogits * length, 0.0F);
        addToGradPhi(gradProjection + tile * kLogits, streams, count, length, gradPhi, lookahead);
      }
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
  float *packedPhi = nullptr;      // [phiSize()]
  float *phiSums = nullptr;        // [chunks, phiSize()]
};

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

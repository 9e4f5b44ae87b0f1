// How the mHC kernels hold a part of the streams while they work on it.
//
// A token's streams, and even more so phi, are too large for the nearest caches. So the width is
// cut into strips. One token's part of a strip, widened to float32, is a row of a panel, in which
// vectors of the four streams take turns:
//
//   stream 0, columns 0-7 | stream 1, columns 0-7 | ... | stream 0, columns 8-15 | ...
//
// Columns past the width are zero. The products with phi see a plain matrix, and the code that
// mixes the streams finds its four operands side by side.

#if defined(HP_KERNELS_CPU_MHC_STRIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HP_KERNELS_CPU_MHC_STRIPS_INL_H
#undef HP_KERNELS_CPU_MHC_STRIPS_INL_H
#else
#define HP_KERNELS_CPU_MHC_STRIPS_INL_H
#endif

#include "kernels/cpu/Mhc.h"
#include "kernels/cpu/Vectors-inl.h"

#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>

#include <algorithm>
#include <array>

HWY_BEFORE_NAMESPACE();
namespace hp::kernels::cpu::HWY_NAMESPACE {

using hwy::bfloat16_t;
using mhc::kLogits;
using mhc::kStreams;

inline constexpr int64_t kCacheLine = 64, kFloatsPerLine = kCacheLine / sizeof(float);
#ifndef STRIP
#define STRIP 256
#endif
inline constexpr int64_t kStripWidth = STRIP;
/// The extra line keeps a panel's rows out of each other's cache sets.
inline constexpr int64_t kPanelStride = kStreams * kStripWidth + kFloatsPerLine;

constexpr int64_t divideUp(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t roundUp(int64_t count, int64_t size) { return divideUp(count, size) * size; }

/// The indices of one of the pieces of `size` into which `total` is cut.
struct Range {
  Range(int64_t piece, int64_t size, int64_t total)
      : first(piece * size), count(std::min(size, total - first)) {}
  int64_t end() const { return first + count; }

  int64_t first, count;
};

/// Makes a task of each piece.
template <typename Body>
void forEachRange(Resources &resources, int64_t size, int64_t total, const Body &body) {
  auto task = [&](int64_t piece) HWY_ATTR { body(Range(piece, size, total)); };
  // A std::function holds a reference without allocating.
  resources.forEach(divideUp(total, size), std::cref(task));
}

/// The floats in a panel's row.
inline int64_t panelLength(const Range &strip) { return kStreams * roundUp(strip.count, kLanes); }

/// Where a stream's vector lies in a panel's row.
template <typename At>
HWY_INLINE int64_t inPanel(At at, int stream) {
  return kStreams * at.offset + stream * kLanes;
}

/// Calls `body` with each index below N. The indices are constants, so that the arrays of vectors
/// which they index can live in registers.
template <int N, typename Body>
HWY_INLINE void unrolled(const Body &body) {
  if constexpr (N > 0) {
    unrolled<N - 1>(body);
    body(N - 1);
  }
}
#define HP_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

template <int N>
HWY_INLINE std::array<Floats, N> splats(const float *values) {
  std::array<Floats, N> vectors;
  unrolled<N>([&](int i) HP_INLINE_LAMBDA { vectors[i] = splat(values[i]); });
  return vectors;
}

template <int N>
HWY_INLINE std::array<Floats, N> zeros() {
  std::array<Floats, N> vectors;
  unrolled<N>([&](int i) HP_INLINE_LAMBDA { vectors[i] = splat(0); });
  return vectors;
}

HWY_INLINE Floats loadAligned(const float *place) { return hn::Load(kFloats, place); }
HWY_INLINE void storeAligned(Floats value, float *place) { hn::Store(value, kFloats, place); }
HWY_INLINE float total(Floats value) { return hn::ReduceSum(kFloats, value); }

HWY_INLINE void storeTotals(const std::array<Floats, kStreams> &sums, float *totals) {
  unrolled<kStreams>([&](int i) HP_INLINE_LAMBDA { totals[i] = total(sums[i]); });
}

inline constexpr hn::Rebind<bfloat16_t, decltype(kFloats)> kBFloats;

template <typename At>
HWY_INLINE Floats load(At at, const float *array) {
  return at.load(array);
}
HWY_INLINE Floats load(WholeVector at, const bfloat16_t *array) {
  return hn::PromoteTo(kFloats, hn::LoadU(kBFloats, array + at.offset));
}
HWY_INLINE Floats load(PartialVector at, const bfloat16_t *array) {
  return hn::PromoteTo(kFloats, hn::LoadN(kBFloats, array + at.offset, at.count));
}

/// Returns the value as it was stored, which is after rounding.
template <typename At>
HWY_INLINE Floats store(At at, Floats value, float *array) {
  at.store(value, array);
  return value;
}
HWY_INLINE Floats store(WholeVector at, Floats value, bfloat16_t *array) {
  auto rounded = hn::DemoteTo(kBFloats, value);
  hn::StoreU(rounded, kBFloats, array + at.offset);
  return hn::PromoteTo(kFloats, rounded);
}
HWY_INLINE Floats store(PartialVector at, Floats value, bfloat16_t *array) {
  auto rounded = hn::DemoteTo(kBFloats, value);
  hn::StoreN(rounded, kBFloats, array + at.offset, at.count);
  return hn::PromoteTo(kFloats, rounded);
}

/// Copies a strip of the gain into float32.
inline void widenGain(const void *gain, mhc::Dtype dtype, const Range &strip, float *result) {
  forEachVector(strip.count, [&](auto at) HP_INLINE_LAMBDA {
    at.store(dtype == mhc::Dtype::BFloat16
                 ? load(at, static_cast<const bfloat16_t *>(gain) + strip.first)
                 : load(at, static_cast<const float *>(gain) + strip.first),
             result);
  });
}

/// This thread's memory for one task. It is kept for the next, so that no page is touched anew.
inline float *scratch(int64_t count) {
  thread_local hwy::AlignedVector<float> memory;
  if (int64_t(memory.size()) < count)
    memory.resize(count);
  return memory.data();
}

/// Fetches the rows of a strip into the cache ahead of their use.
///
/// Mixing the streams waits for memory and the products with phi do not touch it, so the products
/// fetch what is mixed next. The hardware cannot: it sees short rows that lie far apart.
template <typename Stream>
class Lookahead {
public:
  explicit Lookahead(int64_t width) : width(width) {}

  /// Adds an array with that many rows for each token, unless it is absent.
  void watch(const void *array, int rowsPerToken) {
    for (int row = 0; array && row < rowsPerToken; ++row)
      rows[rowCount++] = {static_cast<const Stream *>(array) + row * width, rowsPerToken * width};
  }

  /// Goes on with the rows of these tokens.
  void aimAt(int64_t firstToken, int64_t endToken, const Range &strip) {
    token = firstToken;
    end = endToken;
    row = 0;
    column = strip.first;
    columns = strip.count;
  }

  /// The same within a strip, without fetching again what has been fetched.
  void advance(int64_t firstToken, int64_t endToken) {
    if (token < firstToken) {
      token = firstToken;
      row = 0;
    }
    end = endToken;
  }

  HWY_INLINE void fetchRow() {
#ifndef NOFETCH
    if (token >= end)
      return;
    const Stream *start = rows[row].first + token * rows[row].tokenStride + column;
    for (int64_t offset = 0; offset < columns; offset += kCacheLine / sizeof(Stream))
      hwy::Prefetch(start + offset);
    if (++row == rowCount) {
      row = 0;
      ++token;
    }
#endif
  }

private:
  struct Rows {
    const Stream *first;
    int64_t tokenStride;
  };
  /// The backward has the most: four arrays of streams, and three of single rows.
  std::array<Rows, 4 * kStreams + 3> rows;
  int64_t width, token = 0, end = 0, column = 0, columns = 0;
  int rowCount = 0, row = 0;
};

} // namespace hp::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

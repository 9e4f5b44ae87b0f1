// 8 x 8 matrices spread over a warp, and their products on tensor cores at float32's accuracy.
//
// Tensor cores multiply bfloat16. A float is the sum of three bfloat16 parts, so a product of
// floats is a sum of products of parts, of which the smallest can be left out. With bfloat16
// streams, which are one part, the other operand keeps two: 17 bits against their 8.

#pragma once

#include "kernels/cuda/Elements.h"

#include <cmath>
#include <type_traits>

namespace hp::kernels::mhc::cuda {

using namespace kernels::cuda;
// The overloads below would hide these.
using kernels::cuda::narrow;
using kernels::cuda::transpose;
using kernels::cuda::widen;

inline constexpr int kFragment = 8;
HP_DEVICE int fragmentRow() { return laneIndex() / 4; }
HP_DEVICE int fragmentColumn() { return laneIndex() % 4 * 2; }

/// A lane's share of a fragment.
struct alignas(8) Pair {
  float first, second;
};

HP_DEVICE Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }
HP_DEVICE Pair operator-(Pair a, Pair b) { return {a.first - b.first, a.second - b.second}; }
HP_DEVICE Pair operator*(Pair a, Pair b) { return {a.first * b.first, a.second * b.second}; }
HP_DEVICE Pair operator*(float a, Pair b) { return Pair{a, a} * b; }
HP_DEVICE Pair addProduct(Pair sum, Pair a, Pair b) {
  return {fmaf(a.first, b.first, sum.first), fmaf(a.second, b.second, sum.second)};
}
HP_DEVICE Pair addProduct(Pair sum, float a, Pair b) { return addProduct(sum, Pair{a, a}, b); }
HP_DEVICE float addDot(float sum, Pair a, Pair b) {
  return fmaf(a.second, b.second, fmaf(a.first, b.first, sum));
}

struct BFloat16Pair {
  uint32_t bits;
};

/// A pair as it lies in an array of T.
template <typename T>
using PairOf = std::conditional_t<kIsFloat<T>, Pair, BFloat16Pair>;

HP_DEVICE Pair widen(Pair pair) { return pair; }
HP_DEVICE Pair widen(BFloat16Pair pair) {
  return {floatFromBits(pair.bits << 16), floatFromBits(pair.bits & 0xffff0000)};
}

template <typename T>
HP_DEVICE PairOf<T> narrow(Pair pair) {
  if constexpr (kIsFloat<T>)
    return pair;
  else
    return {roundToBFloat16(pair.first, pair.second)};
}

/// How many parts count beside streams of type T.
template <typename T>
inline constexpr int kParts = kIsFloat<T> ? 3 : 2;

/// A fragment as a sum of bfloat16 fragments, the largest first.
template <typename T>
struct Split {
  uint32_t parts[kParts<T>];
};

template <typename T>
HP_DEVICE Split<T> split(Pair rest) {
  Split<T> result;
  HP_UNROLL
  for (uint32_t &part : result.parts) {
    part = narrow<BFloat16>(rest).bits;
    rest = rest - widen(BFloat16Pair{part});
  }
  return result;
}

template <typename T>
HP_DEVICE Split<T> transpose(Split<T> fragment) {
  HP_UNROLL
  for (uint32_t &part : fragment.parts)
    part = transpose(part);
  return fragment;
}

template <typename T>
HP_DEVICE Split<T> transpose(Pair pair) {
  return transpose(split<T>(pair));
}
template <typename T>
HP_DEVICE Split<T> transpose(BFloat16Pair pair) {
  return {{transpose(pair.bits)}};
}

/// Each lane has 8 values. Sums them over the four lanes of a row, to make that row of a fragment.
/// In each round a lane keeps half of its values and sends the other half.
HP_DEVICE Pair sumAlongRows(const float *values) {
  auto fold = [](float low, float high, int laneMask) {
    bool keepsHigh = laneIndex() & laneMask;
    return (keepsHigh ? high : low) + shuffleXor(keepsHigh ? low : high, laneMask);
  };
  float half[4];
  HP_UNROLL
  for (int i = 0; i < 4; ++i)
    half[i] = fold(values[i], values[i + 4], 2);
  return {fold(half[0], half[2], 1), fold(half[1], half[3], 1)};
}

/// A short sum of products a b'. Tensor cores truncate as they add, so a long one would drift.
/// The instruction's 16 rows take two parts of `a` at once.
template <typename T>
struct ProductSum {
  HP_DEVICE void add(const Split<T> &a, const Split<T> &b) {
    if constexpr (kIsFloat<T>)
      multiplyAdd(halves, 0, a.parts[2], b.parts[0]);
    HP_UNROLL
    for (int part = kParts<T> - 1; part >= 0; --part)
      multiplyAdd(halves, a.parts[0], a.parts[1], b.parts[part]);
  }
  HP_DEVICE void add(const Split<T> &a, Pair b) { add(a, split<T>(b)); }
  HP_DEVICE void add(const Split<T> &a, BFloat16Pair b) {
    multiplyAdd(halves, a.parts[0], a.parts[1], b.bits);
  }
  HP_DEVICE Pair total() const { return {halves[0] + halves[2], halves[1] + halves[3]}; }

  float halves[4] = {};
};

/// Two long sums of products a b' that share their `b`. Each `a` is of the streams' type.
template <typename T>
struct TwinSums {
  /// With bfloat16 streams there are no registers to spare, and the tensor cores keep the totals.
  /// Their truncation stays near 1e-5 over so many terms.
  static constexpr int64_t kMostTerms = kIsFloat<T> ? INT32_MAX : 256;

  HP_DEVICE void add(const Split<T> &a0, const Split<T> &a1, const Split<T> &b) {
    if constexpr (kIsFloat<T>) {
      float term[4] = {};
      HP_UNROLL
      for (int i = kParts<T> - 1; i >= 0; --i) {
        HP_UNROLL
        for (int j = kParts<T> - 1 - i; j >= 0; --j)
          multiplyAdd(term, a0.parts[i], a1.parts[i], b.parts[j]);
      }
      HP_UNROLL
      for (int i = 0; i < 4; ++i)
        totals[i] += term[i];
    } else {
      multiplyAdd(totals, a0.parts[0], a1.parts[0], b.parts[1]);
      multiplyAdd(totals, a0.parts[0], a1.parts[0], b.parts[0]);
    }
  }
  HP_DEVICE Pair total(int which) const { return {totals[2 * which], totals[2 * which + 1]}; }

  float totals[4] = {};
};

} // namespace hp::kernels::mhc::cuda

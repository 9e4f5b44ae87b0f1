// Reading and writing arrays 16 bytes at a time. A pack that is misaligned, or cut short by an end
// of its array, goes element by element, so no kernel needs a second version for such arrays.

#pragma once

#include "kernels/cuda/Elements.h"

namespace hp::kernels::cuda {

inline constexpr int kPackBytes = 16, kPackWords = kPackBytes / sizeof(uint32_t);
template <typename T>
inline constexpr int kPackSize = kPackBytes / sizeof(T);

template <typename T>
struct alignas(kPackBytes) Pack {
  uint32_t words[kPackWords];

  /// Only an index that unrolls to a constant leaves the pack in registers.
  HP_DEVICE float operator[](int index) const {
    if constexpr (kIsFloat<T>)
      return floatFromBits(words[index]);
    else
      return floatFromBits(index % 2 ? words[index / 2] & 0xffff0000 : words[index / 2] << 16);
  }
};

/// Rounds `element(0)`, `element(1)` and so on.
template <typename T, typename Function>
HP_DEVICE Pack<T> makePack(Function element) {
  Pack<T> pack;
  HP_UNROLL
  for (int word = 0; word < kPackWords; ++word) {
    if constexpr (kIsFloat<T>)
      pack.words[word] = bitsOfFloat(element(word));
    else
      pack.words[word] = roundToBFloat16(element(2 * word), element(2 * word + 1));
  }
  return pack;
}

/// The elements of an array that a pack holds.
struct Span {
  int64_t first;
  int count;
};

/// How many elements lie between a multiple of 16 bytes and this one.
template <typename T>
HP_HOST_DEVICE int skewOf(const T *element) {
  return int(reinterpret_cast<uintptr_t>(element) % kPackBytes / sizeof(T));
}

/// An array's division into packs. The first is short of `skew` elements, which aligns the others.
template <typename T>
struct Packs {
  int64_t elements;
  int skew = 0;

  HP_HOST_DEVICE int64_t count() const { return divideUp(elements + skew, kPackSize<T>); }

  /// Past the last pack, a span is empty.
  HP_DEVICE Span operator[](int64_t index) const {
    int64_t first = index == 0 ? 0 : index * kPackSize<T> - skew, left = elements - first;
    int size = index == 0 ? kPackSize<T> - skew : kPackSize<T>;
    return {first, left >= size ? size : left > 0 ? int(left) : 0};
  }
};

/// `filler` stands for the elements beyond the span.
template <typename T>
HP_DEVICE Pack<T> load(const T *array, Span span, float filler = 0) {
  const T *from = array + span.first;
  if (span.count == kPackSize<T> && skewOf(from) == 0)
    return *reinterpret_cast<const Pack<T> *>(from);
  return makePack<T>([&](int i) { return i < span.count ? widen(from[i]) : filler; });
}

template <typename T>
HP_DEVICE void store(T *array, Span span, Pack<T> pack) {
  T *to = array + span.first;
  if (span.count == kPackSize<T> && skewOf(to) == 0) {
    *reinterpret_cast<Pack<T> *>(to) = pack;
    return;
  }
  HP_UNROLL
  for (int i = 0; i < kPackSize<T>; ++i)
    if (i < span.count)
      to[i] = narrow<T>(pack[i]);
}

} // namespace hp::kernels::cuda

// The elements that kernels read and write. They compute in float.

#pragma once

#include "kernels/cuda/Device.h"
#include "kernels/cuda/Kernels.h"

#include <type_traits>

namespace hp::kernels::cuda {

struct BFloat16 {
  uint16_t bits;
};

template <typename T>
inline constexpr bool kIsFloat = std::is_same_v<T, float>;

/// Calls `body` with the element's type as its template argument.
template <typename Body>
void withElement(Element element, Body body) {
  if (element == Element::Float32)
    body.template operator()<float>();
  else
    body.template operator()<BFloat16>();
}

HP_DEVICE float widen(float value) { return value; }
HP_DEVICE float widen(BFloat16 value) { return floatFromBits(uint32_t(value.bits) << 16); }

template <typename T>
HP_DEVICE T narrow(float value) {
  if constexpr (kIsFloat<T>)
    return value;
  else
    return {uint16_t(roundToBFloat16(value, 0))};
}

} // namespace hp::kernels::cuda

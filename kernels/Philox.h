// The random numbers of a model, defined in plain C++.
//
// There is no generator state. A value is a function of the seed, the step, the op and the
// element's index in the whole tensor, so it is the same on every mesh, and again when it is
// recomputed.

#pragma once

#include <array>
#include <cstdint>

namespace hp::kernels {

inline constexpr int kPhiloxRounds = 10;
inline constexpr std::array<uint32_t, 2> kPhiloxMultipliers = {0xD2511F53, 0xCD9E8D57};
inline constexpr std::array<uint32_t, 2> kPhiloxKeyIncrements = {0x9E3779B9, 0xBB67AE85};

/// Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
constexpr std::array<uint32_t, 4> philox(std::array<uint32_t, 4> counter,
                                         std::array<uint32_t, 2> key) {
  // A GPU cannot refer to the host's arrays.
  constexpr uint64_t kFirst = kPhiloxMultipliers[0], kSecond = kPhiloxMultipliers[1];
  constexpr uint32_t kLow = kPhiloxKeyIncrements[0], kHigh = kPhiloxKeyIncrements[1];
  for (int round = 0; round < kPhiloxRounds; ++round) {
    uint64_t first = kFirst * counter[0], second = kSecond * counter[2];
    counter = {uint32_t(second >> 32) ^ counter[1] ^ key[0], uint32_t(second),
               uint32_t(first >> 32) ^ counter[3] ^ key[1], uint32_t(first)};
    key = {key[0] + kLow, key[1] + kHigh};
  }
  return counter;
}

/// The values of one random op in one step.
struct RandomStream {
  uint64_t seed;
  uint32_t step;
  uint32_t op;

  constexpr std::array<uint32_t, 2> key() const { return {uint32_t(seed), uint32_t(seed >> 32)}; }

  /// The values from index 4 * group on, in [0, 1). They share a counter, and each takes the top 24
  /// bits of one word.
  constexpr std::array<float, 4> four(uint64_t group) const {
    auto words = philox({uint32_t(group), uint32_t(group >> 32), step, op}, key());
    return {float(words[0] >> 8) * 0x1p-24F, float(words[1] >> 8) * 0x1p-24F,
            float(words[2] >> 8) * 0x1p-24F, float(words[3] >> 8) * 0x1p-24F};
  }

  constexpr float at(uint64_t index) const {
    // An index into the array would move it out of a GPU's registers.
    auto [a, b, c, d] = four(index / 4);
    return index & 2 ? (index & 1 ? d : c) : (index & 1 ? b : a);
  }
};

} // namespace hp::kernels

#include "runtime/data/Shuffle.h"

#include <algorithm>
#include <bit>

namespace hp {
namespace {

/// Narrow halves mix slowly, so small data sets need more than the usual four.
constexpr uint64_t kRounds = 12;

/// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

} // namespace

int64_t shuffledIndex(int64_t index, int64_t count, int64_t seed, int64_t epoch) {
  uint64_t key = mix(mix(seed) + epoch), value = index;
  int half = std::max<int>(2, (std::bit_width(static_cast<uint64_t>(count)) + 1) / 2);
  uint64_t mask = (uint64_t{1} << half) - 1;
  // A Feistel network permutes a power of four. Following its cycle back into range permutes less.
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      uint64_t left = value >> half, right = value & mask;
      value = right << half | ((left ^ mix(mix(key + round) + right)) & mask);
    }
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

} // namespace hp

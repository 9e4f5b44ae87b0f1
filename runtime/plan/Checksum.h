// A plan's file is its FlatBuffer, and then a checksum of that. A changed constant or offset may
// well leave a plan that makes sense, and that would train something else.

#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>

namespace hp::plan {

/// FNV-1a, which unlike std::hash is the same in every build.
inline uint64_t hashOf(std::span<const uint8_t> bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (uint8_t byte : bytes)
    hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

using Checksum = std::array<uint8_t, sizeof(uint64_t)>;

inline Checksum checksumOf(std::span<const uint8_t> buffer) {
  return std::bit_cast<Checksum>(hashOf(buffer));
}

} // namespace hp::plan

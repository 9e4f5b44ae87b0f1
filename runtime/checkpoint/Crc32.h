// The CRC-32 of zlib, gzip and PNG. It is here so that the runtime needs no further library.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace hp::checkpoint {

inline constexpr size_t kCrcBlockBytes = 16;

/// Row k has the remainder of each byte when k zeros follow it.
inline constexpr auto kCrcRemainders = [] {
  std::array<std::array<uint32_t, 256>, kCrcBlockBytes> rows{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto &row : rows) {
      for (int bit = 0; bit < 8; ++bit)
        remainder = (remainder >> 1) ^ ((remainder & 1) * 0xedb88320U);
      row[byte] = remainder;
    }
  }
  return rows;
}();

/// `earlier` is the checksum of the bytes before these.
inline uint32_t checksumOf(std::span<const std::byte> bytes, uint32_t earlier = 0) {
  uint32_t crc = ~earlier;
  for (; bytes.size() >= kCrcBlockBytes; bytes = bytes.subspan(kCrcBlockBytes)) {
    uint32_t next = 0;
    // Only a block's first four bytes wait for the block before it, so they come last.
#pragma GCC unroll 16
    for (size_t row = 0; row < kCrcBlockBytes; ++row) {
      const size_t i = kCrcBlockBytes - 1 - row;
      const uint64_t carried = uint64_t{crc} >> (8 * (i < 4 ? i : 4));
      next ^= kCrcRemainders[row][(std::to_integer<uint32_t>(bytes[i]) ^ carried) & 0xff];
    }
    crc = next;
  }
  for (std::byte byte : bytes)
    crc = (crc >> 8) ^ kCrcRemainders[0][(std::to_integer<uint32_t>(byte) ^ crc) & 0xff];
  return ~crc;
}

} // namespace hp::checkpoint

// Makes an object file into bytes that run wherever they are mapped.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace hp::fusion {

struct Image {
  /// Code and constants, to be mapped at a multiple of 64 bytes.
  std::string bytes;
  uint64_t entry = 0;
};

/// `object` is LLVM's own output for x86-64, with one function. Nothing if that needs anything
/// outside itself, writable data, or an absolute address.
std::optional<Image> linkAlone(std::string_view object);

} // namespace hp::fusion

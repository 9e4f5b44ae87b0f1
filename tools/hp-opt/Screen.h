// Looks over the text of IR before MLIR's parser does, which recurses once for each bracket and
// believes any number. Plain C++.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace hp {

/// Of brackets in the text, and of the attributes, types and locations that it builds.
inline constexpr int kMaxIrNesting = 64;

struct Screening {
  /// Why the text must not be parsed, and in which line. Empty if it may be.
  std::string flaw;
  int64_t line = 1;
  /// What `hp.version` says before any flaw, or 0. Later versions need not even parse.
  int64_t version = 0;
};

Screening screenIr(std::string_view text);

} // namespace hp

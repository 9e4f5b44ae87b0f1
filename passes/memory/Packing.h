// Packs buffers with known lifetimes into one arena.

#pragma once

#include <cstdint>
#include <vector>

namespace hp {

struct PackingItem {
  int64_t bytes = 0;
  /// It is live at both.
  int64_t begin = 0, end = 0;
};

struct Packing {
  /// One for each item, each a multiple of the alignment.
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

/// Items that are live together do not overlap.
Packing pack(const std::vector<PackingItem> &items, int64_t alignment);

} // namespace hp

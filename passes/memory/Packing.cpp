#include "passes/memory/Packing.h"

#include <algorithm>
#include <numeric>

namespace hp {

// Each item takes the lowest gap that fits it, which also makes short-lived ones reuse memory that
// is still in the cache. `byTurn` is the order in which they choose.
static Packing firstFit(const std::vector<PackingItem> &items, const std::vector<size_t> &byTurn,
                        int64_t alignment) {
  struct Placed {
    int64_t offset, limit, begin, end;
  };
  std::vector<Placed> placed; // By offset.
  Packing packing{std::vector<int64_t>(items.size())};
  for (size_t index : byTurn) {
    const PackingItem &item = items[index];
    const int64_t bytes = (item.bytes + alignment - 1) / alignment * alignment;
    int64_t offset = 0;
    for (const Placed &other : placed) {
      if (other.offset >= offset + bytes)
        break;
      if (other.begin <= item.end && item.begin <= other.end)
        offset = std::max(offset, other.limit);
    }
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::offset),
                  {offset, offset + bytes, item.begin, item.end});
    packing.offsets[index] = offset;
    packing.bytes = std::max(packing.bytes, offset + bytes);
  }
  return packing;
}

// The best packing is NP-hard to find. Largest first is the usual heuristic; longest-lived first
// suits a training step's nested lifetimes, and is kept when it is tighter.
Packing pack(const std::vector<PackingItem> &items, int64_t alignment) {
  auto packBy = [&](auto priority) {
    std::vector<size_t> byTurn(items.size());
    std::iota(byTurn.begin(), byTurn.end(), 0);
    std::ranges::stable_sort(byTurn, std::greater(), [&](size_t i) { return priority(items[i]); });
    return firstFit(items, byTurn, alignment);
  };
  Packing bySize =
      packBy([](const PackingItem &item) { return std::pair(item.bytes, item.end - item.begin); });
  Packing byLife =
      packBy([](const PackingItem &item) { return std::pair(item.end - item.begin, item.bytes); });
  return byLife.bytes < bySize.bytes ? byLife : bySize;
}

} // namespace hp

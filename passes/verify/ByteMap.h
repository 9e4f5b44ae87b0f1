// A fact about each byte of a memory, stored by stretches of equal ones.

#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <vector>

namespace hp::verify {

struct Bytes {
  int64_t begin = 0, end = 0;

  bool isEmpty() const { return begin >= end; }
  Bytes shifted(int64_t offset) const { return {begin + offset, end + offset}; }
  Bytes within(Bytes other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  bool overlaps(Bytes other) const { return !within(other).isEmpty(); }
  bool operator==(const Bytes &) const = default;
};

/// Every byte starts with the default `Fact`.
template <typename Fact>
class ByteMap {
public:
  struct Stretch {
    Bytes bytes;
    Fact fact;
  };

  void assign(Bytes bytes, const Fact &fact) {
    if (bytes.isEmpty())
      return;
    auto next = starts.upper_bound(bytes.end);
    Fact beyond = std::prev(next)->second;
    starts.erase(starts.lower_bound(bytes.begin), next);
    if (beyond != fact)
      next = starts.emplace_hint(next, bytes.end, beyond);
    if (std::prev(next)->second != fact)
      starts.emplace_hint(next, bytes.begin, fact);
  }

  /// The first part of `bytes` whose fact is wanted.
  template <typename Predicate>
  std::optional<Stretch> find(Bytes bytes, const Predicate &isWanted) const {
    if (bytes.isEmpty())
      return std::nullopt;
    for (auto at = std::prev(starts.upper_bound(bytes.begin));
         at != starts.end() && at->first < bytes.end; ++at) {
      if (!isWanted(at->second))
        continue;
      int64_t end = std::next(at) == starts.end() ? bytes.end : std::next(at)->first;
      return Stretch{bytes.within({at->first, end}), at->second};
    }
    return std::nullopt;
  }

  bool hasAny(Bytes bytes, const Fact &fact) const {
    return find(bytes, [&](const Fact &found) { return found == fact; }).has_value();
  }

  /// The stretches that differ from the default.
  std::vector<Bytes> marked() const {
    std::vector<Bytes> all;
    for (auto at = starts.begin(); at != starts.end(); ++at)
      if (at->second != Fact{})
        all.push_back({at->first, std::next(at)->first});
    return all;
  }

private:
  std::map<int64_t, Fact> starts{{std::numeric_limits<int64_t>::min(), Fact{}}};
};

} // namespace hp::verify

// Matches a name that a user has typed with the names that exist. Plain C++.

#pragma once

#include <algorithm>
#include <cctype>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace hp {

/// What is left when case, spaces, hyphens and underscores are ignored: "ZB_H1" gives "zbh1".
inline std::string essenceOf(std::string_view name) {
  std::string essence;
  for (unsigned char letter : name)
    if (!std::isspace(letter) && letter != '-' && letter != '_')
      essence += static_cast<char>(std::tolower(letter));
  return essence;
}

/// The fewest insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
inline size_t slipsBetween(std::string_view a, std::string_view b) {
  std::vector<size_t> older(b.size() + 1), old(b.size() + 1), row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], older[j - 2] + 1);
    }
  }
  return row.back();
}

/// The end of a message, "; did you mean 'fsdp'?", with the nearest of `names`. Empty if none is
/// near: neither a slip for each three letters away, nor what `typed` is the beginning of.
inline std::string didYouMean(std::string_view typed, std::span<const std::string> names) {
  const std::string given = essenceOf(typed);
  std::string nearest;
  size_t fewest = std::string::npos;
  for (const std::string &name : names) {
    const std::string known = essenceOf(name);
    const size_t slips = slipsBetween(given, known);
    const bool isNear = 3 * slips <= std::max(given.size(), known.size()) ||
                        (given.size() >= 3 && known.starts_with(given));
    if (!isNear || slips > fewest)
      continue;
    nearest = (slips == fewest ? nearest + " or '" : "'") + name + "'";
    fewest = slips;
  }
  return nearest.empty() ? "" : "; did you mean " + nearest + "?";
}

} // namespace hp

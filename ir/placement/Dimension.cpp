// Dimensions are stored as pieces, but edited as the block that each axis deals out: in that form
// the axes are independent of each other, and the canonical pieces follow from the blocks.

#include "ir/placement/Placement.h"

#include <algorithm>
#include <cassert>
#include <ranges>
#include <span>

namespace hp {
namespace {

/// Index i of a segment belongs to coordinate (i / block) % ranks of the axis.
struct Deal {
  std::string_view axis;
  int64_t ranks = 1;
  /// At most the segment's size.
  int64_t block = 1;

  bool operator==(const Deal &) const = default;
};

/// A segment, as what each axis does to it.
struct Pattern {
  int64_t size = 0;
  /// Sorted by axis.
  std::vector<Deal> deals;
};

int64_t divideUp(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }

/// Whether the `size` indices from `offset` on are dealt as a segment of their own would be: they
/// begin a round, or coordinate 0 gets them all.
bool standsAlone(const Deal &deal, int64_t offset, int64_t size) {
  int64_t inBlock = offset % deal.block;
  return offset / deal.block % deal.ranks == 0 && (inBlock == 0 || size <= deal.block - inBlock);
}

int64_t paddedSize(const Segment &segment) {
  int64_t product = 1;
  for (const Piece &piece : segment.pieces)
    product *= piece.size;
  return product;
}

/// The pattern of those axes of `segment` for which `keep` holds. It borrows their names.
template <typename Predicate>
Pattern patternOf(const Segment &segment, Predicate keep) {
  Pattern pattern{segment.size, {}};
  int64_t block = 1;
  for (const Piece &piece : std::views::reverse(segment.pieces)) {
    if (!piece.isLocal() && piece.size > 1 && keep(piece.axis))
      pattern.deals.push_back({piece.axis, piece.size, std::min(block, segment.size)});
    block *= piece.size;
  }
  std::ranges::sort(pattern.deals, {}, &Deal::axis);
  return pattern;
}

/// Extends `first` over `second`, if one pattern describes both.
bool absorb(Pattern &first, const Pattern &second) {
  auto continues = [&](const Deal &a, const Deal &b) {
    if (a.axis != b.axis)
      return false;
    if (a.block == first.size)
      return b.block == second.size;
    return standsAlone(a, first.size, second.size) && b.block == std::min(a.block, second.size);
  };
  if (!std::ranges::equal(first.deals, second.deals, continues))
    return false;
  for (Deal &deal : first.deals)
    if (deal.block == first.size)
      deal.block += second.size;
  first.size += second.size;
  return true;
}

void append(std::vector<Pattern> &patterns, Pattern pattern) {
  if (pattern.size > 0 && (patterns.empty() || !absorb(patterns.back(), pattern)))
    patterns.push_back(std::move(pattern));
}

template <typename Predicate>
std::vector<Pattern> patternsOf(const std::vector<Segment> &segments, Predicate keep) {
  std::vector<Pattern> patterns;
  for (const Segment &segment : segments)
    if (segment.size > 0)
      append(patterns, patternOf(segment, keep));
  return patterns;
}

/// The indices from `offset` on, `size` of them, if they form a pattern of their own.
std::optional<Pattern> cut(Pattern pattern, int64_t offset, int64_t size) {
  for (Deal &deal : pattern.deals) {
    if (!standsAlone(deal, offset, size))
      return std::nullopt;
    deal.block = std::min(deal.block, size);
  }
  pattern.size = size;
  return pattern;
}

/// Cuts two lists of one total size at each other's boundaries, and visits the pairs. False if a
/// cut is impossible, or a visit returns false.
template <typename Visit>
bool sideBySide(const std::vector<Pattern> &left, const std::vector<Pattern> &right, Visit visit) {
  auto other = right.begin();
  int64_t inOther = 0;
  for (const Pattern &pattern : left) {
    for (int64_t offset = 0; offset < pattern.size;) {
      int64_t length = std::min(pattern.size - offset, other->size - inOther);
      std::optional<Pattern> a = cut(pattern, offset, length);
      std::optional<Pattern> b = cut(*other, inOther, length);
      if (!a || !b || !visit(std::move(*a), *b))
        return false;
      offset += length;
      inOther += length;
      if (inOther == other->size) {
        ++other;
        inOther = 0;
      }
    }
  }
  return true;
}

/// Nothing if the blocks do not nest, or the padded size overflows.
std::optional<Segment> segmentOf(Pattern pattern) {
  // Innermost first, so that ties end up in the order of their names.
  std::ranges::sort(pattern.deals, [](const Deal &a, const Deal &b) {
    return a.block != b.block ? a.block < b.block : a.axis > b.axis;
  });
  Segment segment{pattern.size, {}};
  int64_t span = 1;
  auto push = [&](std::string_view axis, int64_t size) {
    if (size > 1)
      segment.pieces.push_back({std::string(axis), size});
    return !__builtin_mul_overflow(span, size, &span);
  };
  for (const Deal &deal : pattern.deals) {
    // A block that covers the segment may grow to fit the axes inside it.
    if (deal.block != pattern.size && deal.block % span != 0)
      return std::nullopt;
    if (!push({}, divideUp(deal.block, span)) || !push(deal.axis, deal.ranks))
      return std::nullopt;
  }
  if (!push({}, divideUp(pattern.size, span)))
    return std::nullopt;
  std::ranges::reverse(segment.pieces);
  return segment;
}

std::optional<std::vector<Segment>> segmentsOf(std::vector<Pattern> patterns) {
  std::vector<Segment> segments;
  int64_t total = 0;
  for (Pattern &pattern : patterns) {
    std::optional<Segment> segment = segmentOf(std::move(pattern));
    if (!segment || __builtin_add_overflow(total, paddedSize(*segment), &total))
      return std::nullopt;
    segments.push_back(std::move(*segment));
  }
  return segments;
}

/// The canonical form of valid segments, with only the axes for which `keep` holds.
template <typename Predicate>
std::vector<Segment> canonicalise(const std::vector<Segment> &segments, Predicate keep) {
  std::optional<std::vector<Segment>> result = segmentsOf(patternsOf(segments, keep));
  assert(result && "the blocks of valid segments nest");
  return std::move(result).value_or(std::vector<Segment>());
}

bool anyAxis(std::string_view) { return true; }

/// Counts the indices below the segment's size digit by digit, as one compares two numbers.
int64_t localSizeOf(const Segment &segment, const Coordinates &at) {
  int64_t span = 1;
  int64_t held = 1;
  for (const Piece &piece : segment.pieces) {
    span *= piece.size;
    held *= piece.isLocal() ? piece.size : 1;
  }
  if (span == segment.size)
    return held;
  int64_t count = 0;
  int64_t rest = segment.size;
  for (const Piece &piece : segment.pieces) {
    span /= piece.size;
    int64_t digit = rest / span;
    rest %= span;
    if (piece.isLocal()) {
      held /= piece.size;
      count += digit * held;
    } else if (int64_t coordinate = coordinateOn(piece.axis, at); coordinate != digit) {
      return coordinate < digit ? count + held : count;
    }
  }
  return count;
}

/// Appends what `at` holds of the `span` indices from `start`, which `pieces` describe, up to
/// `end`.
void collectRuns(std::span<const Piece> pieces, int64_t start, int64_t span, int64_t end,
                 const Coordinates &at, std::vector<Run> &runs) {
  if (start >= end)
    return;
  if (std::ranges::all_of(pieces, &Piece::isLocal)) {
    int64_t length = std::min(span, end - start);
    if (!runs.empty() && runs.back().start + runs.back().length == start)
      runs.back().length += length;
    else
      runs.push_back({start, length});
    return;
  }
  const Piece &piece = pieces.front();
  int64_t first = piece.isLocal() ? 0 : coordinateOn(piece.axis, at);
  int64_t last = piece.isLocal() ? piece.size - 1 : first;
  span /= piece.size;
  for (int64_t digit = first; digit <= last; ++digit)
    collectRuns(pieces.subspan(1), start + digit * span, span, end, at, runs);
}

} // namespace

Dimension::Dimension(int64_t size) {
  assert(size >= 0);
  if (size > 1)
    parts.push_back({size, {{{}, size}}});
  else if (size == 1)
    parts.push_back({size, {}});
}

Dimension::Dimension(std::vector<Segment> segments) : parts(std::move(segments)) {
  assert(!check(parts));
  parts = canonicalise(parts, anyAxis);
}

std::optional<std::string> Dimension::check(const std::vector<Segment> &segments) {
  using std::to_string;
  std::map<std::string_view, std::pair<int64_t, const Segment *>> lastUse;
  int64_t total = 0;
  for (const Segment &segment : segments) {
    if (segment.size < 0)
      return "a segment has the negative size " + to_string(segment.size);
    int64_t product = 1;
    for (const Piece &piece : segment.pieces) {
      if (piece.size < (piece.isLocal() ? 0 : 1))
        return (piece.isLocal() ? "a local piece" : "axis '" + piece.axis + "'") + " has size " +
               to_string(piece.size);
      if (__builtin_mul_overflow(product, piece.size, &product))
        return "the product of a segment's pieces does not fit in 64 bits";
      if (piece.isLocal())
        continue;
      auto [entry, isNew] = lastUse.try_emplace(piece.axis, piece.size, &segment);
      auto &[size, user] = entry->second;
      if (!isNew && user == &segment)
        return "axis '" + piece.axis + "' is used twice in one segment";
      if (size != piece.size)
        return "axis '" + piece.axis + "' has two sizes, " + to_string(size) + " and " +
               to_string(piece.size);
      user = &segment;
    }
    if (segment.size > product)
      return "a segment has size " + to_string(segment.size) + ", but its pieces cover only " +
             to_string(product);
    if (__builtin_add_overflow(total, product, &total))
      return "the sum of a dimension's segments does not fit in 64 bits";
  }
  return std::nullopt;
}

int64_t Dimension::size() const {
  int64_t total = 0;
  for (const Segment &segment : parts)
    total += segment.size;
  return total;
}

bool Dimension::isWhole() const {
  return std::ranges::all_of(parts, [](const Segment &segment) {
    return std::ranges::all_of(segment.pieces, &Piece::isLocal);
  });
}

bool Dimension::isEven() const {
  return std::ranges::all_of(
      parts, [](const Segment &segment) { return segment.size == paddedSize(segment); });
}

int64_t Dimension::localSize(const Coordinates &at) const {
  int64_t total = 0;
  for (const Segment &segment : parts)
    total += localSizeOf(segment, at);
  return total;
}

std::vector<Run> Dimension::runs(const Coordinates &at) const {
  std::vector<Run> result;
  int64_t start = 0;
  for (const Segment &segment : parts) {
    collectRuns(segment.pieces, start, paddedSize(segment), start + segment.size, at, result);
    start += segment.size;
  }
  return result;
}

std::vector<Axis> Dimension::axes() const {
  std::vector<Axis> result;
  for (const Segment &segment : parts)
    for (const Piece &piece : segment.pieces)
      if (!piece.isLocal() && std::ranges::find(result, piece.axis, &Axis::name) == result.end())
        result.push_back({piece.axis, piece.size});
  return result;
}

bool Dimension::uses(std::string_view axis) const {
  return !axis.empty() && std::ranges::any_of(parts, [&](const Segment &segment) {
    return std::ranges::find(segment.pieces, axis, &Piece::axis) != segment.pieces.end();
  });
}

std::vector<Stripe> Dimension::along(std::string_view axis) const {
  std::vector<Stripe> stripes;
  for (const Pattern &pattern :
       patternsOf(parts, [&](std::string_view name) { return name == axis; }))
    stripes.push_back({pattern.size, pattern.deals.empty() ? 0 : pattern.deals.front().block});
  return stripes;
}

std::optional<Dimension> Dimension::with(const Axis &axis,
                                         const std::vector<Stripe> &stripes) const {
  if (axis.name.empty() || axis.size < 1 || uses(axis.name))
    return std::nullopt;
  std::vector<Pattern> added;
  int64_t uncovered = size();
  for (const Stripe &stripe : stripes) {
    if (stripe.size < 0 || stripe.size > uncovered || stripe.block < 0)
      return std::nullopt;
    uncovered -= stripe.size;
    Pattern pattern{stripe.size, {}};
    if (stripe.block > 0 && axis.size > 1)
      pattern.deals.push_back({axis.name, axis.size, std::min(stripe.block, stripe.size)});
    append(added, std::move(pattern));
  }
  if (uncovered != 0)
    return std::nullopt;

  std::vector<Pattern> joint;
  auto overlay = [&](Pattern both, const Pattern &extra) {
    both.deals.insert(both.deals.end(), extra.deals.begin(), extra.deals.end());
    std::ranges::sort(both.deals, {}, &Deal::axis);
    append(joint, std::move(both));
    return true;
  };
  if (!sideBySide(patternsOf(parts, anyAxis), added, overlay))
    return std::nullopt;
  std::optional<std::vector<Segment>> segments = segmentsOf(std::move(joint));
  if (!segments)
    return std::nullopt;
  Dimension result;
  result.parts = std::move(*segments);
  // Uneven segments, once cut, could rejoin at other places, and `without` would not undo this.
  if (added.size() > 1 && !isEven() && result.without(axis.name) != *this)
    return std::nullopt;
  return result;
}

Dimension Dimension::without(std::string_view axis) const {
  if (!uses(axis))
    return *this;
  Dimension result;
  result.parts = canonicalise(parts, [&](std::string_view name) { return name != axis; });
  return result;
}

bool Dimension::isEquivalentTo(const Dimension &other) const {
  return size() == other.size() &&
         sideBySide(patternsOf(parts, anyAxis), patternsOf(other.parts, anyAxis),
                    [](const Pattern &a, const Pattern &b) { return a.deals == b.deals; });
}

std::string Dimension::str() const {
  if (isWhole())
    return std::to_string(size());
  std::string text;
  for (const Segment &segment : parts) {
    std::string product;
    for (const Piece &piece : segment.pieces) {
      std::string size = std::to_string(piece.size);
      product += product.empty() ? "" : " * ";
      product += piece.isLocal() ? size : piece.axis + "(" + size + ")";
    }
    text += text.empty() ? "" : " + ";
    text += product.empty() ? "1" : product;
    if (segment.size != paddedSize(segment))
      text += " of " + std::to_string(segment.size);
  }
  return text;
}

} // namespace hp

// Small random placements for property tests, and their meaning worked out by brute force.

#pragma once

#include "ir/placement/Placement.h"

#include <algorithm>
#include <ostream>
#include <random>
#include <ranges>

namespace hp {

inline void PrintTo(const Dimension &dimension, std::ostream *out) { *out << dimension.str(); }
inline void PrintTo(const Placement &placement, std::ostream *out) { *out << placement.str(); }

namespace test {

inline const Axis kDp{"dp", 2}, kTp{"tp", 3};

/// Every position on `axes`, in row-major order. The time axis counts like any other.
inline std::vector<Coordinates> positionsOn(const std::vector<Axis> &axes) {
  std::vector<Coordinates> positions(1);
  for (const Axis &axis : axes) {
    std::vector<Coordinates> longer;
    for (Coordinates at : positions)
      for (int64_t coordinate = 0; coordinate < axis.size; ++coordinate) {
        at[axis.name] = coordinate;
        longer.push_back(at);
      }
    positions = std::move(longer);
  }
  return positions;
}

/// The definition: those indices whose axis digits equal the coordinates.
inline std::vector<int64_t> indicesAt(const std::vector<Segment> &segments, const Coordinates &at) {
  std::vector<int64_t> indices;
  int64_t start = 0;
  for (const Segment &segment : segments) {
    for (int64_t index = 0; index < segment.size; ++index) {
      bool isHeld = true;
      int64_t rest = index;
      for (const Piece &piece : std::views::reverse(segment.pieces)) {
        if (!piece.isLocal() && rest % piece.size != coordinateOn(piece.axis, at))
          isHeld = false;
        rest /= piece.size;
      }
      if (isHeld)
        indices.push_back(start + index);
    }
    start += segment.size;
  }
  return indices;
}

/// The row-major global index of each element of a local tensor.
inline std::vector<int64_t> elementsAt(const Placement &placement, const Coordinates &at) {
  std::vector<int64_t> elements = {0};
  for (const Dimension &dimension : placement.dims()) {
    std::vector<int64_t> indices = indicesAt(dimension.segments(), at);
    std::vector<int64_t> longer;
    for (int64_t outer : elements)
      for (int64_t index : indices)
        longer.push_back(outer * dimension.size() + index);
    elements = std::move(longer);
  }
  return elements;
}

class RandomPlacements {
public:
  explicit RandomPlacements(uint64_t seed) : engine(seed) {}

  /// From 0 to `limit` - 1.
  int64_t below(int64_t limit) { return static_cast<int64_t>(engine() % limit); }

  Shape shape() {
    const Shape sizes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 8, 12, 12, 12, 24};
    Shape result(below(10) == 0 ? 0 : 1 + below(3));
    for (int64_t &size : result)
      size = sizes[below(std::ssize(sizes))];
    return result;
  }

  /// Mostly chunks, as in practice; else any block, or several stripes.
  std::vector<Stripe> stripes(int64_t size, int64_t ranks) {
    if (int64_t style = below(4); style < 2 || size == 0)
      return Split::inChunks(0, size, ranks).stripes;
    if (below(2) == 0)
      return {{size, 1 + below(std::min<int64_t>(size, 4))}};
    std::vector<Stripe> result;
    for (int64_t left = size; left > 0; left -= result.back().size) {
      int64_t length = 1 + below(left);
      result.push_back({length, below(std::min<int64_t>(length, 4) + 1)});
    }
    return result;
  }

  Placement placement(const Shape &shape, std::vector<Axis> axes) {
    Placement result(shape);
    Partial partial{below(2) == 0 ? Reduction::Sum : static_cast<Reduction>(below(4))};
    for (size_t i = 1; i < axes.size(); ++i)
      std::swap(axes[i], axes[below(static_cast<int64_t>(i) + 1)]);
    for (const Axis &axis : axes) {
      int64_t style = below(5);
      if (style == 1)
        result = result.with(axis, partial).value();
      if (style < 2 || shape.empty())
        continue;
      int64_t dim = below(std::ssize(shape));
      // Divide what a rank holds where that is one block, so that axes often nest.
      int64_t held = result.dims()[dim].localSize();
      std::vector<Stripe> pattern = stripes(shape[dim], axis.size);
      if (style == 2 && held % axis.size == 0)
        pattern = {{shape[dim], held / axis.size}};
      result = result.with(axis, Split{dim, pattern}).value_or(result);
    }
    return result;
  }

private:
  std::mt19937_64 engine;
};

} // namespace test
} // namespace hp

// Placements: which elements of a tensor each position on the mesh holds.
//
// A dimension is a concatenation of segments. An index into a segment is written as a mixed-radix
// number whose digits are the segment's pieces, most significant first. A piece is a mesh axis or
// a local size, and a rank holds the indices whose axis digits equal its coordinates:
//
//   8                        whole on every rank
//   dp(2) * 4                rows 0-3 on the first rank, 4-7 on the second
//   dp(2) * 4 * cp(2) * 8    a flattened (batch, sequence), split both ways
//   tp(4) * 26 of 101        uneven: indices from 101 on do not exist, so the last rank holds 23
//   tp(2) * 16 + tp(2) * 8   two segments, as in a fused weight, each split on its own
//
// A rank stores its indices in rising order and without padding. Coordinate 0 always holds the
// most. Nothing here costs more for more ranks.

#pragma once

#include "ir/placement/Mesh.h"

#include <optional>
#include <variant>

namespace hp {

using Shape = std::vector<int64_t>;

struct Piece {
  /// Empty for a local piece.
  std::string axis;
  int64_t size = 1;

  bool isLocal() const { return axis.empty(); }
  bool operator==(const Piece &) const = default;
};

struct Segment {
  /// At most the product of the pieces.
  int64_t size = 0;
  std::vector<Piece> pieces;

  bool operator==(const Segment &) const = default;
};

/// Consecutive global indices that one rank holds.
struct Run {
  int64_t start = 0;
  int64_t length = 0;

  bool operator==(const Run &) const = default;
};

/// How one axis divides one segment: index i belongs to coordinate (i / block) % axis size.
struct Stripe {
  int64_t size = 0;
  /// 0 if the axis leaves this segment whole. From `size` up, coordinate 0 holds all of it.
  int64_t block = 0;

  auto operator<=>(const Stripe &) const = default;
};

/// One dimension of a placement. Always canonical, so that equal index sets compare equal:
///
///   no piece has size 1, and no two local ones are neighbours   2 * dp(1) * 4   is  8
///   padding is the least that the blocks allow                  9 * tp(2) of 5  is  3 * tp(2) of 5
///   a segment that continues its neighbour's pattern joins it   tp(2) + tp(2)   is  2 * tp(2)
///   no segment is empty, so a dimension of size 0 is whole
///
/// Axes whose coordinate 0 holds a whole segment come first in it, by name. Only uneven segments
/// that happen to line up can still spell one layout in two ways.
class Dimension {
public:
  /// A whole dimension.
  explicit Dimension(int64_t size = 0);
  /// `segments` must pass `check`.
  explicit Dimension(std::vector<Segment> segments);
  /// Says what is wrong with `segments`, if anything. Safe on any input.
  static std::optional<std::string> check(const std::vector<Segment> &segments);

  const std::vector<Segment> &segments() const { return parts; }
  int64_t size() const;
  bool isWhole() const;
  /// Whether all coordinates hold the same number of indices.
  bool isEven() const;
  int64_t localSize(const Coordinates &at = {}) const;
  /// In rising order, with neighbours merged.
  std::vector<Run> runs(const Coordinates &at) const;

  /// The axes that split it, in order of appearance.
  std::vector<Axis> axes() const;
  bool uses(std::string_view axis) const;
  /// How `axis` divides it, in the fewest stripes, with no block larger than its stripe.
  std::vector<Stripe> along(std::string_view axis) const;
  /// Also divided along `axis`; nothing if that does not nest with the axes already here, or if
  /// the stripes do not cover the dimension.
  std::optional<Dimension> with(const Axis &axis, const std::vector<Stripe> &stripes) const;
  Dimension without(std::string_view axis) const;
  /// Equal, or the same but for where uneven segments end.
  bool isEquivalentTo(const Dimension &other) const;
  std::string str() const;
  bool operator==(const Dimension &) const = default;

private:
  std::vector<Segment> parts;
};

enum class Reduction : uint8_t { Sum, Average, Max, Min };
/// "sum", "avg", "max" or "min".
std::string_view nameOf(Reduction reduction);

/// What one axis does to a tensor. Axes are independent of each other, bar nesting, so the
/// compiler reasons about one at a time.
struct Replicated {
  auto operator<=>(const Replicated &) const = default;
};
struct Split {
  int64_t dim = 0;
  /// They cover the dimension. `Placement::along` merges neighbours that are whole, or that
  /// continue one pattern.
  std::vector<Stripe> stripes;

  /// As torch.chunk divides: blocks of size / ranks, rounded up.
  static Split inChunks(int64_t dim, int64_t size, int64_t ranks);
  auto operator<=>(const Split &) const = default;
};
/// Each coordinate holds a term, and the tensor is their reduction.
struct Partial {
  Reduction reduction = Reduction::Sum;

  auto operator<=>(const Partial &) const = default;
};
using AxisState = std::variant<Replicated, Split, Partial>;

/// The shape of a tensor and what each axis does to it. Axes that it does not mention replicate,
/// and it never mentions an axis of size 1.
class Placement {
public:
  Placement() = default;
  /// Replicated.
  explicit Placement(const Shape &shape);
  /// The arguments must pass `check`.
  Placement(std::vector<Dimension> dims, std::vector<Axis> partialAxes,
            Reduction reduction = Reduction::Sum);
  /// Says what is wrong, if anything: an axis that is used twice, or sizes that overflow.
  static std::optional<std::string> check(const std::vector<Dimension> &dims,
                                          const std::vector<Axis> &partialAxes);

  const std::vector<Dimension> &dims() const { return dimensions; }
  /// Sorted by name. All share one reduction, as reductions of different kinds do not commute.
  const std::vector<Axis> &partialAxes() const { return partial; }
  Reduction reduction() const { return pending; }

  Shape shape() const;
  Shape localShape(const Coordinates &at = {}) const;
  int64_t localElements(const Coordinates &at = {}) const;
  bool isReplicated() const;
  /// The axes that split it, in order of appearance.
  std::vector<Axis> splitAxes() const;
  /// Whether `axis` splits it or it is partial along `axis`.
  bool uses(std::string_view axis) const;

  AxisState along(std::string_view axis) const;
  /// With `state` in place of whatever `axis` did; nothing if that clashes with another axis.
  std::optional<Placement> with(const Axis &axis, const AxisState &state) const;
  /// Replicated along `axis`.
  Placement without(std::string_view axis) const;

  /// "[dp(2) * 4, 16]", or "[8, 16], sum [dp(2), tp(4)]".
  std::string str() const;
  bool operator==(const Placement &) const = default;

private:
  std::vector<Dimension> dimensions;
  std::vector<Axis> partial;
  Reduction pending = Reduction::Sum;
};

} // namespace hp

// What users say about a tensor: for each axis of the mesh, shard, replicate or partial.

#pragma once

#include "ir/placement/Placement.h"

#include <iosfwd>

namespace hp::dtensor {

using hp::Reduction;

/// The full form, which plans use: the global shape, and what every axis does to it.
using Layout = hp::Placement;

/// What one axis does to a tensor.
class Placement {
public:
  /// Every member holds all of it.
  static Placement replicate() { return Placement(Replicated{}); }
  /// Blocks of size / members, rounded up, so the last may be short or empty. Several axes that
  /// shard one dimension divide it as their flattened axis would. A negative `dim` counts back.
  static Placement shard(int64_t dim) { return Placement(Split{dim, {}}); }
  /// Each of the `stripes`, which lie end to end, is dealt out in blocks of its own.
  static Placement shard(int64_t dim, std::vector<Stripe> stripes) {
    return Placement(Split{dim, std::move(stripes)});
  }
  /// Every member holds a term, and the tensor is their reduction.
  static Placement partial(Reduction reduction = Reduction::Sum) {
    return Placement(Partial{reduction});
  }

  bool isReplicate() const { return std::holds_alternative<Replicated>(state); }
  bool isShard() const { return std::holds_alternative<Split>(state); }
  bool isPartial() const { return std::holds_alternative<Partial>(state); }
  /// Of a shard.
  int64_t dim() const { return std::get<Split>(state).dim; }
  /// Of a shard. Empty for a plain one.
  const std::vector<Stripe> &stripes() const { return std::get<Split>(state).stripes; }
  /// Of a partial.
  Reduction reduction() const { return std::get<Partial>(state).reduction; }

  /// "replicate", "partial(avg)", "shard(1)" or "shard(0: 16 by 4 + 2 whole)".
  std::string str() const;
  bool operator==(const Placement &) const = default;

private:
  explicit Placement(AxisState state) : state(std::move(state)) {}

  AxisState state;
};

/// One for each axis of the mesh, in its order.
using Placements = std::vector<Placement>;

/// Throws hp::Error if the placements do not fit the mesh, the shape or each other.
Layout layoutOf(const Placements &placements, const Mesh &mesh, const Shape &shape);
/// Shards are plain where that means the same. Throws hp::Error if the mesh lacks an axis.
Placements placementsOf(const Layout &layout, const Mesh &mesh);
/// The global shape, if every rank holds as much as `localShape`.
Shape evenShapeOf(const Placements &placements, const Mesh &mesh, const Shape &localShape);
/// Whether every rank holds the same under both.
bool areEquivalent(const Layout &a, const Layout &b);

/// "(dp: shard(0), tp: replicate)"
std::string describe(const Placements &placements, const Mesh &mesh);
std::ostream &operator<<(std::ostream &out, const Placement &placement);

} // namespace hp::dtensor

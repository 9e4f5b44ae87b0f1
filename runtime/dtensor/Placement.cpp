#include "runtime/dtensor/Placement.h"

#include "runtime/Error.h"
#include "runtime/Text.h"

#include <algorithm>
#include <format>
#include <ostream>

namespace hp::dtensor {
namespace {

void requireOnePerAxis(const Placements &placements, const Mesh &mesh) {
  if (placements.size() != mesh.axes.size())
    throw Error(std::format("the mesh {} needs {} placements, one for each axis, but got {}",
                            mesh.str(), mesh.axes.size(), placements.size()));
}

int64_t dimensionOf(const Placement &shard, const Shape &shape) {
  int64_t rank = std::ssize(shape);
  if (shard.dim() < -rank || shard.dim() >= rank)
    throw Error(std::format("{} names no dimension of a tensor of shape {}", shard.str(),
                            formatShape(shape)));
  return (shard.dim() + rank) % rank;
}

Dimension inChunks(int64_t size, const std::vector<Axis> &axes) {
  Segment segment{size, {}};
  for (const Axis &axis : axes)
    segment.pieces.push_back({axis.name, axis.size});
  int64_t members = Mesh{axes}.worldSize();
  segment.pieces.push_back({"", (size + members - 1) / members});
  return size == 0 ? Dimension() : Dimension(std::vector{segment});
}

/// Only the plain shards among `placements`.
Layout plainLayoutOf(const Placements &placements, const Mesh &mesh, const Shape &shape) {
  std::vector<std::vector<Axis>> splitters(shape.size());
  for (size_t i = 0; i < placements.size(); ++i)
    if (placements[i].isShard() && placements[i].stripes().empty())
      splitters[dimensionOf(placements[i], shape)].push_back(mesh.axes[i]);
  std::vector<Dimension> dims;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] < 0)
      throw Error(std::format("the shape {} has a negative size", formatShape(shape)));
    dims.push_back(inChunks(shape[dim], splitters[dim]));
  }
  return {std::move(dims), {}};
}

} // namespace

std::string Placement::str() const {
  if (isReplicate())
    return "replicate";
  if (isPartial())
    return std::format("partial({})", nameOf(reduction()));
  std::string pattern;
  for (const Stripe &stripe : stripes())
    pattern += std::format("{}{} {}", pattern.empty() ? ": " : " + ", stripe.size,
                           stripe.block == 0 ? "whole" : std::format("by {}", stripe.block));
  return std::format("shard({}{})", dim(), pattern);
}

Layout layoutOf(const Placements &placements, const Mesh &mesh, const Shape &shape) {
  requireOnePerAxis(placements, mesh);
  Layout layout = plainLayoutOf(placements, mesh, shape);
  for (size_t i = 0; i < placements.size(); ++i) {
    const Placement &placement = placements[i];
    std::optional<Layout> next = layout;
    if (placement.isPartial())
      next = layout.with(mesh.axes[i], Partial{placement.reduction()});
    else if (placement.isShard() && !placement.stripes().empty())
      next = layout.with(mesh.axes[i], Split{dimensionOf(placement, shape), placement.stripes()});
    if (!next)
      throw Error(std::format(
          "a tensor of shape {} cannot be placed as {}: {}", formatShape(shape),
          describe(placements, mesh),
          placement.isPartial()
              ? "all partial axes must have the same reduction"
              : "stripes must cover their dimension, and nest with the other axes that shard it"));
    layout = std::move(*next);
  }
  return layout;
}

Placements placementsOf(const Layout &layout, const Mesh &mesh) {
  for (const std::vector<Axis> &axes : {layout.splitAxes(), layout.partialAxes()})
    for (const Axis &axis : axes)
      if (std::ranges::find(mesh.axes, axis) == mesh.axes.end())
        throw Error(std::format("the layout {} needs the axis {}={}, but the mesh is {}",
                                layout.str(), axis.name, axis.size, mesh.str()));
  Placements placements;
  for (const Axis &axis : mesh.axes) {
    AxisState state = layout.along(axis.name);
    if (const auto *split = std::get_if<Split>(&state)) {
      const Dimension &dimension = layout.dims()[split->dim];
      std::vector<Axis> splitters = mesh.axes;
      std::erase_if(splitters, [&](const Axis &other) { return !dimension.uses(other.name); });
      bool isPlain = dimension.isEquivalentTo(inChunks(dimension.size(), splitters));
      placements.push_back(isPlain ? Placement::shard(split->dim)
                                   : Placement::shard(split->dim, split->stripes));
    } else if (const auto *partial = std::get_if<Partial>(&state)) {
      placements.push_back(Placement::partial(partial->reduction));
    } else {
      placements.push_back(Placement::replicate());
    }
  }
  return placements;
}

Shape evenShapeOf(const Placements &placements, const Mesh &mesh, const Shape &localShape) {
  requireOnePerAxis(placements, mesh);
  Shape shape = localShape;
  for (size_t i = 0; i < placements.size(); ++i)
    if (placements[i].isShard())
      shape[dimensionOf(placements[i], localShape)] *= mesh.axes[i].size;
  // Stripes cover their dimension, so they tell its size.
  for (const Placement &placement : placements) {
    if (!placement.isShard() || placement.stripes().empty())
      continue;
    int64_t &size = shape[dimensionOf(placement, localShape)] = 0;
    for (const Stripe &stripe : placement.stripes())
      size += stripe.size;
  }
  return shape;
}

bool areEquivalent(const Layout &a, const Layout &b) {
  return a.partialAxes() == b.partialAxes() && a.reduction() == b.reduction() &&
         std::ranges::equal(a.dims(), b.dims(), &Dimension::isEquivalentTo);
}

std::string describe(const Placements &placements, const Mesh &mesh) {
  std::string text;
  for (size_t i = 0; i < placements.size(); ++i)
    text += std::format("{}{}: {}", i == 0 ? "" : ", ",
                        i < mesh.axes.size() ? mesh.axes[i].name : "?", placements[i].str());
  return "(" + text + ")";
}

std::ostream &operator<<(std::ostream &out, const Placement &placement) {
  return out << placement.str();
}

} // namespace hp::dtensor

#include "ir/placement/Placement.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <set>

namespace hp {

std::string_view nameOf(Reduction reduction) {
  constexpr std::array<std::string_view, 4> kNames = {"sum", "avg", "max", "min"};
  return kNames.at(static_cast<size_t>(reduction));
}

Split Split::inChunks(int64_t dim, int64_t size, int64_t ranks) {
  return {dim, {{size, size / ranks + (size % ranks != 0 ? 1 : 0)}}};
}

Placement::Placement(const Shape &shape) {
  dimensions.reserve(shape.size());
  for (int64_t size : shape)
    dimensions.emplace_back(size);
}

Placement::Placement(std::vector<Dimension> dims, std::vector<Axis> partialAxes,
                     Reduction reduction)
    : dimensions(std::move(dims)), partial(std::move(partialAxes)) {
  assert(!check(dimensions, partial));
  std::erase_if(partial, [](const Axis &axis) { return axis.size == 1; });
  std::ranges::sort(partial);
  if (!partial.empty())
    pending = reduction;
}

std::optional<std::string> Placement::check(const std::vector<Dimension> &dims,
                                            const std::vector<Axis> &partialAxes) {
  std::vector<Axis> axes = partialAxes;
  int64_t elements = 1;
  for (const Dimension &dimension : dims) {
    // An empty dimension must not hide an overflow in the strides of the others.
    if (__builtin_mul_overflow(elements, std::max<int64_t>(dimension.size(), 1), &elements))
      return "the number of elements does not fit in 64 bits";
    for (Axis &axis : dimension.axes())
      axes.push_back(std::move(axis));
  }
  std::set<std::string_view> seen;
  int64_t positions = 1;
  for (const Axis &axis : axes) {
    if (axis.name.empty())
      return "an axis has no name";
    if (axis.size < 1)
      return "axis '" + axis.name + "' has size " + std::to_string(axis.size);
    if (!seen.insert(axis.name).second)
      return "axis '" + axis.name + "' is used twice";
    if (__builtin_mul_overflow(positions, axis.size, &positions))
      return "the product of the axes' sizes does not fit in 64 bits";
  }
  return std::nullopt;
}

Shape Placement::shape() const {
  Shape sizes;
  sizes.reserve(dimensions.size());
  for (const Dimension &dimension : dimensions)
    sizes.push_back(dimension.size());
  return sizes;
}

Shape Placement::localShape(const Coordinates &at) const {
  Shape sizes;
  sizes.reserve(dimensions.size());
  for (const Dimension &dimension : dimensions)
    sizes.push_back(dimension.localSize(at));
  return sizes;
}

int64_t Placement::localElements(const Coordinates &at) const {
  int64_t elements = 1;
  for (const Dimension &dimension : dimensions)
    elements *= dimension.localSize(at);
  return elements;
}

bool Placement::isReplicated() const {
  return partial.empty() && std::ranges::all_of(dimensions, &Dimension::isWhole);
}

std::vector<Axis> Placement::splitAxes() const {
  std::vector<Axis> axes;
  for (const Dimension &dimension : dimensions)
    for (Axis &axis : dimension.axes())
      axes.push_back(std::move(axis));
  return axes;
}

bool Placement::uses(std::string_view axis) const {
  return std::ranges::find(partial, axis, &Axis::name) != partial.end() ||
         std::ranges::any_of(dimensions, [&](const Dimension &dim) { return dim.uses(axis); });
}

AxisState Placement::along(std::string_view axis) const {
  if (std::ranges::find(partial, axis, &Axis::name) != partial.end())
    return Partial{pending};
  for (size_t dim = 0; dim < dimensions.size(); ++dim)
    if (dimensions[dim].uses(axis))
      return Split{static_cast<int64_t>(dim), dimensions[dim].along(axis)};
  return Replicated{};
}

std::optional<Placement> Placement::with(const Axis &axis, const AxisState &state) const {
  Placement result = without(axis.name);
  if (const auto *split = std::get_if<Split>(&state)) {
    if (split->dim < 0 || split->dim >= std::ssize(dimensions))
      return std::nullopt;
    Dimension &dimension = result.dimensions[split->dim];
    std::optional<Dimension> divided = dimension.with(axis, split->stripes);
    if (!divided)
      return std::nullopt;
    dimension = std::move(*divided);
  } else if (const auto *term = std::get_if<Partial>(&state); term && axis.size > 1) {
    if (!result.partial.empty() && result.pending != term->reduction)
      return std::nullopt;
    result.partial.insert(std::ranges::upper_bound(result.partial, axis), axis);
    result.pending = term->reduction;
  }
  return result;
}

Placement Placement::without(std::string_view axis) const {
  Placement result;
  result.dimensions.reserve(dimensions.size());
  for (const Dimension &dimension : dimensions)
    result.dimensions.push_back(dimension.without(axis));
  for (const Axis &other : partial) {
    if (other.name == axis)
      continue;
    result.partial.push_back(other);
    result.pending = pending;
  }
  return result;
}

std::string Placement::str() const {
  std::string dims;
  for (const Dimension &dimension : dimensions)
    dims += (dims.empty() ? "" : ", ") + dimension.str();
  if (partial.empty())
    return "[" + dims + "]";
  std::string axes;
  for (const Axis &axis : partial)
    axes += (axes.empty() ? "" : ", ") + axis.name + "(" + std::to_string(axis.size) + ")";
  return "[" + dims + "], " + std::string(nameOf(pending)) + " [" + axes + "]";
}

} // namespace hp

#include "ir/placement/Mesh.h"

#include <algorithm>
#include <ranges>

namespace hp {

const Axis *Mesh::find(std::string_view name) const {
  auto found = std::ranges::find(axes, name, &Axis::name);
  return found == axes.end() ? nullptr : &*found;
}

int64_t Mesh::worldSize() const {
  int64_t ranks = 1;
  for (const Axis &axis : axes)
    if (!axis.runsInTime())
      ranks *= axis.size;
  return ranks;
}

Coordinates Mesh::coordinatesOf(int64_t rank) const {
  Coordinates coordinates;
  for (const Axis &axis : std::views::reverse(axes)) {
    if (axis.runsInTime())
      continue;
    coordinates[axis.name] = rank % axis.size;
    rank /= axis.size;
  }
  return coordinates;
}

int64_t Mesh::rankAt(const Coordinates &coordinates) const {
  int64_t rank = 0;
  for (const Axis &axis : axes)
    if (!axis.runsInTime())
      rank = rank * axis.size + coordinateOn(axis.name, coordinates);
  return rank;
}

std::vector<int64_t> Mesh::groupOf(int64_t rank, const std::vector<Axis> &along) const {
  Mesh group{along};
  Coordinates at = coordinatesOf(rank);
  std::vector<int64_t> members;
  for (int64_t member = 0, size = group.worldSize(); member < size; ++member) {
    for (const auto &[name, coordinate] : group.coordinatesOf(member))
      at[name] = coordinate;
    members.push_back(rankAt(at));
  }
  return members;
}

std::string Mesh::str() const {
  std::string text;
  for (const Axis &axis : axes)
    text += (text.empty() ? "" : ",") + axis.name + "=" + std::to_string(axis.size);
  return text;
}

} // namespace hp

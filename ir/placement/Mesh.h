// The mesh: named axes along which tensors and work are divided.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace hp {

/// Micro-batches are an axis that runs in time: every rank visits each of its coordinates in turn.
inline constexpr std::string_view kTimeAxis = "mb";

struct Axis {
  std::string name;
  int64_t size = 1;

  bool runsInTime() const { return name == kTimeAxis; }
  auto operator<=>(const Axis &) const = default;
};

/// A position on the mesh, by axis name. An absent axis reads as 0, where shards are largest.
using Coordinates = std::map<std::string, int64_t, std::less<>>;

inline int64_t coordinateOn(std::string_view axis, const Coordinates &at) {
  auto found = at.find(axis);
  return found == at.end() ? 0 : found->second;
}

/// Axes, outermost first. Ranks count through the spatial axes in row-major order.
struct Mesh {
  std::vector<Axis> axes;

  /// Null if there is no such axis.
  const Axis *find(std::string_view name) const;
  int64_t worldSize() const;
  Coordinates coordinatesOf(int64_t rank) const;
  int64_t rankAt(const Coordinates &coordinates) const;
  /// The ranks that differ from `rank` only along `along`, in row-major order of `along`.
  std::vector<int64_t> groupOf(int64_t rank, const std::vector<Axis> &along) const;
  /// "dp=2,fsdp=4"
  std::string str() const;

  bool operator==(const Mesh &) const = default;
};

} // namespace hp

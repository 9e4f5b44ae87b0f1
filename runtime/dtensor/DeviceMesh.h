// Ranks arranged along named axes, as one of them sees them.

#pragma once

#include "ir/placement/Redistribution.h"

#include <c10/core/Device.h>

#include <iosfwd>
#include <memory>

namespace at {
class Tensor;
} // namespace at

namespace hp {
class Communicator;
class Redistributor;
class World;
} // namespace hp

namespace hp::dtensor {

/// A cheap value. Making one never communicates: a group is formed when it is first used, and all
/// meshes of a job share their groups. For use by one thread at a time.
///
/// What is "collective" must be called by all members, in the same order. Mistakes throw hp::Error.
class DeviceMesh {
public:
  using Names = std::vector<std::string>;

  /// All ranks of `world`, along its spatial axes. Most programs get theirs from `launch`.
  explicit DeviceMesh(std::shared_ptr<World> world);
  /// This process alone, so every axis has size 1.
  explicit DeviceMesh(const Mesh &mesh);

  /// The names and sizes of the axes, outermost first.
  const Mesh &grid() const { return shape; }
  Names axisNames() const;
  int64_t size() const { return shape.worldSize(); }
  int64_t size(std::string_view axis) const;

  /// This process's rank in the job.
  int64_t rank() const;
  /// Where this rank computes.
  c10::Device device() const;
  /// Where collectives work on `tensor`: where it lies, if that is this rank's device, or else on
  /// the CPU.
  c10::Device deviceFor(const at::Tensor &tensor) const;
  /// The members' ranks in the job, in row-major order.
  std::vector<int64_t> ranks() const;
  const Coordinates &coordinates() const { return position; }
  int64_t coordinate(std::string_view axis) const;

  /// The members that differ from this one only along `axes`, with the axes in that order.
  DeviceMesh subMesh(const Names &axes) const;
  DeviceMesh operator[](const std::string &axis) const { return subMesh({axis}); }
  /// With one axis `name` that counts through `axes` in row-major order, where the first was.
  DeviceMesh flatten(const Names &axes, const std::string &name) const;
  /// One axis for all.
  DeviceMesh flatten(const std::string &name) const;

  /// Collectives on raw memory among all members, in the order of `ranks`. The first call for
  /// these members is collective.
  Communicator &group() const;
  /// Overwrites `tensor`, which may have any strides, with that of the member at `source` on
  /// `axis`. Collective along that axis, where shapes and dtypes must agree. Autograd does not see
  /// it.
  void broadcast(const at::Tensor &tensor, const std::string &axis, int64_t source = 0) const;
  /// Collective.
  void barrier() const;

  /// Binds one step of a redistribution to this rank, and asks for the group that it needs.
  Redistributor prepare(const Step &step) const;
  /// Advances the collectives that are under way.
  void progress() const;

  /// "dp=2,tp=4"
  std::string str() const { return shape.str(); }
  bool operator==(const DeviceMesh &) const = default;

private:
  DeviceMesh() = default;
  size_t indexOf(std::string_view axis) const;
  void addAxis(const std::string &name, std::vector<Axis> worldAxes);
  std::vector<Axis> worldAxes() const;

  std::shared_ptr<World> world;
  Mesh shape;
  /// For each axis, those of the world that it counts through.
  std::vector<std::vector<Axis>> spans;
  Coordinates position;
};

std::ostream &operator<<(std::ostream &out, const DeviceMesh &mesh);

} // namespace hp::dtensor

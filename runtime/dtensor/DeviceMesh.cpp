#include "runtime/dtensor/DeviceMesh.h"

#include "runtime/Error.h"
#include "runtime/comm/Parts.h"
#include "runtime/comm/Redistributor.h"
#include "runtime/comm/World.h"

#include <algorithm>
#include <format>

namespace hp::dtensor {

DeviceMesh::DeviceMesh(std::shared_ptr<World> world) : world(std::move(world)) {
  for (const Axis &axis : this->world->mesh().axes)
    if (!axis.runsInTime())
      addAxis(axis.name, {axis});
}

DeviceMesh::DeviceMesh(const Mesh &mesh) : DeviceMesh(std::make_shared<World>(mesh)) {}

void DeviceMesh::addAxis(const std::string &name, std::vector<Axis> worldAxes) {
  if (name.empty() || name == kTimeAxis)
    throw Error(std::format("an axis needs a name other than '{}', which stands for micro-batches",
                            kTimeAxis));
  if (shape.find(name))
    throw Error(std::format("a mesh cannot have the axis '{}' twice", name));
  Mesh span{std::move(worldAxes)};
  shape.axes.push_back({name, span.worldSize()});
  position[name] = span.rankAt(world->coordinates());
  spans.push_back(std::move(span.axes));
}

size_t DeviceMesh::indexOf(std::string_view axis) const {
  const Axis *found = shape.find(axis);
  if (!found)
    throw Error(std::format("the mesh {} has no axis '{}'", str(), axis));
  return found - shape.axes.data();
}

std::vector<Axis> DeviceMesh::worldAxes() const {
  std::vector<Axis> axes;
  for (const std::vector<Axis> &span : spans)
    axes.insert(axes.end(), span.begin(), span.end());
  return axes;
}

DeviceMesh::Names DeviceMesh::axisNames() const {
  Names names(shape.axes.size());
  std::ranges::transform(shape.axes, names.begin(), &Axis::name);
  return names;
}

int64_t DeviceMesh::size(std::string_view axis) const { return shape.axes[indexOf(axis)].size; }

int64_t DeviceMesh::rank() const { return world->rank(); }

c10::Device DeviceMesh::device() const { return world->device(); }

c10::Device DeviceMesh::deviceFor(const at::Tensor &tensor) const {
  return tensor.device() == device() ? device() : c10::Device(c10::kCPU);
}

std::vector<int64_t> DeviceMesh::ranks() const {
  return world->mesh().groupOf(rank(), worldAxes());
}

int64_t DeviceMesh::coordinate(std::string_view axis) const {
  return position.at(shape.axes[indexOf(axis)].name);
}

DeviceMesh DeviceMesh::subMesh(const Names &axes) const {
  DeviceMesh result;
  result.world = world;
  for (const std::string &axis : axes)
    result.addAxis(axis, spans[indexOf(axis)]);
  return result;
}

DeviceMesh DeviceMesh::flatten(const Names &axes, const std::string &name) const {
  if (axes.empty())
    throw Error(std::format("flattening the mesh {} into '{}' needs an axis", str(), name));
  std::vector<Axis> merged = subMesh(axes).worldAxes();
  DeviceMesh result = subMesh({});
  for (size_t i = 0; i < spans.size(); ++i) {
    const std::string &axis = shape.axes[i].name;
    if (axis == axes.front())
      result.addAxis(name, merged);
    else if (std::ranges::find(axes, axis) == axes.end())
      result.addAxis(axis, spans[i]);
  }
  return result;
}

DeviceMesh DeviceMesh::flatten(const std::string &name) const { return flatten(axisNames(), name); }

Communicator &DeviceMesh::group() const { return world->group(worldAxes()); }

void DeviceMesh::broadcast(const at::Tensor &tensor, const std::string &axis,
                           int64_t source) const {
  if (source < 0 || source >= size(axis))
    throw Error(
        std::format("cannot broadcast from member {} of the axis {}={}", source, axis, size(axis)));
  if (size(axis) == 1)
    return;
  at::Tensor target = tensor.variable_data(), buffer = asPlainMemory(target, deviceFor(target));
  c10::Stream stream = computeStream(buffer.device());
  Communicator &members = (*this)[axis].group();
  members.wait(
      members.broadcast(buffer.data_ptr(), buffer.numel(), buffer.scalar_type(), source, stream),
      stream);
  if (!buffer.is_same(target) && members.index() != source)
    target.copy_(buffer);
}

void DeviceMesh::barrier() const { hp::barrier(group()); }

Redistributor DeviceMesh::prepare(const Step &step) const {
  if (!communicates(step.kind))
    return {step, position, nullptr};
  Names axes;
  for (const Axis &axis : step.axes)
    if (axis.size > 1)
      axes.push_back(axis.name);
  return {step, position, &subMesh(axes).group()};
}

void DeviceMesh::progress() const { world->progress(); }

std::ostream &operator<<(std::ostream &out, const DeviceMesh &mesh) { return out << mesh.str(); }

} // namespace hp::dtensor

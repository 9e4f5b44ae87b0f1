#include "runtime/dtensor/DTensor.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/dtensor/Agreement.h"
#include "runtime/dtensor/Movement.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Formatting.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <format>

namespace hp::dtensor {
namespace {

std::string dtypeName(c10::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

bool isInexact(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

/// What all ranks tell each other about a tensor that is to become a DTensor. They do so before
/// anything is worked out from it, because a rank that threw early would leave the others waiting.
class Comparison {
public:
  Comparison(const at::Tensor &tensor, const DeviceMesh &mesh, Check check)
      : tensor(tensor), mesh(mesh), check(check) {}

  /// A local tensor's shape and strides are free to differ if there is a `globalShape`.
  void ofLocal(const std::string &placements, const std::optional<Shape> &globalShape) const {
    bool isCompared = tensor.defined() && !globalShape;
    run("fromLocal", {{"placements", placements},
                      {"global shape", globalShape ? formatShape(*globalShape) : "none"},
                      {"shape", isCompared ? formatShape(tensor.sizes()) : "any"},
                      {"strides", isCompared ? formatShape(tensor.strides()) : "any"}});
  }

  void ofWhole(const std::string &placements) const {
    run("distribute", {{"placements", placements},
                       {"shape", tensor.defined() ? formatShape(tensor.sizes()) : "none"}});
  }

private:
  void run(std::string_view function, std::vector<Fact> facts) const {
    if (check == Check::On) {
      facts.insert(facts.begin(),
                   {{"dtype", tensor.defined() ? dtypeName(tensor.scalar_type()) : "undefined"},
                    {"requires_grad", tensor.requires_grad() ? "true" : "false"}});
      requireSameFacts(mesh, facts,
                       std::format("{} needs these to be the same on all ranks of the mesh {}",
                                   function, mesh.str()));
    }
    if (!tensor.defined())
      throw Error(std::format("{} needs a tensor, but got an undefined one", function));
  }

  const at::Tensor &tensor;
  const DeviceMesh &mesh;
  Check check;
};

void requireLocalShape(const at::Tensor &local, const DeviceMesh &mesh,
                       const Placements &placements, const Layout &layout, Check check) {
  Shape expected = layout.localShape(mesh.coordinates());
  std::vector<std::string> flaws;
  if (local.sizes() != c10::IntArrayRef(expected))
    flaws.push_back(std::format("the shape is {} instead of {}", formatShape(local.sizes()),
                                formatShape(expected)));
  if (check == Check::Off && flaws.empty())
    return;
  std::string heading = std::format("fromLocal needs the parts of a tensor of shape {} under {}",
                                    formatShape(layout.shape()), describe(placements, mesh.grid()));
  if (check == Check::Off)
    throw Error(std::format("{}, but on rank {}, {}", heading, mesh.rank(), flaws.front()));
  requireNoFlaws(mesh, flaws, heading);
}

/// Returns `local`, or a copy if it has no room for other elements than its own.
at::Tensor equalizeReplicas(const at::Tensor &local, const DeviceMesh &mesh,
                            const Placements &placements) {
  DeviceMesh::Names axes;
  for (size_t i = 0; i < placements.size(); ++i)
    if (const Axis &axis = mesh.grid().axes[i]; placements[i].isReplicate() && axis.size > 1)
      axes.push_back(axis.name);
  if (axes.empty())
    return local;
  bool repeats = at::has_internal_overlap(local) == at::MemOverlap::Yes;
  at::Tensor replica = repeats ? local.contiguous() : local;
  mesh.subMesh(axes).flatten("replicas").broadcast(replica, "replicas");
  return replica;
}

at::Tensor admit(const at::Tensor &local, const DeviceMesh &mesh, const Placements &placements,
                 const Layout &layout, Check check) {
  requireLocalShape(local, mesh, placements, layout, check);
  return enterLayout(check == Check::On ? equalizeReplicas(local, mesh, placements) : local, mesh,
                     layout);
}

at::Tensor copyOfPart(const at::Tensor &whole, const DeviceMesh &mesh, const Layout &layout,
                      Check check) {
  at::Tensor source = whole.detach();
  if (check == Check::On && mesh.size() > 1) {
    source = source.clone(c10::MemoryFormat::Contiguous);
    mesh.flatten("all").broadcast(source, "all");
  }
  at::Tensor part = moveLocal(source, mesh, Layout(layout.shape()), layout);
  return part.is_alias_of(whole) ? part.clone(c10::MemoryFormat::Contiguous) : part;
}

Placements withoutPartial(Placements placements) {
  std::ranges::replace_if(placements, &Placement::isPartial, Placement::replicate());
  return placements;
}

/// Autograd refuses to update a leaf that requires grad, and has no need to know.
c10::AutoGradMode modeToUpdate(const at::Tensor &tensor) {
  return {c10::GradMode::is_enabled() && !(tensor.is_leaf() && tensor.requires_grad())};
}

} // namespace

struct DTensor::Parts {
  at::Tensor local;
  DeviceMesh mesh;
  /// As they were given: a layout forgets axes of size 1.
  Placements placements;
  Layout layout;
};

// Outside autograd it takes an alias, so that `requires_grad_` cannot change the caller's tensor.
DTensor::DTensor(const at::Tensor &local, const DeviceMesh &mesh, Placements placements,
                 Layout layout)
    : parts(std::make_shared<Parts>(
          Parts{c10::GradMode::is_enabled() && local.requires_grad() ? local : local.detach(), mesh,
                std::move(placements), std::move(layout)})) {
  for (Placement &placement : parts->placements)
    if (placement.isShard() && placement.dim() < 0)
      placement = Placement::shard(placement.dim() + local.dim(), placement.stripes());
}

const at::Tensor &DTensor::local() const { return parts->local; }
const DeviceMesh &DTensor::mesh() const { return parts->mesh; }
const Placements &DTensor::placements() const { return parts->placements; }
const Layout &DTensor::layout() const { return parts->layout; }

DTensor DTensor::withLocal(const at::Tensor &other) const {
  return {other, mesh(), placements(), layout()};
}

DTensor DTensor::fromLocal(const at::Tensor &local, const DeviceMesh &mesh,
                           const Placements &placements, Check check) {
  Comparison(local, mesh, check).ofLocal(describe(placements, mesh.grid()), std::nullopt);
  Shape shape = evenShapeOf(placements, mesh.grid(), local.sizes().vec());
  Layout layout = layoutOf(placements, mesh.grid(), shape);
  return {admit(local, mesh, placements, layout, check), mesh, placements, layout};
}

DTensor DTensor::fromLocal(const at::Tensor &local, const DeviceMesh &mesh,
                           const Placements &placements, const Shape &shape, Check check) {
  Comparison(local, mesh, check).ofLocal(describe(placements, mesh.grid()), shape);
  Layout layout = layoutOf(placements, mesh.grid(), shape);
  return {admit(local, mesh, placements, layout, check), mesh, placements, layout};
}

DTensor DTensor::fromLocal(const at::Tensor &local, const DeviceMesh &mesh, const Layout &layout,
                           Check check) {
  Comparison(local, mesh, check).ofLocal(layout.str(), layout.shape());
  Placements placements = placementsOf(layout, mesh.grid());
  return {admit(local, mesh, placements, layout, check), mesh, placements, layout};
}

DTensor DTensor::distribute(const at::Tensor &whole, const DeviceMesh &mesh,
                            const Placements &placements, Check check) {
  Comparison(whole, mesh, check).ofWhole(describe(placements, mesh.grid()));
  Layout layout = layoutOf(placements, mesh.grid(), whole.sizes().vec());
  return DTensor(copyOfPart(whole, mesh, layout, check), mesh, placements, layout)
      .requires_grad_(whole.requires_grad());
}

DTensor DTensor::distribute(const at::Tensor &whole, const DeviceMesh &mesh, const Layout &layout,
                            Check check) {
  Comparison(whole, mesh, check).ofWhole(layout.str());
  if (whole.sizes().vec() != layout.shape())
    throw Error(std::format("cannot distribute a tensor of shape {} as {}, which has the shape {}",
                            formatShape(whole.sizes()), layout.str(), formatShape(layout.shape())));
  Placements placements = placementsOf(layout, mesh.grid());
  return DTensor(copyOfPart(whole, mesh, layout, check), mesh, placements, layout)
      .requires_grad_(whole.requires_grad());
}

at::Tensor DTensor::toLocal() const { return leaveLayout(local(), layout()); }

at::Tensor DTensor::toLocal(const Placements &gradient) const {
  Layout gradientLayout = layoutOf(gradient, mesh().grid(), shape());
  if (!areEquivalent(gradientLayoutOf(gradientLayout), gradientLayoutOf(layout())))
    throw Error(std::format("the local gradient of {} cannot be placed as {}: it has the same "
                            "shards, so it can only be partial or replicated along other axes",
                            str(), describe(gradient, mesh().grid())));
  return moveLocal(local(), mesh(), layout(), layout(), gradientLayout);
}

DTensor DTensor::moveTo(Placements placements, Layout layout) const {
  at::Tensor moved = moveLocal(local(), mesh(), this->layout(), layout);
  return {moved, mesh(), std::move(placements), std::move(layout)};
}

DTensor DTensor::redistribute(const Placements &placements) const {
  return moveTo(placements, layoutOf(placements, mesh().grid(), shape()));
}

DTensor DTensor::redistribute(const Layout &layout) const {
  if (layout.shape() != shape())
    throw Error(std::format("cannot redistribute {} as {}, which has the shape {}", str(),
                            layout.str(), formatShape(layout.shape())));
  return moveTo(placementsOf(layout, mesh().grid()), layout);
}

at::Tensor DTensor::fullTensor() const { return redistribute(Layout(shape())).toLocal(); }

// In one move, so that a partial gradient is reduce-scattered, not all-reduced and then sliced.
at::Tensor DTensor::fullTensor(const Placements &gradient) const {
  Layout gradientLayout = layoutOf(gradient, mesh().grid(), shape());
  if (!gradientLayout.splitAxes().empty())
    throw Error(std::format("the gradient of a full tensor cannot be placed as {}: it is whole on "
                            "every rank, so it can only be partial or replicated",
                            describe(gradient, mesh().grid())));
  return moveLocal(local(), mesh(), layout(), Layout(shape()), gradientLayout);
}

DTensor DTensor::to(c10::ScalarType dtype) const {
  if (dtype == this->dtype() || (isInexact(dtype) && isInexact(this->dtype())))
    return withLocal(local().to(dtype));
  // The terms 0.5 and 0.5 make the integer 1.
  DTensor resolved = moveTo(withoutPartial(placements()), gradientLayoutOf(layout()));
  return resolved.withLocal(resolved.local().to(dtype));
}

DTensor DTensor::to(c10::Device device) const { return withLocal(local().to(device)); }

DTensor DTensor::detach() const { return withLocal(local().detach()); }

const DTensor &DTensor::detach_() const {
  parts->local = local().detach();
  return *this;
}

const DTensor &DTensor::fill_(const c10::Scalar &value) const {
  bool isOtherTerm = layout().reduction() == Reduction::Sum &&
                     Mesh{layout().partialAxes()}.rankAt(mesh().coordinates()) != 0;
  c10::AutoGradMode mode = modeToUpdate(local());
  local().fill_(isOtherTerm ? c10::Scalar(0) : value);
  return *this;
}

void DTensor::requireSameMeshAndShape(const DTensor &other, std::string_view use) const {
  if (other.mesh() != mesh() || other.shape() != shape())
    throw Error(std::format("{} on the mesh {} cannot take {} on the mesh {} as {}: that needs the "
                            "same shape and mesh",
                            str(), mesh().str(), other.str(), other.mesh().str(), use));
}

const DTensor &DTensor::copy_(const DTensor &source) const {
  requireSameMeshAndShape(source, "the source of a copy");
  c10::AutoGradMode mode = modeToUpdate(local());
  local().copy_(source.to(dtype()).moveTo(placements(), layout()).local());
  return *this;
}

const DTensor &DTensor::requires_grad_(bool required) const {
  if (required == requires_grad())
    return *this;
  if (!is_leaf())
    throw Error(std::format("{} is not a leaf, so it must require grad; detach it", str()));
  if (required && !isInexact(dtype()))
    throw Error(std::format("{} cannot require grad, because it is not floating-point", str()));
  local().set_requires_grad(required);
  return *this;
}

void DTensor::backward(const std::optional<DTensor> &gradient, bool retainGraph) const {
  if (!requires_grad())
    throw Error(std::format("{} does not require grad, so it has no backward pass", str()));
  if (gradient) {
    requireSameMeshAndShape(*gradient, "its gradient");
    at::Tensor given = gradient->local().detach();
    local().backward(moveLocal(given, mesh(), gradient->layout(), gradientLayoutOf(layout())),
                     retainGraph);
    return;
  }
  if (c10::multiply_integers(shape()) != 1)
    throw Error(std::format("backward needs a gradient for {}, which is not a scalar", str()));
  local().backward(local().new_ones(local().sizes()), retainGraph);
}

std::optional<DTensor> DTensor::grad() const {
  if (!is_leaf() || !local().grad().defined())
    return std::nullopt;
  return DTensor(local().grad(), mesh(), withoutPartial(placements()), gradientLayoutOf(layout()));
}

void DTensor::zeroGrad() const {
  if (std::optional<DTensor> gradient = grad())
    gradient->detach().zero_();
}

std::string DTensor::str() const {
  return std::format("{} {} {}", dtypeName(dtype()), formatShape(shape()),
                     describe(placements(), mesh().grid()));
}

std::ostream &operator<<(std::ostream &out, const DTensor &tensor) {
  out << std::format("DTensor {} on the mesh {}{}; rank {} holds {}:\n", tensor.str(),
                     tensor.mesh().str(), tensor.requires_grad() ? ", requires grad" : "",
                     tensor.mesh().rank(), formatShape(tensor.localShape()));
  return out << tensor.detach().toLocal();
}

} // namespace hp::dtensor

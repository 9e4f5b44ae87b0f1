// A tensor that is spread over the ranks of a mesh.

#pragma once

#include "runtime/dtensor/DeviceMesh.h"
#include "runtime/dtensor/Placement.h"

#include <ATen/core/Tensor.h>

namespace hp::dtensor {

/// Whether a function that makes a DTensor compares the ranks' arguments, and makes replicas equal.
enum class Check : bool { Off, On };

/// A local tensor, a mesh and placements. Like at::Tensor it is a handle: copies are the same
/// DTensor, and const does not protect the elements. It has no arithmetic: compute on `toLocal`,
/// or call a compiled Model.
///
/// Whatever moves elements between ranks is collective. Mistakes throw hp::Error.
class DTensor {
public:
  /// Shares `local`, which has the same shape on all ranks. Differentiable; a leaf stays a leaf,
  /// unless it is a term of an average, a maximum or a minimum.
  ///
  /// With the check it is collective. All ranks throw the same message if they differ in dtype,
  /// requires_grad, shape, strides or placements. Then the first member of each replicated axis
  /// overwrites the others' `local`; one that repeats elements, as after `expand`, is copied first.
  static DTensor fromLocal(const at::Tensor &local, const DeviceMesh &mesh,
                           const Placements &placements, Check check = Check::On);
  /// With the global `shape`, shards may be uneven or empty, and strides may differ.
  static DTensor fromLocal(const at::Tensor &local, const DeviceMesh &mesh,
                           const Placements &placements, const Shape &shape,
                           Check check = Check::On);
  static DTensor fromLocal(const at::Tensor &local, const DeviceMesh &mesh, const Layout &layout,
                           Check check = Check::On);

  /// A leaf with a copy of this rank's part of `whole`, which requires grad if `whole` does. With
  /// the check it is collective, and the first member's `whole` counts.
  static DTensor distribute(const at::Tensor &whole, const DeviceMesh &mesh,
                            const Placements &placements, Check check = Check::On);
  static DTensor distribute(const at::Tensor &whole, const DeviceMesh &mesh, const Layout &layout,
                            Check check = Check::On);

  const DeviceMesh &mesh() const;
  const Placements &placements() const;
  const Layout &layout() const;
  Shape shape() const { return layout().shape(); }
  Shape localShape() const { return local().sizes().vec(); }
  c10::ScalarType dtype() const { return local().scalar_type(); }
  c10::Device device() const { return local().device(); }

  /// The local tensor, shared. Differentiable: its gradient is taken to be placed as `grad` is.
  at::Tensor toLocal() const;
  /// Says how its gradient will be placed. A replicated weight that meets other data on each rank
  /// has a partial one.
  at::Tensor toLocal(const Placements &gradient) const;
  /// By the cheapest collectives. Differentiable. Shares the local tensor if nothing changes.
  DTensor redistribute(const Placements &placements) const;
  DTensor redistribute(const Layout &layout) const;
  /// Replicates it, and then is as `toLocal`.
  at::Tensor fullTensor() const;
  at::Tensor fullTensor(const Placements &gradient) const;

  /// Partial axes are reduced first, unless both dtypes are floating-point.
  DTensor to(c10::ScalarType dtype) const;
  DTensor to(c10::Device device) const;
  DTensor detach() const;

  // NOLINTBEGIN(readability-identifier-naming): these have at::Tensor's names.
  const DTensor &detach_() const;
  /// These three act on the global tensor. On a leaf that requires grad, autograd does not see
  /// them.
  const DTensor &zero_() const { return fill_(0); }
  const DTensor &fill_(const c10::Scalar &value) const;
  /// `source` has the same mesh and shape, and any dtype and placements.
  const DTensor &copy_(const DTensor &source) const;

  bool requires_grad() const { return local().requires_grad(); }
  const DTensor &requires_grad_(bool required = true) const;
  bool is_leaf() const { return local().is_leaf(); }
  // NOLINTEND(readability-identifier-naming)

  /// Without a `gradient`, which may have any placements, the tensor must have one element.
  void backward(const std::optional<DTensor> &gradient = {}, bool retainGraph = false) const;
  /// A leaf's accumulated gradient, shared. It has the same shards, and is never partial.
  std::optional<DTensor> grad() const;
  /// Zeroes `grad` in place, if there is one.
  void zeroGrad() const;

  /// "float32 [8, 16] (dp: shard(0), tp: replicate)"
  std::string str() const;

private:
  struct Parts;
  DTensor(const at::Tensor &local, const DeviceMesh &mesh, Placements placements, Layout layout);
  const at::Tensor &local() const;
  DTensor withLocal(const at::Tensor &other) const;
  DTensor moveTo(Placements placements, Layout layout) const;
  void requireSameMeshAndShape(const DTensor &other, std::string_view use) const;

  std::shared_ptr<Parts> parts;
};

/// Prints `str`, the mesh, and this rank's elements. Not collective.
std::ostream &operator<<(std::ostream &out, const DTensor &tensor);

} // namespace hp::dtensor

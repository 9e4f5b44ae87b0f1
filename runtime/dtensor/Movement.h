// Changes the layout of a rank's local tensor, differentiably.
//
// Autograd sees only local tensors. What ties them together is one rule: the gradient of a local
// tensor under a layout L is the local tensor of the whole gradient under `gradientLayoutOf(L)`.

#pragma once

#include "runtime/dtensor/DeviceMesh.h"
#include "runtime/dtensor/Placement.h"

namespace hp::dtensor {

/// The same shards, and replicated where `layout` is partial.
Layout gradientLayoutOf(const Layout &layout);

/// The local tensor under `to`, which is `local` itself if the layouts are equivalent. Collective
/// along the axes that change, and so is its backward pass.
at::Tensor moveLocal(const at::Tensor &local, const DeviceMesh &mesh, const Layout &from,
                     const Layout &to);
/// Likewise, for a user who will give the result's gradient under `gradientLayout`.
at::Tensor moveLocal(const at::Tensor &local, const DeviceMesh &mesh, const Layout &from,
                     const Layout &to, const Layout &gradientLayout);

/// From a user's tensor to a DTensor's local one. The gradient of an average is divided among the
/// terms, and that of a maximum or a minimum among the terms that attain it.
at::Tensor enterLayout(const at::Tensor &local, const DeviceMesh &mesh, const Layout &layout);
/// The other way.
at::Tensor leaveLayout(const at::Tensor &local, const Layout &layout);

} // namespace hp::dtensor

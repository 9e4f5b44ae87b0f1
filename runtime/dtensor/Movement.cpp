#include "runtime/dtensor/Movement.h"

#include "runtime/Error.h"
#include "runtime/comm/Parts.h"
#include "runtime/comm/Redistributor.h"
#include "runtime/dtensor/Autograd.h"

#include <c10/core/GradMode.h>

#include <format>

namespace hp::dtensor {
namespace {

at::Tensor runSteps(const at::Tensor &local, const DeviceMesh &mesh, const Layout &from,
                    const Layout &to) {
  at::Tensor source = asPlainMemory(local, mesh.deviceFor(local));
  c10::Stream stream = computeStream(source.device());
  for (const Step &step : planRedistribution(from, to)) {
    at::Tensor result = source.new_empty(step.to.localShape(mesh.coordinates()));
    at::Tensor scratch = source.new_empty({step.scratchElements()});
    Redistributor redistributor = mesh.prepare(step);
    redistributor.start(source, result, scratch.data_ptr(), /*microbatch=*/0, stream);
    redistributor.wait(stream);
    source = std::move(result);
  }
  return source.to(local.device());
}

bool isRecorded(const at::Tensor &tensor) {
  return c10::GradMode::is_enabled() && tensor.requires_grad();
}

at::Tensor withGradient(const at::Tensor &tensor, TensorMap backward) {
  return applyWithGradient(tensor, std::identity(), std::move(backward));
}

int64_t termsOf(const Layout &layout) { return Mesh{layout.partialAxes()}.worldSize(); }

/// For each element, this term's share of a maximum or a minimum. Ties share equally, as in amax.
at::Tensor shareOfExtreme(const at::Tensor &term, const DeviceMesh &mesh, const Layout &layout) {
  Layout resolved = gradientLayoutOf(layout);
  at::Tensor wins = term.eq(runSteps(term, mesh, layout, resolved)).to(c10::kInt);
  at::Tensor winners = runSteps(wins, mesh, Layout(layout.dims(), layout.partialAxes()), resolved);
  return wins.to(term.scalar_type()).div(winners);
}

} // namespace

Layout gradientLayoutOf(const Layout &layout) { return {layout.dims(), {}}; }

at::Tensor moveLocal(const at::Tensor &local, const DeviceMesh &mesh, const Layout &from,
                     const Layout &to) {
  return areEquivalent(from, to) ? local : moveLocal(local, mesh, from, to, gradientLayoutOf(to));
}

at::Tensor moveLocal(const at::Tensor &local, const DeviceMesh &mesh, const Layout &from,
                     const Layout &to, const Layout &gradientLayout) {
  auto forward = [&](const at::Tensor &source) {
    return areEquivalent(from, to) ? source : runSteps(source, mesh, from, to);
  };
  if (!isRecorded(local))
    return forward(local.detach());
  return applyWithGradient(local, forward, [mesh, from, gradientLayout](const at::Tensor &given) {
    return moveLocal(given, mesh, gradientLayout, gradientLayoutOf(from));
  });
}

at::Tensor enterLayout(const at::Tensor &local, const DeviceMesh &mesh, const Layout &layout) {
  if (!isRecorded(local) || layout.reduction() == Reduction::Sum)
    return local;
  if (layout.reduction() == Reduction::Average)
    return withGradient(local, [terms = termsOf(layout)](const at::Tensor &gradient) {
      return gradient.div(terms);
    });
  // A copy, because the backward pass needs the term as it is now.
  return withGradient(local,
                      [term = local.detach().clone(), mesh, layout](const at::Tensor &gradient) {
                        return gradient.mul(shareOfExtreme(term, mesh, layout));
                      });
}

at::Tensor leaveLayout(const at::Tensor &local, const Layout &layout) {
  if (!isRecorded(local) || layout.reduction() == Reduction::Sum)
    return local;
  return withGradient(local, [layout](const at::Tensor &gradient) {
    if (layout.reduction() != Reduction::Average)
      throw Error(std::format("the gradient of one term does not tell that of a partial({}); "
                              "redistribute before toLocal, or give it the gradient's placements",
                              nameOf(layout.reduction())));
    return gradient.mul(termsOf(layout));
  });
}

} // namespace hp::dtensor

#include "runtime/executor/KernelCheck.h"

#include "runtime/Text.h"

#include <ATen/ops/arange.h>

#include <format>

namespace hp {
namespace {

/// 128 units in the last place of float32, for sums in another order; 2 of the 16-bit types, which
/// are summed in float32.
double toleranceOf(c10::ScalarType dtype) {
  switch (dtype) {
  case c10::kBFloat16:
    return 0x1p-6;
  case c10::kHalf:
    return 0x1p-9;
  case c10::kFloat:
    return 0x1p-16;
  default:
    return 0x1p-45;
  }
}

/// With 0 for what is not finite.
at::Tensor magnitudeOf(const at::Tensor &tensor) {
  return tensor.to(c10::kDouble).abs().nan_to_num(0.0, 0.0, 0.0);
}

/// It is not finite unless both are, so that no bound excuses it.
at::Tensor distanceOf(const at::Tensor &a, const at::Tensor &b) {
  return a.to(c10::kDouble).sub(b.to(c10::kDouble)).abs();
}

bool holdsAny(const at::Tensor &marks) { return marks.any().item<bool>(); }

std::string describeFirst(const at::Tensor &isWrong, const at::Tensor &actual,
                          const at::Tensor &expected) {
  const auto first = isWrong.flatten().to(c10::kInt).argmax().item<int64_t>();
  Shape position(actual.dim());
  for (int64_t dim = actual.dim(), rest = first; dim-- > 0; rest /= actual.size(dim))
    position[dim] = rest % actual.size(dim);
  auto numberIn = [&](const at::Tensor &tensor) { return tensor.flatten()[first].item<double>(); };
  return std::format("the element {} is {:.9g} instead of {:.9g}, and {} more differ",
                     formatShape(position), numberIn(actual), numberIn(expected),
                     isWrong.sum().item<int64_t>() - 1);
}

} // namespace

KernelCheck::KernelCheck(const AtenForm &form, const std::vector<at::Tensor> &operands)
    : form(form), tolerance(toleranceOf(form.coarsestDtype())), expected(form.run(operands)) {
  for (const at::Tensor &operand : operands)
    this->operands.push_back(form.apartFromResults(operand));
}

at::Tensor KernelCheck::driftOf(size_t index, int trial) const {
  // The noise follows no generator, so a check changes nothing and gives one verdict in every run.
  double phase = trial;
  auto disturb = [&](const at::Tensor &tensor) {
    if (!tensor.is_floating_point())
      return tensor;
    phase += 0.37;
    const at::Tensor count = at::arange(tensor.numel(), tensor.options().dtype(c10::kDouble));
    const at::Tensor noise = count.add(phase).square().sin().view(tensor.sizes());
    return tensor.to(c10::kDouble).mul(noise.mul(tolerance / 2).add(1)).to(tensor.scalar_type());
  };
  return magnitudeOf(distanceOf(form.run(operands, disturb)[index], expected[index]));
}

at::Tensor KernelCheck::suspectsIn(const at::Tensor &result, size_t index) const {
  const at::Tensor &wanted = expected[index];
  at::Tensor agrees = result.eq(wanted);
  if (result.is_floating_point() && result.numel() != 0) {
    const at::Tensor size = magnitudeOf(wanted);
    // The bound of 1 keeps the huge numbers of a mask from excusing all others.
    const at::Tensor allowed = size.add(size.max().clamp_max(1)).mul(tolerance);
    agrees = agrees.logical_or(result.isnan().logical_and(wanted.isnan()))
                 .logical_or(distanceOf(result, wanted).lt(allowed));
  }
  return agrees.logical_not();
}

at::Tensor KernelCheck::faultsIn(const at::Tensor &result, size_t index) const {
  constexpr int kTrials = 4;
  constexpr double kMargin = 4;
  const at::Tensor error = distanceOf(result, expected[index]), size = magnitudeOf(expected[index]);
  at::Tensor isWrong = suspectsIn(result, index);
  for (int trial = 0; trial < kTrials && holdsAny(isWrong); ++trial) {
    const at::Tensor isNoLarger = size.le(size.mul(isWrong).max());
    const at::Tensor allowed = driftOf(index, trial).mul(isNoLarger).max().mul(kMargin);
    isWrong = isWrong.logical_and(error.lt(allowed).logical_not());
  }
  return isWrong;
}

std::optional<std::string> KernelCheck::flawOf(const std::vector<at::Tensor> &results) const {
  // The usual case waits only once, which matters where ranks share a GPU.
  at::Tensor isSuspect = suspectsIn(results.front(), 0).any();
  for (size_t i = 1; i < results.size(); ++i)
    isSuspect = isSuspect.logical_or(suspectsIn(results[i], i).any());
  if (!holdsAny(isSuspect))
    return std::nullopt;
  for (size_t i = 0; i < results.size(); ++i)
    if (const at::Tensor isWrong = faultsIn(results[i], i); holdsAny(isWrong))
      return std::format("in result {}, {}, {}", i, describe(results[i]),
                         describeFirst(isWrong, results[i], expected[i]));
  return std::nullopt;
}

} // namespace hp

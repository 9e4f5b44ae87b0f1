#include "runtime/executor/FusedCall.h"

#include "runtime/Error.h"
#include "runtime/executor/KernelCheck.h"

#include <algorithm>
#include <format>

namespace hp {
namespace {

bool describes(const plan::KernelParameterT &parameter, const at::Tensor &tensor) {
  if (tensor.scalar_type() != toScalarType(parameter.dtype) ||
      !tensor.sizes().equals(parameter.shape))
    return false;
  for (int64_t dim = 0; dim < tensor.dim() && tensor.numel() != 0; ++dim)
    if (tensor.size(dim) > 1 && tensor.stride(dim) != parameter.strides[dim])
      return false;
  return true;
}

} // namespace

FusedCall::FusedCall(const plan::FusedT &table, const Values &values, KernelLibrary &library,
                     KernelUse use, KernelReport &report)
    : form(table, values), isChecked(use == KernelUse::Check), report(report) {
  for (uint32_t operand : table.operands)
    operands.push_back(values[operand]);
  for (uint32_t result : table.results)
    hasWork = results.emplace_back(values[result]).numel() != 0 || hasWork;
  ++report.groups;
  if (!hasWork || use == KernelUse::Avoid)
    return;
  try {
    chooseKernel(table, values.stage().plan().tables(), library);
  } catch (const Error &obstacle) {
    if (report.fallbacks++ == 0)
      report.cause = obstacle.what();
  }
}

void FusedCall::chooseKernel(const plan::FusedT &table, const plan::PlanT &root,
                             KernelLibrary &library) {
  std::vector<at::Tensor> tensors = operands;
  tensors.insert(tensors.end(), results.begin(), results.end());
  const auto fitting = std::ranges::find_if(table.kernels, [&](uint32_t index) {
    return std::ranges::equal(
        root.kernels[index]->parameters, tensors,
        [](const auto &parameter, const at::Tensor &each) { return describes(*parameter, each); });
  });
  if (fitting == table.kernels.end())
    throw Error("the plan has no kernel for their shapes and layouts");
  launch = &library.load(*fitting);
  kernel = root.kernels[*fitting].get();
}

void FusedCall::run() {
  if (!hasWork)
    return;
  if (launch)
    return isChecked ? runChecked() : runKernel();
  const std::vector<at::Tensor> computed = form.run(operands);
  for (size_t i = 0; i < results.size(); ++i)
    results[i].copy_(computed[i]);
}

void FusedCall::runKernel() {
  // In each run, because frames move.
  addresses.clear();
  for (const std::vector<at::Tensor> *tensors : {&operands, &results})
    for (const at::Tensor &tensor : *tensors)
      addresses.push_back(tensor.data_ptr());
  (*launch)(addresses);
}

void FusedCall::runChecked() {
  const KernelCheck check(form, operands);
  runKernel();
  if (std::optional<std::string> flaw = check.flawOf(results))
    throw Error(std::format("the kernel '{}' disagrees with its ATen form: {}; run with "
                            "--no-kernels, or compile with --no-fuse",
                            kernel->name, *flaw));
  ++report.checks;
}

} // namespace hp

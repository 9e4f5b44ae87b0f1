// Compares one run of a kernel with its ATen form. docs/running.md gives the rule.

#pragma once

#include "runtime/executor/AtenForm.h"

namespace hp {

class KernelCheck {
public:
  /// Before the kernel runs, because its results may overwrite its operands.
  KernelCheck(const AtenForm &form, const std::vector<at::Tensor> &operands);

  /// Says how the kernel's results differ by more than rounding, if they do. It waits for a GPU.
  std::optional<std::string> flawOf(const std::vector<at::Tensor> &results) const;

private:
  /// Marks the elements that are beyond the tolerance.
  at::Tensor suspectsIn(const at::Tensor &result, size_t index) const;
  /// Those of them that cancellation does not explain either.
  at::Tensor faultsIn(const at::Tensor &result, size_t index) const;
  /// How far each element of a result moves if all that it is computed from is rounded otherwise.
  at::Tensor driftOf(size_t index, int trial) const;

  const AtenForm &form;
  double tolerance;
  std::vector<at::Tensor> operands, expected;
};

} // namespace hp

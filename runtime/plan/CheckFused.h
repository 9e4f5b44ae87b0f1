// Checks the tables of generated kernels and of the instructions that run them. What the code does
// cannot be checked. Both functions throw std::invalid_argument with the flaw.

#pragma once

#include "runtime/plan/LoadedPlan.h"

namespace hp {

void checkKernel(const plan::KernelT &kernel, plan::Target target);
/// The homes of the stage's values must have been checked.
void checkGroup(const plan::FusedT &group, const LoadedStage &stage);

} // namespace hp

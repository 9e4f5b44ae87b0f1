// Which ops a plan may call, and with what.

#pragma once

#include "runtime/plan/Schema.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace hp {

/// "aten.add.Tensor" is the overload "Tensor" of "aten::add". Throws hp::Error if there is none.
c10::OperatorHandle findOp(const std::string &target);

c10::TypePtr withoutOptional(const c10::TypePtr &type);

/// Throws hp::Error, with the model's line, unless each call is of a pure function of tensors that
/// this runtime has, and fits its schema. Kernels check shapes and dtypes themselves, when they
/// run. `root` must have passed checkPlan.
void checkCalls(const plan::PlanT &root);

} // namespace hp

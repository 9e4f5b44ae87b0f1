// The plain loops that define the mHC kernels. They compute in float64 whatever the operands are,
// on one thread. `Real` is float or double.

#pragma once

#include "kernels/mhc/Boundary.h"

namespace hp::kernels::mhc::reference {

template <typename Real>
void run(const Forward<Real> &call);
template <typename Real>
void run(const Backward<Real> &call);
template <typename Real>
void run(const Collapse<Real> &call);
template <typename Real>
void run(const CollapseBackward<Real> &call);

} // namespace hp::kernels::mhc::reference

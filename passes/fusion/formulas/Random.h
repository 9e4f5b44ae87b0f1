// The random numbers of kernels/Philox.h, bit for bit.

#pragma once

#include "passes/fusion/formulas/Term.h"

namespace hp::formulas {

/// `RandomStream{seed, step, op}.at(index)`. The terms are i64. All lanes that are used share their
/// seed and step, and the first lane is one of them.
Term randomAt(Term seed, Term step, uint32_t op, Term index);

} // namespace hp::formulas

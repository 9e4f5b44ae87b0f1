// Elementary functions of float32, as polynomials without branches or calls.
//
// Each is within 2 ulp, and gives what libm gives for NaN, infinities, zeros and subnormals.

#pragma once

#include "passes/fusion/formulas/Term.h"

namespace hp::formulas {

Term exp(Term x);
Term log(Term x);
Term log1p(Term x);
Term tanh(Term x);
Term erf(Term x);

} // namespace hp::formulas

// The coefficients are minimax fits of the function's relative error, rounded to float32 one by
// one.

#include "passes/fusion/formulas/Elementary.h"

#include <numbers>

namespace hp::formulas {

/// The first part has so few bits that its product with any exponent is exact.
static constexpr double kLn2High = 0.693359375, kLn2Low = std::numbers::ln2 - kLn2High;

/// The constant coefficient comes first.
static Term polynomial(Term x, llvm::ArrayRef<double> coefficients) {
  Term sum = x.like(coefficients.back());
  for (double coefficient : llvm::reverse(coefficients.drop_back()))
    sum = fma(sum, x, x.like(coefficient));
  return sum;
}

/// x = n ln 2 + r, so exp(x) = 2^n exp(r).
Term exp(Term x) {
  // Beyond these the result is 0 or infinite. A NaN passes.
  x = minimum(x.like(89), maximum(x.like(-104), x));
  // The sum is rounded to an integer, which its low bits then hold.
  const Term shift = x.like(0x1.8p23), shifted = fma(x, x.like(std::numbers::log2e), shift);
  const Term n = shifted - shift;
  const Term r = fma(n, x.like(-kLn2Low), fma(n, x.like(-kLn2High), x));
  const Term near =
      polynomial(r, {1, 1, 0.49999994, 0.166665211, 0.0416682661, 0.0083686756, 0.0013820742});
  // 2^n is no float at either end, but its two halves are. The shifts drop all bits but n's.
  const Term bits = shifted.reinterpreted(), half = bits >> 1;
  return near * ((half + 127) << 23).reinterpreted() * ((bits - half + 127) << 23).reinterpreted();
}

/// x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). `extra` is a small term to add.
static Term logPlus(Term x, Term extra) {
  constexpr int kRootOfHalfBits = 0x3F3504F3;
  const Term isSubnormal = x < 0x1p-126;
  const Term bits = where(isSubnormal, x * 0x1p23, x).reinterpreted() - kRootOfHalfBits;
  const Term n = (bits >> 23).toFloat() - where(isSubnormal, x.like(23), x.like(0));
  const Term f = ((bits & 0x7FFFFF) + kRootOfHalfBits).reinterpreted() - 1;
  const Term bend =
      polynomial(f, {-0.499999881, 0.333333254, -0.250016004, 0.200020015, -0.166087538,
                     0.141811505, -0.132447615, 0.129092023, -0.0762357861});
  const Term small = fma(bend * f, f, fma(n, x.like(kLn2Low), extra));
  const Term ordinary = where(x < kInfinity, fma(n, x.like(kLn2High), f + small), x);
  return where(x > 0, ordinary, where(x == 0, x.like(-kInfinity), x.like(kNan)));
}

Term log(Term x) { return logPlus(x, x.like(0)); }

Term log1p(Term x) {
  const Term sum = 1 + x, lost = x - (sum - 1);
  return where(sum == 1, x, logPlus(sum, lost / sum));
}

Term tanh(Term x) {
  const Term size = abs(x), square = x * x;
  const Term bend =
      polynomial(square, {-0.333332807, 0.133314133, -0.0537375808, 0.0206327792, -0.0056985002});
  const Term near = fma(bend * square, size, size), far = 1 - 2 / (exp(size + size) + 1);
  return copysign(where(size < 0.625, near, far), x);
}

Term erf(Term x) {
  // From 4 on, the result rounds to 1.
  const Term size = minimum(x.like(4), abs(x));
  const Term excess = polynomial(x * x, {0.128379166, -0.37612626, 0.112835787, -0.0268533472,
                                         0.0051871622, -0.00079978531, 7.80690316e-05});
  const Term logOfRest = polynomial(size - 1, {-1.84960556, -2.63895988, -0.843218029,
                                               -0.0410474166, 0.00904667377, -0.00115710869});
  return copysign(where(size < 1, fma(excess, size, size), 1 - exp(logOfRest)), x);
}

} // namespace hp::formulas

// Where the order of operations decides what an infinity or an overflow gives, it is ATen's.

#include "passes/fusion/formulas/Table.h"

#include "passes/fusion/formulas/Elementary.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

#include <numbers>

using namespace mlir;

namespace hp::formulas {

static double numberOf(const Formula &formula, StringRef name) {
  auto number = formula.arguments.getAs<FloatAttr>(name);
  return number ? number.getValueAsDouble() : kNan;
}

/// With another alpha, ATen's kernels round a bfloat16 product in some loops and not in others.
static bool hasPlainAlpha(const Formula &formula) {
  return !formula.promoted.isBF16() || std::abs(numberOf(formula, "alpha")) == 1;
}

static bool hasKnownExponent(const Formula &formula) {
  return llvm::is_contained({-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0},
                            numberOf(formula, "exponent"));
}

static Term power(const Arguments &a) {
  const double exponent = numberOf(a.formula, "exponent");
  const Term x = a[0];
  if (exponent == 0)
    return x.like(1);
  const double size = std::abs(exponent);
  Term product = size == 0.5 ? sqrt(x) : size == 1 ? x : roundedTo(a.formula.promoted, x * x);
  if (size == 3)
    product = product * x;
  return exponent < 0 ? 1 / product : product;
}

static Term clamp(Term x, Term low, Term high) {
  const Term raised = low ? maximum(low, x) : x;
  return high ? minimum(high, raised) : raised;
}

static Term sigmoid(Term x) { return 1 / (1 + exp(-x)); }

static Term siluBackward(const Arguments &a) {
  const Term gate = sigmoid(a[1]);
  return a[0] * gate * fma(a[1], 1 - gate, gate.like(1));
}

static Term softplusBackward(const Arguments &a) {
  const Term scaled = a[1] * a[2], grown = exp(scaled);
  return where(scaled > a[3], a[0], a[0] * grown / (grown + 1));
}

static bool approximates(const Formula &formula, StringRef how) {
  auto approximate = formula.arguments.getAs<StringAttr>("approximate");
  return approximate && approximate == how;
}

static bool isKnownGelu(const Formula &formula) {
  return approximates(formula, "none") || approximates(formula, "tanh");
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which takes less work. Here 2u = kGeluSlope x + kGeluBend x^3.
static constexpr double kRootOfHalf = std::numbers::sqrt2 / 2;
static constexpr double kGeluSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
static constexpr double kGeluBend = 0.044715 * kGeluSlope;

static Term inverseGeluGate(Term x) {
  return 1 + exp(x * fma(x * x, x.like(-kGeluBend), x.like(-kGeluSlope)));
}

static Term gelu(const Arguments &a) {
  const Term x = a[0];
  if (approximates(a.formula, "tanh"))
    return x / inverseGeluGate(x);
  return x * 0.5 * (1 + erf(x * kRootOfHalf));
}

static Term geluBackward(const Arguments &a) {
  const Term x = a[1];
  if (approximates(a.formula, "tanh")) {
    const Term gate = 1 / inverseGeluGate(x);
    const Term slope = fma(x * x, x.like(3 * kGeluBend), x.like(kGeluSlope));
    return a[0] * fma(x * gate * (1 - gate), slope, gate);
  }
  const Term density = exp(x * x * -0.5) * (kRootOfHalf * std::numbers::inv_sqrtpi);
  return a[0] * fma(x, density, 0.5 * (1 + erf(x * kRootOfHalf)));
}

template <class Op>
static Term toWhole(const Arguments &a) {
  return a[0].emit<Op>(a[0].value);
}

static Term sign(Term x) {
  const Type type = x.scalarType();
  return (x > 0).to(type) - (x < 0).to(type);
}

#define HP_IS(expression) [](const Arguments &a) { return expression; }

using enum Domain;

static const Row kFormulaRows[] = {
    // Casts and fills. The exporter spells each in one way, as it does arithmetic with a number.
    {"_to_copy", "self", Choice, HP_IS(a[0])},
    {"full", "fill_value", Choice, HP_IS(a[0])},

    // Arithmetic.
    {"add.Tensor", "self +other alpha=1", Number, HP_IS(fma(a[1], a[2], a[0])), hasPlainAlpha},
    {"sub.Tensor", "self +other alpha=1", Number, HP_IS(fma(a[1], -a[2], a[0])), hasPlainAlpha},
    {"rsub.Tensor rsub.Scalar", "self +other alpha=1", Number, HP_IS(fma(a[0], -a[2], a[1])),
     hasPlainAlpha},
    {"mul.Tensor", "self *other", Number, HP_IS(a[0] * a[1])},
    {"div.Tensor", "self *other", Real, HP_IS(a[0] / a[1])},
    {"neg", "self", Number, HP_IS(-a[0])},
    {"abs", "self", Number, HP_IS(abs(a[0]))},
    {"sgn sign", "self", Number, HP_IS(sign(a[0]))},
    {"floor", "self", Real, toWhole<math::FloorOp>},
    {"ceil", "self", Real, toWhole<math::CeilOp>},
    {"trunc", "self", Real, toWhole<math::TruncOp>},
    {"round", "self", Real, toWhole<math::RoundEvenOp>},

    // Comparisons and logic.
    {"eq.Tensor eq.Scalar", "self other", Comparison, HP_IS(a[0] == a[1])},
    {"ne.Tensor ne.Scalar", "self other", Comparison, HP_IS(a[0] != a[1])},
    {"lt.Tensor lt.Scalar", "self other", Comparison, HP_IS(a[0] < a[1])},
    {"le.Tensor le.Scalar", "self other", Comparison, HP_IS(a[0] <= a[1])},
    {"gt.Tensor gt.Scalar", "self other", Comparison, HP_IS(a[0] > a[1])},
    {"ge.Tensor ge.Scalar", "self other", Comparison, HP_IS(a[0] >= a[1])},
    {"isnan", "self", Comparison, HP_IS(isNan(a[0]))},
    {"isinf", "self", Comparison, HP_IS(abs(a[0].toFloat()) == kInfinity)},
    {"logical_not", "self", Logic, HP_IS(~a[0])},
    {"logical_and", "self other", Logic, HP_IS(a[0] & a[1])},
    {"logical_or", "self other", Logic, HP_IS(a[0] | a[1])},
    {"logical_xor", "self other", Logic, HP_IS(a[0] ^ a[1])},
    {"bitwise_not", "self", Bits, HP_IS(~a[0])},
    {"bitwise_and.Tensor bitwise_and.Scalar", "self other", Bits, HP_IS(a[0] & a[1])},
    {"bitwise_or.Tensor bitwise_or.Scalar", "self other", Bits, HP_IS(a[0] | a[1])},
    {"bitwise_xor.Tensor bitwise_xor.Scalar", "self other", Bits, HP_IS(a[0] ^ a[1])},

    // Choices.
    {"where.self", "?condition self other", Choice, HP_IS(where(a[0], a[1], a[2]))},
    {"masked_fill.Scalar", "?mask value self", Choice, HP_IS(where(a[0], a[1], a[2]))},
    {"maximum", "self other", Choice, HP_IS(maximum(a[0], a[1]))},
    {"minimum", "self other", Choice, HP_IS(minimum(a[0], a[1]))},
    {"clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", "self -min -max",
     Choice, HP_IS(clamp(a[0], a[1], a[2]))},

    // Elementary functions.
    {"pow.Tensor_Scalar", "self @exponent", Real, power, hasKnownExponent},
    {"reciprocal", "self", Real, HP_IS(1 / a[0])},
    {"sqrt", "self", Real, HP_IS(sqrt(a[0]))},
    {"rsqrt", "self", Real, HP_IS(1 / sqrt(a[0]))},
    {"exp", "self", Real, HP_IS(exp(a[0]))},
    {"log", "self", Real, HP_IS(log(a[0]))},
    {"log1p", "self", Real, HP_IS(log1p(a[0]))},
    {"erf", "self", Real, HP_IS(erf(a[0]))},

    // Activations, each with its derivative.
    {"relu", "self", Choice, HP_IS(maximum(a[0].like(0), a[0]))},
    {"threshold_backward", "grad_output self !threshold", Choice,
     HP_IS(where(a[1] <= a[2], a[0].like(0), a[0]))},
    {"leaky_relu", "self *negative_slope", Real, HP_IS(where(a[0] > 0, a[0], a[0] * a[1]))},
    {"leaky_relu_backward", "grad_output self *negative_slope", Real,
     HP_IS(where(a[1] > 0, a[0], a[0] * a[2]))},
    {"tanh", "self", Real, HP_IS(tanh(a[0]))},
    {"tanh_backward", "grad_output output", Real, HP_IS(a[0] * fma(-a[1], a[1], a[1].like(1)))},
    {"sigmoid", "self", Real, HP_IS(sigmoid(a[0]))},
    {"sigmoid_backward", "grad_output output", Real, HP_IS(a[0] * (1 - a[1]) * a[1])},
    {"silu", "self", Real, HP_IS(a[0] / (1 + exp(-a[0])))},
    {"silu_backward", "grad_output self", Real, siluBackward},
    {"gelu", "self @approximate", Real, gelu, isKnownGelu},
    {"gelu_backward", "grad_output self @approximate", Real, geluBackward, isKnownGelu},
    {"softplus", "self *beta *threshold", Real,
     HP_IS(where(a[0] * a[1] > a[2], a[0], log1p(exp(a[0] * a[1])) / a[1]))},
    {"softplus_backward", "grad_output self *beta *threshold", Real, softplusBackward},
};

#undef HP_IS

const Row *rowOf(StringRef target) {
  static const llvm::StringMap<const Row *> kRows = [] {
    llvm::StringMap<const Row *> rows;
    for (const Row &row : kFormulaRows)
      for (StringRef name : llvm::split(row.targets, ' '))
        rows[("aten." + name + (name.contains('.') ? "" : ".default")).str()] = &row;
    return rows;
  }();
  return kRows.lookup(target);
}

} // namespace hp::formulas

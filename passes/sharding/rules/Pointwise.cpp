// Ops that work element by element. They differ only in what they are linear in.

#include "passes/sharding/rules/Table.h"

#include <algorithm>

namespace hp::rules {

void pointwise(RuleBuilder &b) {
  const Shape &shape = b.resultShape();
  TensorFactors dims = b.splittable(shape);
  for (size_t i = 0; i < b.call.operands.size(); ++i)
    b.broadcast(i, dims);
  for (size_t i = 0; i < b.call.results.size(); ++i)
    b.result(i, dims);

  // Nothing would tell a rank its share of a dimension that no operand has.
  require(!b.call.operands.empty());
  for (size_t back = 1; back <= shape.size(); ++back)
    require(std::ranges::any_of(b.call.operands, [&](const TensorInfo &operand) {
      const Shape &own = operand.shape;
      return back <= own.size() && own[own.size() - back] == shape[shape.size() - back];
    }));
}

namespace {

void divisionWithMode(RuleBuilder &b) {
  pointwise(b);
  if (!b.has("rounding_mode"))
    b.linearIn("self");
}

constexpr Row kPointwiseRows[] = {
    {"add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar", pointwise,
     "self other"},
    {"mul.Tensor mul.Scalar", pointwise, "self | other"},
    {"div.Tensor div.Scalar true_divide.Tensor neg positive clone _to_copy deg2rad rad2deg "
     "conj_physical _conj_physical _conj",
     pointwise, "self"},
    {"div.Tensor_mode div.Scalar_mode", divisionWithMode},
    {"addcmul", pointwise, "self tensor1 | self tensor2"},
    {"addcdiv", pointwise, "self tensor1"},
    {"lerp.Scalar lerp.Tensor", pointwise, "self end"},
    {"where.self", pointwise, "self other"},
    {"masked_fill.Scalar masked_fill.Tensor", pointwise, "self value"},
    {"complex", pointwise, "real imag"},

    // Derivatives.
    {"elu_backward gelu_backward hardsigmoid_backward hardswish_backward hardtanh_backward "
     "leaky_relu_backward log_sigmoid_backward logit_backward mish_backward "
     "native_dropout_backward sigmoid_backward silu_backward softplus_backward "
     "softshrink_backward tanh_backward threshold_backward _prelu_kernel_backward",
     pointwise, "grad_output"},
    {"hardshrink_backward", pointwise, "grad_out"},

    // Activations.
    {"celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward logit "
     "mish relu relu6 selu sigmoid silu softplus softshrink threshold _prelu_kernel",
     pointwise},

    // Comparisons and logic.
    {"eq.Scalar eq.Tensor ge.Scalar ge.Tensor gt.Scalar gt.Tensor le.Scalar le.Tensor lt.Scalar "
     "lt.Tensor ne.Scalar ne.Tensor isfinite isinf isnan isneginf isposinf signbit logical_and "
     "logical_not logical_or logical_xor",
     pointwise},
    {"clamp clamp.Tensor clamp_max clamp_max.Tensor clamp_min clamp_min.Tensor clip clip.Tensor "
     "fmax fmin max.other maximum min.other minimum heaviside nan_to_num",
     pointwise},

    // Bits.
    {"__lshift__.Scalar __lshift__.Tensor __rshift__.Scalar __rshift__.Tensor __xor__.Scalar "
     "__xor__.Tensor bitwise_not bitwise_and.Scalar bitwise_and.Scalar_Tensor bitwise_and.Tensor "
     "bitwise_or.Scalar bitwise_or.Scalar_Tensor bitwise_or.Tensor bitwise_xor.Scalar "
     "bitwise_xor.Scalar_Tensor bitwise_xor.Tensor bitwise_left_shift.Scalar_Tensor "
     "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor "
     "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar",
     pointwise},

    // Signs, rounding and remainders.
    {"abs angle ceil copysign.Scalar copysign.Tensor floor floor_divide fmod.Scalar fmod.Tensor "
     "frac frexp.Tensor gcd lcm ldexp.Tensor nextafter remainder.Scalar remainder.Scalar_Tensor "
     "remainder.Tensor round round.decimals sgn sign trunc",
     pointwise},

    // Elementary functions.
    {"acos acosh asin asinh atan atan2 atanh cos cosh sin sinc sinh tan tanh exp exp2 expm1 hypot "
     "log log10 log1p log2 logaddexp logaddexp2 polar reciprocal rsqrt sqrt square pow.Scalar "
     "pow.Tensor_Scalar pow.Tensor_Tensor float_power.Scalar float_power.Tensor_Scalar "
     "float_power.Tensor_Tensor xlogy.Scalar_Other xlogy.Scalar_Self xlogy.Tensor",
     pointwise},

    // Special functions.
    {"digamma erf erfc erfinv i0 igamma igammac lgamma mvlgamma polygamma special_airy_ai "
     "special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_entr "
     "special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_modified_bessel_i0 "
     "special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 "
     "special_ndtri special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 "
     "special_spherical_bessel_j0 special_xlog1py special_xlog1py.other_scalar "
     "special_xlog1py.self_scalar special_zeta special_zeta.other_scalar special_zeta.self_scalar",
     pointwise},

    // Orthogonal polynomials.
    {"special_chebyshev_polynomial_t special_chebyshev_polynomial_t.n_scalar "
     "special_chebyshev_polynomial_t.x_scalar special_chebyshev_polynomial_u "
     "special_chebyshev_polynomial_u.n_scalar special_chebyshev_polynomial_u.x_scalar "
     "special_chebyshev_polynomial_v special_chebyshev_polynomial_v.n_scalar "
     "special_chebyshev_polynomial_v.x_scalar special_chebyshev_polynomial_w "
     "special_chebyshev_polynomial_w.n_scalar special_chebyshev_polynomial_w.x_scalar "
     "special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_t.n_scalar "
     "special_shifted_chebyshev_polynomial_t.x_scalar special_shifted_chebyshev_polynomial_u "
     "special_shifted_chebyshev_polynomial_u.n_scalar "
     "special_shifted_chebyshev_polynomial_u.x_scalar special_shifted_chebyshev_polynomial_v "
     "special_shifted_chebyshev_polynomial_v.n_scalar "
     "special_shifted_chebyshev_polynomial_v.x_scalar special_shifted_chebyshev_polynomial_w "
     "special_shifted_chebyshev_polynomial_w.n_scalar "
     "special_shifted_chebyshev_polynomial_w.x_scalar special_hermite_polynomial_h "
     "special_hermite_polynomial_h.n_scalar special_hermite_polynomial_h.x_scalar "
     "special_hermite_polynomial_he special_hermite_polynomial_he.n_scalar "
     "special_hermite_polynomial_he.x_scalar special_laguerre_polynomial_l "
     "special_laguerre_polynomial_l.n_scalar special_laguerre_polynomial_l.x_scalar "
     "special_legendre_polynomial_p special_legendre_polynomial_p.n_scalar "
     "special_legendre_polynomial_p.x_scalar",
     pointwise},
};

} // namespace

std::span<const Row> pointwiseRules() { return kPointwiseRows; }

} // namespace hp::rules

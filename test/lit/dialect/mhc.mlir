// RUN: hp-opt %s --split-input-file --verify-diagnostics

// The gain may be as narrow as the streams, and any gradient may be absent.
func.func @mixed_precision(%y: tensor<2x8xbf16>, %x: tensor<2x4x8xbf16>, %pre: tensor<2x4xf32>, %mix: tensor<2x4x4xf32>, %phi: tensor<24x32xf32>, %alpha: tensor<3xf32>, %bias: tensor<24xf32>, %gain: tensor<8xbf16>) {
  %0:8 = hp.aten "hyperplan.mhc_boundary.default"(y = %y, x = %x, pre = %pre, post = %pre, mix = %mix, phi = %phi, alpha = %alpha, bias = %bias, gain = %gain, hc_eps = 1.0e-6, norm_eps = 1.0e-6)
      : (tensor<2x8xbf16>, tensor<2x4x8xbf16>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4x4xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>, tensor<8xbf16>)
      -> (tensor<2x4x8xbf16>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4x4xf32>, tensor<2x8xbf16>, tensor<2x24xf32>, tensor<2xf32>, tensor<2xf32>)
  %1:9 = hp.aten "hyperplan.mhc_boundary_backward.default"(grad_new_x = none, grad_next_pre = none, grad_next_post = none, grad_next_mix = none, grad_block_input = %y, y = %y, x = %x, pre = %pre, post = %pre, mix = %mix, phi = %phi, alpha = %alpha, bias = %bias, gain = %gain, new_x = %0#0, block_input = %0#4, projection = %0#5, inv_rms = %0#6, rstd = %0#7, hc_eps = 1.0e-6)
      : (tensor<2x8xbf16>, tensor<2x8xbf16>, tensor<2x4x8xbf16>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4x4xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>, tensor<8xbf16>, tensor<2x4x8xbf16>, tensor<2x8xbf16>, tensor<2x24xf32>, tensor<2xf32>, tensor<2xf32>)
      -> (tensor<2x8xbf16>, tensor<2x4x8xbf16>, tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4x4xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>, tensor<8xbf16>)
  return
}

// -----

func.func @narrow_coefficients(%y: tensor<8xbf16>, %x: tensor<4x8xbf16>, %pre: tensor<4xf32>, %mix: tensor<4x4xbf16>, %phi: tensor<24x32xf32>, %alpha: tensor<3xf32>, %bias: tensor<24xf32>) {
  // expected-error@+1 {{needs 'mix' to be 'tensor<4x4xf32>', not 'tensor<4x4xbf16>'}}
  hp.aten "hyperplan.mhc_boundary.default"(y = %y, x = %x, pre = %pre, post = %pre, mix = %mix, phi = %phi, alpha = %alpha, bias = %bias, gain = %y)
      : (tensor<8xbf16>, tensor<4x8xbf16>, tensor<4xf32>, tensor<4xf32>, tensor<4x4xbf16>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>, tensor<8xbf16>) -> ()
  return
}

// -----

func.func @missing_operand(%x: tensor<4x8xf32>) {
  // expected-error@+1 {{hyperplan.mhc_collapse.default needs a tensor for 'phi'}}
  hp.aten "hyperplan.mhc_collapse.default"(x = %x, phi = none) : (tensor<4x8xf32>) -> ()
  return
}

// -----

func.func @three_streams(%x: tensor<3x8xf32>) {
  // expected-error@+1 {{needs 'x' to be [..., 4, H] of bf16, f32 or f64, not 'tensor<3x8xf32>'}}
  hp.aten "hyperplan.mhc_collapse.default"(x = %x, phi = %x, alpha = %x, bias = %x)
      : (tensor<3x8xf32>, tensor<3x8xf32>, tensor<3x8xf32>, tensor<3x8xf32>) -> ()
  return
}

// -----

func.func @no_cache(%x: tensor<4x8xf32>, %phi: tensor<24x32xf32>, %alpha: tensor<3xf32>, %bias: tensor<24xf32>) {
  // expected-error@+1 {{has 5 results, not 3}}
  %0:3 = hp.aten "hyperplan.mhc_collapse.default"(x = %x, phi = %phi, alpha = %alpha, bias = %bias)
      : (tensor<4x8xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>)
      -> (tensor<4xf32>, tensor<4x4xf32>, tensor<8xf32>)
  return
}

// -----

func.func @wrong_cache(%x: tensor<4x8xf32>, %phi: tensor<24x32xf32>, %alpha: tensor<3xf32>, %bias: tensor<24xf32>) {
  // expected-error@+1 {{needs 'projection' to be 'tensor<24xf32>', not 'tensor<16xf32>'}}
  %0:5 = hp.aten "hyperplan.mhc_collapse.default"(x = %x, phi = %phi, alpha = %alpha, bias = %bias)
      : (tensor<4x8xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>)
      -> (tensor<4xf32>, tensor<4x4xf32>, tensor<8xf32>, tensor<16xf32>, tensor<f32>)
  return
}

// -----

func.func @no_epsilon(%x: tensor<4x8xf32>, %phi: tensor<24x32xf32>, %alpha: tensor<3xf32>, %bias: tensor<24xf32>) {
  // expected-error@+1 {{needs a float for 'norm_eps'}}
  %0:5 = hp.aten "hyperplan.mhc_collapse.default"(x = %x, phi = %phi, alpha = %alpha, bias = %bias, hc_eps = 0.0)
      : (tensor<4x8xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>)
      -> (tensor<4xf32>, tensor<4x4xf32>, tensor<8xf32>, tensor<24xf32>, tensor<f32>)
  return
}

// -----

func.func @no_rounds(%x: tensor<4x8xf32>, %phi: tensor<24x32xf32>, %alpha: tensor<3xf32>, %bias: tensor<24xf32>) {
  // expected-error@+1 {{needs a positive integer for 'rounds'}}
  %0:5 = hp.aten "hyperplan.mhc_collapse.default"(x = %x, phi = %phi, alpha = %alpha, bias = %bias, hc_eps = 0.0, norm_eps = 0.0, rounds = 0)
      : (tensor<4x8xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>)
      -> (tensor<4xf32>, tensor<4x4xf32>, tensor<8xf32>, tensor<24xf32>, tensor<f32>)
  return
}

// -----

func.func @wrong_gradient(%x: tensor<4x8xf32>, %phi: tensor<24x32xf32>, %alpha: tensor<3xf32>, %bias: tensor<24xf32>, %inv_rms: tensor<f32>) {
  // expected-error@+1 {{needs 'grad_post' to be 'tensor<4xf32>', not 'tensor<3xf32>'}}
  hp.aten "hyperplan.mhc_collapse_backward.default"(grad_post = %alpha, x = %x, phi = %phi, alpha = %alpha, bias = %bias, projection = %bias, inv_rms = %inv_rms)
      : (tensor<3xf32>, tensor<4x8xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>, tensor<24xf32>, tensor<f32>) -> ()
  return
}

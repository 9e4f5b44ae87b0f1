// RUN: hp-opt %s --hp-apply-mesh=mesh=dp=2,cp=2,tp=2 --hp-propagate-placements=strict | FileCheck %s

// Every axis splits the tokens. The projection stays whole, and its gradient is a pending sum.
// CHECK: hp.parameter ["phi"] : tensor<24x32xf32>
// CHECK: "hyperplan.mhc_collapse.default"{{.*}} -> (tensor<4x6x4xf32, #hp.placement<[dp(2) * tp(2), 3 * cp(2), 4]>>,
// CHECK: "hyperplan.mhc_collapse_backward.default"{{.*}} tensor<24x32xf32, #hp.placement<[24, 32], sum [cp(2), dp(2), tp(2)]>>,
func.func @step() {
  %phi = hp.parameter ["phi"] : tensor<24x32xf32>
  %alpha = hp.parameter ["alpha"] : tensor<3xf32>
  %bias = hp.parameter ["bias"] : tensor<24xf32>
  %x = hp.input "x" : tensor<4x6x4x8xf32>
  %0:5 = hp.aten "hyperplan.mhc_collapse.default"(x = %x, phi = %phi, alpha = %alpha, bias = %bias, hc_eps = 1.0e-6, norm_eps = 1.0e-6, rounds = 20)
      : (tensor<4x6x4x8xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>)
      -> (tensor<4x6x4xf32>, tensor<4x6x4x4xf32>, tensor<4x6x8xf32>, tensor<4x6x24xf32>, tensor<4x6xf32>)
  %1:4 = hp.aten "hyperplan.mhc_collapse_backward.default"(grad_post = %0#0, grad_mix = none, grad_collapsed = none, x = %x, phi = %phi, alpha = %alpha, bias = %bias, projection = %0#3, inv_rms = %0#4, hc_eps = 1.0e-6, rounds = 20)
      : (tensor<4x6x4xf32>, tensor<4x6x4x8xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>, tensor<4x6x24xf32>, tensor<4x6xf32>)
      -> (tensor<4x6x4x8xf32>, tensor<24x32xf32>, tensor<3xf32>, tensor<24xf32>)
  hp.gradient %phi, %1#1 : tensor<24x32xf32>, tensor<24x32xf32>
  return
}

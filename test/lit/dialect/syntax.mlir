// RUN: hp-opt %s | hp-opt | FileCheck %s
// RUN: hp-opt %s --mlir-print-op-generic | hp-opt | FileCheck %s

// CHECK-LABEL: @placements
// CHECK-SAME: hp.mesh = #hp.mesh<dp(2), tp(4), mb(2)>
func.func @placements() attributes {hp.mesh = #hp.mesh<dp(2), tp(4), mb(2)>} {
  // CHECK: <[dp(2) * 4 * tp(4) * 2, 3]>
  %flattened = hp.input "a" : tensor<64x3xf32, #hp.placement<[dp(2) * 4 * tp(4) * 2, 3]>>
  // CHECK: <[tp(4) * 26 of 101]>
  %uneven = hp.input "b" : tensor<101xf32, #hp.placement<[tp(4) * 26 of 101]>>
  // CHECK: <[tp(4) * 8 + tp(4) * 2]>
  %fused = hp.input "c" : tensor<40xf32, #hp.placement<[tp(4) * 8 + tp(4) * 2]>>
  // Equal placements have one spelling.
  // CHECK: <[dp(2) * 4]>
  %spelt = hp.input "d" : tensor<8xf32, #hp.placement<[1 * dp(2) * 2 * 2]>>
  // CHECK: <[8], max [dp(2), tp(4)]>
  %partial = hp.redistribute %spelt : tensor<8xf32, #hp.placement<[dp(2) * 4]>> -> tensor<8xf32, #hp.placement<[8], max [tp(4), dp(2)]>>
  return
}

// CHECK-LABEL: @arguments
func.func @arguments() {
  // CHECK: %[[X:.*]] = hp.input
  %x = hp.input "x" : tensor<2xf32>
  // CHECK: hp.aten "test.all.default"(a = [%[[X]], none, %[[X]]], b = 9223372036854775807, c = 0xFFF0000000000000 : f64, d = 5.000000e-01 : f64, e = true, f = "tanh", g = bf16, h = [], i = #hp.extent<tp(2) * 2 of 3>)
  // CHECK-SAME: -> (tensor<2xf32>, none)
  %0:2 = hp.aten "test.all.default"(a = [%x, none, %x], b = 9223372036854775807, c = 0xFFF0000000000000 : f64, d = 0.5, e = true, f = "tanh", g = bf16, h = [], i = #hp.extent<tp(2) * 2 of 3>) : (tensor<2xf32>, tensor<2xf32>) -> (tensor<2xf32>, none)
  // CHECK: hp.buffer ["count"] = dense<3> : tensor<i64>
  %count = hp.buffer ["count"] = dense<3> : tensor<i64>
  // CHECK: hp.buffer ["mean"] : tensor<2xf32>
  %mean = hp.buffer ["mean"] : tensor<2xf32>
  return
}

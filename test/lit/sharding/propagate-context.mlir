// RUN: hp-opt %s --hp-apply-mesh=mesh=dp=2,cp=2 --hp-propagate-placements --split-input-file --verify-diagnostics | FileCheck %s

// Positions are dealt out in turn, also once they are flattened with the samples.
// CHECK-LABEL: @sequence
// CHECK: "aten.mm.default"{{.*}} -> tensor<12x5xf32, #hp.placement<[dp(2) * 3 * cp(2), 5]>>
func.func @sequence() {
  %w = hp.parameter ["w"] : tensor<5x5xf32>
  %x = hp.input "x" : tensor<2x6x5xf32>
  %0 = hp.aten "aten.reshape.default"(self = %x, shape = [12, 5]) : (tensor<2x6x5xf32>) -> tensor<12x5xf32>
  %1 = hp.aten "aten.mm.default"(self = %0, mat2 = %w) : (tensor<12x5xf32>, tensor<5x5xf32>) -> tensor<12x5xf32>
  return
}

// -----

// An image's positions and a text's are one sequence once they are joined.
// CHECK-LABEL: @joined
// CHECK: "aten.cat.default"{{.*}} -> tensor<2x16x5xf32, #hp.placement<[dp(2), 8 * cp(2), 5]>>
func.func @joined() {
  %w = hp.parameter ["w"] : tensor<5x5xf32>
  %image = hp.input "image" : tensor<2x4x5xf32>
  %text = hp.input "text" : tensor<2x12x5xf32>
  %0 = hp.aten "aten.reshape.default"(self = %image, shape = [8, 5]) : (tensor<2x4x5xf32>) -> tensor<8x5xf32>
  %1 = hp.aten "aten.mm.default"(self = %0, mat2 = %w) : (tensor<8x5xf32>, tensor<5x5xf32>) -> tensor<8x5xf32>
  %2 = hp.aten "aten.reshape.default"(self = %1, shape = [2, 4, 5]) : (tensor<8x5xf32>) -> tensor<2x4x5xf32>
  %3 = hp.aten "aten.cat.default"(tensors = [%2, %text], dim = 1) : (tensor<2x4x5xf32>, tensor<2x12x5xf32>) -> tensor<2x16x5xf32>
  return
}

// -----

// expected-warning@unknown {{every rank along cp=2 repeats 100% of the matrix products}}
func.func @nothing_divides() {
  %w = hp.parameter ["w"] : tensor<5x5xf32>
  %x = hp.input "x" : tensor<2x5xf32>
  %0 = hp.aten "aten.mm.default"(self = %x, mat2 = %w) : (tensor<2x5xf32>, tensor<5x5xf32>) -> tensor<2x5xf32>
  return
}

// -----

func.func @pin_that_does_not_nest() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{asks for a state along cp that does not nest in [dp(2) * 2]}}
  %0 = hp.pin %x to <[cp(2) * 2]> along <cp(2)> : tensor<4xf32> -> tensor<4xf32>
  return
}

// RUN: hp-opt %s --hp-apply-mesh=mesh=dp=2 --hp-propagate-placements --split-input-file --verify-diagnostics | FileCheck %s
// RUN: not hp-opt %s --hp-apply-mesh=mesh=dp=2 --hp-propagate-placements=strict --split-input-file 2>&1 | FileCheck %s --check-prefix=STRICT

// The batch flows through a flattening, and a product over it is a pending sum.
// CHECK-LABEL: @linear
// CHECK: "aten.reshape.default"{{.*}} -> tensor<12x5xf32, #hp.placement<[dp(2) * 6, 5]>>
// CHECK: "aten.mm.default"{{.*}} -> tensor<5x5xf32, #hp.placement<[5, 5], sum [dp(2)]>>
// CHECK-NOT: hp.expects
func.func @linear() {
  %w = hp.parameter ["w"] : tensor<5x5xf32>
  %x = hp.input "x" : tensor<4x3x5xf32>
  %0 = hp.aten "aten.reshape.default"(self = %x, shape = [12, 5]) : (tensor<4x3x5xf32>) -> tensor<12x5xf32>
  %1 = hp.aten "aten.permute.default"(self = %0, dims = [1, 0]) : (tensor<12x5xf32>) -> tensor<5x12xf32>
  %2 = hp.aten "aten.mm.default"(self = %1, mat2 = %0) : (tensor<5x12xf32>, tensor<12x5xf32>) -> tensor<5x5xf32>
  hp.gradient %w, %2 : tensor<5x5xf32>, tensor<5x5xf32>
  return
}

// -----

// A pending sum passes through a product with a number, and not through the addition of one.
// CHECK-LABEL: @pending_sum
// CHECK: "aten.add.Tensor"{{.*}} {hp.expects = [#hp.placement<[]>]}{{.*}} -> tensor<f32>
// CHECK: "aten.mul.Tensor"{{.*}} -> tensor<f32, #hp.placement<[], sum [dp(2)]>>
func.func @pending_sum() {
  %w = hp.parameter ["w"] : tensor<f32>
  %x = hp.input "x" : tensor<4xf32>
  %0 = hp.aten "aten.sum.default"(self = %x, dtype = none) : (tensor<4xf32>) -> tensor<f32>
  %1 = hp.aten "aten.add.Tensor"(self = %0, other = 5, alpha = 1) : (tensor<f32>) -> tensor<f32>
  hp.loss %1 : tensor<f32>
  %2 = hp.aten "aten.sum.default"(self = %x, dtype = none) : (tensor<4xf32>) -> tensor<f32>
  %3 = hp.aten "aten.mul.Tensor"(self = %2, other = 5) : (tensor<f32>) -> tensor<f32>
  hp.gradient %w, %3 : tensor<f32>, tensor<f32>
  return
}

// -----

// No rank makes the whole of a value that is only used in part.
// CHECK-LABEL: @narrowing
// CHECK: "aten.full.default"{{.*}} -> tensor<4xf32, #hp.placement<[dp(2) * 2]>>
// CHECK-NOT: hp.expects
func.func @narrowing() {
  %x = hp.input "x" : tensor<4xf32>
  %0 = hp.aten "aten.full.default"(size = [4], fill_value = 1.0, dtype = f32) : () -> tensor<4xf32>
  %1 = hp.aten "aten.neg.default"(self = %0) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = hp.aten "aten.mul.Tensor"(self = %x, other = %1) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// A gradient that every rank has in full must still be summed only once.
// CHECK-LABEL: @whole_gradient
// CHECK: hp.gradient {{.*}} {hp.expects = [#hp.placement<[3]>, #hp.placement<[3], sum [dp(2)]>]}
func.func @whole_gradient() {
  %w = hp.parameter ["w"] : tensor<3xf32>
  hp.gradient %w, %w : tensor<3xf32>, tensor<3xf32>
  return
}

// -----

// CHECK-LABEL: @no_rule
// CHECK: "test.mystery.default"{{.*}} {hp.expects = [#hp.placement<[4]>], hp.fallback = 16 : i64}
// STRICT: error: 'test.mystery.default' has no sharding rule, so every rank would gather 16 bytes
func.func @no_rule() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-warning@+1 {{'test.mystery.default' has no sharding rule, so every rank gathers 16 bytes}}
  %0 = hp.aten "test.mystery.default"(self = %x) : (tensor<4xf32>) -> tensor<4xf32>
  // It is whole already, so this one costs nothing.
  %1 = hp.aten "test.mystery.default"(self = %0) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

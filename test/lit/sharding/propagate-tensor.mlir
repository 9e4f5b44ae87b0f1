// RUN: hp-opt %s --hp-apply-mesh=mesh=tp=2 --hp-propagate-placements --hp-insert-redistributions --hp-lower-redistributions --split-input-file --verify-diagnostics | FileCheck %s

!x = tensor<4x8xf32>
!inner = tensor<4x32xf32>

// A column split and a row split, with the residual stream split by tokens.
// CHECK-LABEL: @mlp
// CHECK: ["gain"] : tensor<8xf32>
// CHECK: ["a"] : {{.*}}<[8, tp(2) * 16]>
// CHECK: ["b"] : {{.*}}<[tp(2) * 16, 8]>
// CHECK: "aten.relu.default"{{.*}} -> {{.*}}<[4, tp(2) * 16]>
// CHECK-NEXT: "aten.mm.default"
// CHECK-NEXT: hp.collective reduce_scatter
// CHECK: "hyperplan.rms_norm.default"{{.*}} -> (tensor<4x8xf32, #hp.placement<[tp(2) * 2, 8]>>,
// CHECK-NEXT: hp.collective all_gather
// CHECK-NEXT: "aten.mm.default"
func.func @mlp() {
  %gain = hp.parameter ["gain"] : tensor<8xf32>
  %a = hp.parameter ["a"] : tensor<8x32xf32>
  %b = hp.parameter ["b"] : tensor<32x8xf32>
  %x = hp.input "x" : !x
  %0 = hp.aten "aten.mm.default"(self = %x, mat2 = %a) : (!x, tensor<8x32xf32>) -> !inner
  %1 = hp.aten "aten.relu.default"(self = %0) : (!inner) -> !inner
  %2 = hp.aten "aten.mm.default"(self = %1, mat2 = %b) : (!inner, tensor<32x8xf32>) -> !x
  %3 = hp.aten "aten.add.Tensor"(self = %2, other = %x, alpha = 1) : (!x, !x) -> !x
  %4:2 = hp.aten "hyperplan.rms_norm.default"(self = %3, weight = %gain, eps = 0.1) : (!x, tensor<8xf32>) -> (!x, tensor<4xf32>)
  %5 = hp.aten "aten.mm.default"(self = %4#0, mat2 = %a) : (!x, tensor<8x32xf32>) -> !inner
  %6 = hp.aten "aten.sum.default"(self = %5, dtype = none) : (!inner) -> tensor<f32>
  hp.loss %6 : tensor<f32>
  return
}

// -----

!x = tensor<4x8xf32>
!inner = tensor<4x32xf32>

// Each half of a fused weight is split on its own, so that the halves meet on one rank.
// CHECK-LABEL: @fused
// CHECK: ["a"] : {{.*}}<[8, 2 * tp(2) * 16]>
// CHECK: ["b"] : {{.*}}<[tp(2) * 16, 8]>
// CHECK-NOT: hp.collective
// CHECK: "aten.sum.default"
func.func @fused() {
  %a = hp.parameter ["a"] : tensor<8x64xf32>
  %b = hp.parameter ["b"] : tensor<32x8xf32>
  %x = hp.input "x" : !x
  %0 = hp.aten "aten.mm.default"(self = %x, mat2 = %a) : (!x, tensor<8x64xf32>) -> tensor<4x64xf32>
  %1:2 = hp.aten "aten.split_with_sizes.default"(self = %0, split_sizes = [32, 32], dim = 1) : (tensor<4x64xf32>) -> (!inner, !inner)
  %2 = hp.aten "aten.mul.Tensor"(self = %1#0, other = %1#1) : (!inner, !inner) -> !inner
  %3 = hp.aten "aten.mm.default"(self = %2, mat2 = %b) : (!inner, tensor<32x8xf32>) -> !x
  %4 = hp.aten "aten.sum.default"(self = %3, dtype = none) : (!x) -> tensor<f32>
  hp.loss %4 : tensor<f32>
  return
}

// -----

!x = tensor<4x8xf32>

// CHECK-LABEL: @pinned_activation
// CHECK-NOT: hp.pin
// CHECK: "aten.exp.default"{{.*}} -> {{.*}}<[4, tp(2) * 4]>
func.func @pinned_activation() {
  %x = hp.input "x" : !x
  %0 = hp.pin %x to <[4, tp(2) * 4]> along <tp(2)> : !x -> !x
  %1 = hp.aten "aten.exp.default"(self = %0) : (!x) -> !x
  %2 = hp.aten "aten.sum.default"(self = %1, dtype = none) : (!x) -> tensor<f32>
  hp.loss %2 : tensor<f32>
  return
}

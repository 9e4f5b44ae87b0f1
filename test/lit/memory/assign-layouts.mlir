// RUN: hp-opt %s --hp-assign-layouts --split-input-file --verify-diagnostics | FileCheck %s

!heads = tensor<2x3x4x5xf32>

// CHECK-LABEL: @written_for_the_reshape
// CHECK: "aten.neg.default"{{.*}} {hp.orders = [array<i64: 0, 2, 1, 3>]}
// CHECK-NOT: hp.copy
func.func @written_for_the_reshape() {
  %x = hp.input "x" : !heads
  %0 = hp.aten "aten.neg.default"(self = %x) : (!heads) -> !heads
  %1 = hp.aten "aten.permute.default"(self = %0, dims = [0, 2, 1, 3]) : (!heads) -> tensor<2x4x3x5xf32>
  %2 = hp.aten "aten.reshape.default"(self = %1, shape = [8, 15]) : (tensor<2x4x3x5xf32>) -> tensor<8x15xf32>
  return
}

// CHECK-LABEL: @follows_its_operand
// CHECK: "aten.neg.default"{{.*}} {hp.orders = [array<i64: 1, 0>]}
func.func @follows_its_operand() {
  %x = hp.input "x" : tensor<2x3xf32>
  %0 = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %1 = hp.aten "aten.neg.default"(self = %0) : (tensor<3x2xf32>) -> tensor<3x2xf32>
  return
}

// An input's layout is fixed. Splitting a dimension is still a view; merging two is not.
// CHECK-LABEL: @copies_when_it_must
// CHECK: %[[T:.*]] = hp.aten "aten.permute.default"
// CHECK-NEXT: "aten.reshape.default"(self = %[[T]], shape = [2, 2, 3])
// CHECK-NEXT: %[[COPY:.*]] = hp.copy %[[T]]
// CHECK-NEXT: "aten.reshape.default"(self = %[[COPY]], shape = [12])
func.func @copies_when_it_must() {
  %x = hp.input "x" : tensor<3x4xf32>
  %0 = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (tensor<3x4xf32>) -> tensor<4x3xf32>
  %1 = hp.aten "aten.reshape.default"(self = %0, shape = [2, 2, 3]) : (tensor<4x3xf32>) -> tensor<2x2x3xf32>
  %2 = hp.aten "aten.reshape.default"(self = %0, shape = [12]) : (tensor<4x3xf32>) -> tensor<12xf32>
  return
}

// A kernel that is not known to follow strides gets none to follow.
// CHECK-LABEL: @unknown_kernel
// CHECK: %[[X:.*]] = hp.input
// CHECK: %[[COPY:.*]] = hp.copy
// CHECK-NEXT: "test.mystery.default"(a = %[[X]], b = %[[COPY]])
func.func @unknown_kernel() {
  %x = hp.input "x" : tensor<2x3xf32>
  %0 = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %1 = hp.aten "test.mystery.default"(a = %x, b = %0) : (tensor<2x3xf32>, tensor<3x2xf32>) -> tensor<f32>
  return
}

// -----

func.func @bad_view() {
  %x = hp.input "x" : tensor<3x4xf32>
  // expected-error@+1 {{do not fit its operand}}
  %0 = hp.aten "aten.permute.default"(self = %x, dims = [1, 2]) : (tensor<3x4xf32>) -> tensor<4x3xf32>
  return
}

// RUN: hp-opt %s --hp-assign-layouts --hp-fuse | hp-opt | FileCheck %s

!t = tensor<8x16xf32>
!half = tensor<8x8xf32>
!row = tensor<16xf32>
!column = tensor<8x1xf32>

// The activation moves down, past the product that its reader needs.
// CHECK-LABEL: @gate
// CHECK: %[[UP:.*]] = hp.aten "test.product.default"
// CHECK-NEXT: hp.fused(%{{.*}}, %[[UP]]) overwrites [0, 0, 0, 1]
// CHECK-NEXT: ^bb0
// CHECK-NEXT: aten.silu
// CHECK-NEXT: aten.mul
// CHECK-NEXT: hp.yield
func.func @gate() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.silu.default"(self = %x) : (!t) -> !t
  %up = hp.aten "test.product.default"(self = %x) : (!t) -> !t
  %1 = hp.aten "aten.mul.Tensor"(self = %0, other = %up) : (!t, !t) -> !t
  %2 = hp.aten "test.use.default"(self = %1) : (!t) -> !t
  return
}

// Joining these two would make a cycle through the product.
// CHECK-LABEL: @cycle
// CHECK-NOT: hp.fused
func.func @cycle() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %1 = hp.aten "test.product.default"(self = %0) : (!t) -> !t
  %2 = hp.aten "aten.mul.Tensor"(self = %0, other = %1) : (!t, !t) -> !t
  %3 = hp.aten "test.use.default"(self = %2) : (!t) -> !t
  return
}

// A view of a result follows the group down.
// CHECK-LABEL: @view_of_a_moved_result
// CHECK: %[[BOTH:.*]]:2 = hp.fused
// CHECK: "aten.reshape.default"(self = %[[BOTH]]#0
func.func @view_of_a_moved_result() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %flat = hp.aten "aten.reshape.default"(self = %0, shape = [128]) : (!t) -> tensor<128xf32>
  %1 = hp.aten "test.product.default"(self = %x) : (!t) -> !t
  %2 = hp.aten "aten.mul.Tensor"(self = %0, other = %1) : (!t, !t) -> !t
  %3 = hp.aten "test.use.default"(a = %flat, b = %2) : (tensor<128xf32>, !t) -> !t
  return
}

// The halves change places, so the result may not lie over the operand.
// CHECK-LABEL: @rotation
// CHECK: hp.fused(%{{[0-9]+}}) {
// CHECK-NEXT: ^bb0
// CHECK-NEXT: aten.exp
// CHECK-NEXT: aten.split_with_sizes
// CHECK-NEXT: aten.neg
// CHECK-NEXT: aten.slice.Tensor
// CHECK-NEXT: aten.cat
// CHECK-NEXT: hp.yield %{{[0-9]+}} :
func.func @rotation() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %1:2 = hp.aten "aten.split_with_sizes.default"(self = %0, split_sizes = [8, 8], dim = 1) : (!t) -> (!half, !half)
  %2 = hp.aten "aten.neg.default"(self = %1#1) : (!half) -> !half
  %3 = hp.aten "aten.slice.Tensor"(self = %0, dim = 1, start = 0, end = 5, step = 1) : (!t) -> tensor<8x5xf32>
  %4 = hp.aten "aten.cat.default"(tensors = [%2, %3], dim = 1) : (!half, tensor<8x5xf32>) -> tensor<8x13xf32>
  %5 = hp.aten "test.use.default"(self = %4) : (tensor<8x13xf32>) -> !t
  return
}

// CHECK-LABEL: @norm_written_out
// CHECK: %{{.*}}:2 = hp.fused
// CHECK: hp.yield {{.*}} : tensor<8x1xf32>, tensor<8x16xf32>
// CHECK-NEXT: }
// CHECK-NEXT: test.use
func.func @norm_written_out() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.mul.Tensor"(self = %x, other = %x) : (!t, !t) -> !t
  %1 = hp.aten "aten.mean.dim"(self = %0, dim = [1], keepdim = true, dtype = none) : (!t) -> !column
  %2 = hp.aten "aten.rsqrt.default"(self = %1) : (!column) -> !column
  %3 = hp.aten "aten.mul.Tensor"(self = %x, other = %2) : (!t, !column) -> !t
  %4 = hp.aten "test.use.default"(a = %2, b = %3) : (!column, !t) -> !t
  return
}

// CHECK-LABEL: @siblings
// CHECK: %{{.*}}:2 = hp.fused(%{{[0-9]+}})
func.func @siblings() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %1 = hp.aten "aten.neg.default"(self = %x) : (!t) -> !t
  %2 = hp.aten "test.use.default"(a = %0, b = %1) : (!t, !t) -> !t
  return
}

// The table would be computed for each row, and a sum over columns has no kernel.
// CHECK-LABEL: @table_and_columns
// CHECK-NOT: hp.fused
func.func @table_and_columns() {
  %x = hp.input "x" : !t
  %angles = hp.input "angles" : !row
  %0 = hp.aten "aten.exp.default"(self = %angles) : (!row) -> !row
  %1 = hp.aten "aten.mul.Tensor"(self = %x, other = %0) : (!t, !row) -> !t
  %2 = hp.aten "aten.sum.dim_IntList"(self = %1, dim = [0], keepdim = false, dtype = none) : (!t) -> !row
  %3 = hp.aten "test.use.default"(self = %2) : (!row) -> !t
  return
}

// Scalars form no group, so they stay where they are, and their reader does not move past them.
// CHECK-LABEL: @scalars
// CHECK: aten.sqrt
// CHECK-NEXT: aten.neg
// CHECK-NEXT: hp.fused
func.func @scalars() {
  %x = hp.input "x" : !t
  %s = hp.aten "test.product.default"(self = %x) : (!t) -> tensor<f32>
  %0 = hp.aten "aten.sqrt.default"(self = %s) : (tensor<f32>) -> tensor<f32>
  %1 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %2 = hp.aten "aten.neg.default"(self = %0) : (tensor<f32>) -> tensor<f32>
  %3 = hp.aten "aten.mul.Tensor"(self = %1, other = %2) : (!t, tensor<f32>) -> !t
  %4 = hp.aten "test.use.default"(self = %3) : (!t) -> !t
  return
}

// CHECK-LABEL: @write_to_state
// CHECK-NOT: hp.fused
func.func @write_to_state() {
  %state = hp.buffer ["state"] : !t
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.exp.default"(self = %state) : (!t) -> !t
  hp.assign %state, %x : !t, !t
  %1 = hp.aten "aten.neg.default"(self = %0) : (!t) -> !t
  %2 = hp.aten "test.use.default"(self = %1) : (!t) -> !t
  return
}

!uneven = tensor<5xf32, #hp.placement<[tp(2) * 3 of 5]>>

// CHECK-LABEL: @uneven_shards
// CHECK-NOT: hp.fused
func.func @uneven_shards() attributes {hp.mesh = #hp.mesh<tp(2)>} {
  %x = hp.input "x" : !uneven
  %0 = hp.aten "aten.exp.default"(self = %x) : (!uneven) -> !uneven
  %1 = hp.aten "aten.neg.default"(self = %0) : (!uneven) -> !uneven
  %2 = hp.aten "test.use.default"(self = %1) : (!uneven) -> !uneven
  return
}

!rows = tensor<4x3xf32, #hp.placement<[4, tp(2) of 1 + tp(2)]>>
!even = tensor<4x2xf32, #hp.placement<[4, tp(2)]>>

// The slice has one shape on all ranks, but not the same strides.
// CHECK-LABEL: @even_slice_of_uneven_shards
// CHECK-NOT: hp.fused
func.func @even_slice_of_uneven_shards() attributes {hp.mesh = #hp.mesh<tp(2)>} {
  %x = hp.input "x" : !rows
  %0 = hp.aten "aten.slice.Tensor"(self = %x, dim = 1, start = 1, end = 2, step = 1) : (!rows) -> !even
  %1 = hp.aten "aten.exp.default"(self = %0) : (!even) -> !even
  %2 = hp.aten "aten.neg.default"(self = %1) : (!even) -> !even
  %3 = hp.aten "test.use.default"(self = %2) : (!even) -> !even
  return
}

// Of calls that join no other, only a GELU is worth a kernel.
// CHECK-LABEL: @lone_calls
// CHECK: hp.fused
// CHECK-NEXT: ^bb0
// CHECK-NEXT: aten.gelu
// CHECK-NOT: hp.fused
func.func @lone_calls() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.gelu.default"(self = %x, approximate = "tanh") : (!t) -> !t
  %1 = hp.aten "test.product.default"(self = %0) : (!t) -> !t
  %2 = hp.aten "aten.exp.default"(self = %1) : (!t) -> !t
  %3 = hp.aten "test.use.default"(self = %2) : (!t) -> !t
  return
}

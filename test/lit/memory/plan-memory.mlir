// RUN: hp-opt %s --hp-plan-memory --hp-check-memory | FileCheck %s

!t = tensor<16xf32>

// A dead operand is overwritten. One that is read later, if only through a view, is not.
// CHECK-LABEL: @in_place
// CHECK-SAME: hp.arena = 192
// CHECK-NEXT: hp.input "x" {hp.offsets = array<i64: [[X:[0-9]+]]>}
// CHECK-NEXT: "aten.neg.default"{{.*}} array<i64: [[X]]>
// CHECK-NEXT: "aten.reshape.default"
// CHECK-NOT: array<i64: [[X]]>
func.func @in_place() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.neg.default"(self = %x) : (!t) -> !t
  %view = hp.aten "aten.reshape.default"(self = %0, shape = [4, 4]) : (!t) -> tensor<4x4xf32>
  %1 = hp.aten "aten.exp.default"(self = %0) : (!t) -> !t
  %2 = hp.aten "test.use.default"(a = %view, b = %1) : (tensor<4x4xf32>, !t) -> !t
  return
}

!square = tensor<4x4xf32>

// CHECK-LABEL: @operand_and_its_transpose
// CHECK-SAME: hp.arena = 128
func.func @operand_and_its_transpose() {
  %x = hp.input "x" : !square
  %t = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (!square) -> !square
  %0 = hp.aten "aten.add.Tensor"(self = %x, other = %t, alpha = 1) : (!square, !square) -> !square
  return
}

!part = tensor<16xf32, #hp.placement<[16], sum [dp(2)]>>
!bucket = tensor<32xf32, #hp.placement<[32], sum [dp(2)]>>

// Gradients are computed in their bucket, which is then reduced where it lies.
// CHECK-LABEL: @bucket
// CHECK-SAME: hp.arena = 128
// CHECK-NEXT: "test.b.default"() {hp.offsets = array<i64: 64>}
// CHECK-NEXT: "test.a.default"() {hp.offsets = array<i64: 0>}
// CHECK-NEXT: hp.pack {{.*}} array<i64: 0>
// CHECK-NEXT: hp.start {{.*}} array<i64: 0>
func.func @bucket() {
  %b = hp.aten "test.b.default"() : () -> !part
  %a = hp.aten "test.a.default"() : () -> !part
  %0 = hp.pack %a, %b at [0, 16] : (!part, !part) -> !bucket
  %1 = hp.start all_reduce %0 along <dp(2)> : !bucket -> !hp.pending<tensor<32xf32>>
  %2 = hp.wait %1 : !hp.pending<tensor<32xf32>>
  return
}

// The next micro-batch reads %x again, so nothing in the loop may take its place.
// CHECK-LABEL: @loop
// CHECK-SAME: hp.arena = 192
func.func @loop() {
  %x = hp.input "x" : !t
  hp.microbatches {
    %0 = hp.aten "aten.neg.default"(self = %x) : (!t) -> !t
    %1 = hp.aten "test.use.default"(a = %0) : (!t) -> !t
    hp.yield
  }
  return
}

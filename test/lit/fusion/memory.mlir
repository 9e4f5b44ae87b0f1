// RUN: hp-opt %s --hp-fuse --hp-plan-memory --hp-check-memory | FileCheck %s

!t = tensor<4x4xf32>

// Inner values take no memory, and only one of two results takes over the operand.
// CHECK-LABEL: @two_results
// CHECK-SAME: hp.arena = 128
func.func @two_results() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %1 = hp.aten "aten.neg.default"(self = %0) : (!t) -> !t
  %2 = hp.aten "aten.mul.Tensor"(self = %0, other = %x) : (!t, !t) -> !t
  hp.aten "test.use.default"(a = %1, b = %2) : (!t, !t) -> ()
  return
}

// CHECK-LABEL: @in_place
// CHECK-SAME: hp.arena = 64
func.func @in_place() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %1 = hp.aten "aten.mul.Tensor"(self = %0, other = %x) : (!t, !t) -> !t
  hp.aten "test.use.default"(self = %1) : (!t) -> ()
  return
}

// A transposition outside the group, or inside it, reads what other points write.
// CHECK-LABEL: @transposed_operand
// CHECK-SAME: hp.arena = 128
func.func @transposed_operand() {
  %x = hp.input "x" : !t
  %t = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (!t) -> !t
  %0 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %1 = hp.aten "aten.mul.Tensor"(self = %0, other = %t) : (!t, !t) -> !t
  hp.aten "test.use.default"(self = %1) : (!t) -> ()
  return
}

// CHECK-LABEL: @transposed_inside
// CHECK-SAME: hp.arena = 128
func.func @transposed_inside() {
  %x = hp.input "x" : !t
  %0 = hp.aten "aten.exp.default"(self = %x) : (!t) -> !t
  %t = hp.aten "aten.permute.default"(self = %0, dims = [1, 0]) : (!t) -> !t
  %1 = hp.aten "aten.mul.Tensor"(self = %x, other = %t) : (!t, !t) -> !t
  hp.aten "test.use.default"(self = %1) : (!t) -> ()
  return
}

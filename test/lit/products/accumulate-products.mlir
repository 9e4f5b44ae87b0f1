// RUN: hp-opt %s --hp-accumulate-products | FileCheck %s

!t = tensor<4x4xf32>
!cube = tensor<2x2x4xf32>

// The later product adds the earlier one, through reshapes.
// CHECK-LABEL: @two_products
// CHECK: %[[FIRST:.*]] = hp.aten "aten.mm.default"
// CHECK-NEXT: %[[CUBE:.*]] = hp.aten "aten.reshape.default"(self = %[[FIRST]], shape = [2, 2, 4])
// CHECK-NEXT: %[[FLAT:.*]] = hp.aten "aten.reshape.default"(self = %[[CUBE]], shape = [4, 4])
// CHECK-NEXT: %[[SUM:.*]] = hp.aten "aten.addmm.default"(self = %[[FLAT]], mat1 = %1, mat2 = %0)
// CHECK-NEXT: %[[BACK:.*]] = hp.aten "aten.reshape.default"(self = %[[SUM]], shape = [2, 2, 4])
// CHECK-NEXT: "aten.neg.default"(self = %[[BACK]])
func.func @two_products() {
  %a = hp.input "a" : !t
  %b = hp.input "b" : !t
  %0 = hp.aten "aten.mm.default"(self = %a, mat2 = %b) : (!t, !t) -> !t
  %1 = hp.aten "aten.mm.default"(self = %b, mat2 = %a) : (!t, !t) -> !t
  %2 = hp.aten "aten.reshape.default"(self = %0, shape = [2, 2, 4]) : (!t) -> !cube
  %3 = hp.aten "aten.reshape.default"(self = %1, shape = [2, 2, 4]) : (!t) -> !cube
  %4 = hp.aten "aten.add.Tensor"(self = %3, other = %2, alpha = 1) : (!cube, !cube) -> !cube
  %5 = hp.aten "aten.neg.default"(self = %4) : (!cube) -> !cube
  return
}

!tall = tensor<4x1xf32>
!wide = tensor<1x4xf32>

// Only the product of small activations waits for its addend, as a tied head's gradient does.
// CHECK-LABEL: @later_addend
// CHECK: %[[LARGE:.*]] = hp.aten "aten.mm.default"
// CHECK-NEXT: %[[WEIGHTED:.*]] = hp.aten "aten.mm.default"
// CHECK-NEXT: %[[LATE:.*]] = hp.aten "aten.exp.default"
// CHECK-NEXT: "aten.addmm.default"(self = %[[LATE]],
// CHECK-NEXT: "aten.add.Tensor"(self = %[[LARGE]],
// CHECK-NEXT: "aten.add.Tensor"(self = %[[WEIGHTED]],
func.func @later_addend() {
  %w = hp.parameter ["w"] : !wide
  %a = hp.aten "test.make.default"() : () -> !t
  %column = hp.aten "test.make.default"() : () -> !tall
  %row = hp.aten "test.make.default"() : () -> !wide
  %small = hp.aten "aten.mm.default"(self = %column, mat2 = %row) : (!tall, !wide) -> !t
  %large = hp.aten "aten.mm.default"(self = %a, mat2 = %a) : (!t, !t) -> !t
  %weighted = hp.aten "aten.mm.default"(self = %column, mat2 = %w) : (!tall, !wide) -> !t
  %late = hp.aten "aten.exp.default"(self = %a) : (!t) -> !t
  %0 = hp.aten "aten.add.Tensor"(self = %small, other = %late, alpha = 1) : (!t, !t) -> !t
  %1 = hp.aten "aten.add.Tensor"(self = %large, other = %late, alpha = 1) : (!t, !t) -> !t
  %2 = hp.aten "aten.add.Tensor"(self = %weighted, other = %late, alpha = 1) : (!t, !t) -> !t
  return
}

!narrow = tensor<4x4xbf16>

// CHECK-LABEL: @left_alone
// CHECK-NOT: addmm
func.func @left_alone() {
  %a = hp.input "a" : !t
  %row = hp.input "row" : !wide
  %n = hp.input "n" : !narrow
  %shared = hp.aten "aten.mm.default"(self = %a, mat2 = %a) : (!t, !t) -> !t
  %0 = hp.aten "aten.add.Tensor"(self = %a, other = %shared, alpha = 1) : (!t, !t) -> !t
  %1 = hp.aten "aten.neg.default"(self = %shared) : (!t) -> !t
  %scaled = hp.aten "aten.mm.default"(self = %a, mat2 = %a) : (!t, !t) -> !t
  %2 = hp.aten "aten.add.Tensor"(self = %a, other = %scaled, alpha = 2) : (!t, !t) -> !t
  %broadcast = hp.aten "aten.mm.default"(self = %row, mat2 = %a) : (!wide, !t) -> !wide
  %3 = hp.aten "aten.add.Tensor"(self = %a, other = %broadcast, alpha = 1) : (!t, !wide) -> !t
  %rounded = hp.aten "aten.mm.default"(self = %n, mat2 = %n) : (!narrow, !narrow) -> !narrow
  %4 = hp.aten "aten.add.Tensor"(self = %n, other = %rounded, alpha = 1)
      : (!narrow, !narrow) -> !narrow
  return
}

// CHECK-LABEL: @on_a_gpu
// CHECK-NOT: addmm
func.func @on_a_gpu() attributes {hp.target = "cuda"} {
  %a = hp.input "a" : !t
  %0 = hp.aten "aten.mm.default"(self = %a, mat2 = %a) : (!t, !t) -> !t
  %1 = hp.aten "aten.add.Tensor"(self = %a, other = %0, alpha = 1) : (!t, !t) -> !t
  return
}

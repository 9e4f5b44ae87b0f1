// RUN: hp-opt %s --hp-plan-memory --hp-check-memory | FileCheck %s

!t = tensor<4x4xf32>

// CHECK-LABEL: @over_its_addend
// CHECK-NEXT: hp.input "sum" {hp.offsets = array<i64: [[SUM:[0-9]+]]>}
// CHECK: "aten.addmm.default"{{.*}} array<i64: [[SUM]]>
func.func @over_its_addend() {
  %sum = hp.input "sum" : !t
  %a = hp.input "a" : !t
  %0 = hp.aten "aten.addmm.default"(self = %sum, mat1 = %a, mat2 = %a) : (!t, !t, !t) -> !t
  return
}

// CHECK-LABEL: @never_over_a_factor
// CHECK-SAME: hp.arena = 192
func.func @never_over_a_factor() {
  %x = hp.input "x" : !t
  %a = hp.input "a" : !t
  %0 = hp.aten "aten.addmm.default"(self = %x, mat1 = %x, mat2 = %a) : (!t, !t, !t) -> !t
  return
}

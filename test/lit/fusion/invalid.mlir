// RUN: hp-opt %s --split-input-file --verify-diagnostics --hp-plan-memory --hp-write-plan

!t = tensor<4x4xf32>
func.func @yields_an_operand() {
  %x = hp.input "x" : !t
  // expected-error @+1 {{must yield distinct values that it computes}}
  %0 = hp.fused(%x) {
  ^bb0(%a: !t):
    hp.yield %a : !t
  } : (!t) -> !t
  return
}

// -----

!t = tensor<4x4xf32>
func.func @no_such_operand() {
  %x = hp.input "x" : !t
  // expected-error @+1 {{must list pairs of a result and an operand}}
  %0 = hp.fused(%x) overwrites [0, 1] {
  ^bb0(%a: !t):
    %1 = hp.copy %a : !t
    hp.yield %1 : !t
  } : (!t) -> !t
  return
}

// -----

!t = tensor<4x4xf32>
func.func @product() {
  %x = hp.input "x" : !t
  // expected-error @+1 {{holds calls that no kernel can compute together}}
  %0 = hp.fused(%x) {
  ^bb0(%a: !t):
    %1 = hp.aten "aten.mm.default"(self = %a, mat2 = %a) : (!t, !t) -> !t
    hp.yield %1 : !t
  } : (!t) -> !t
  return
}

// -----

!t = tensor<4x4xf32>
func.func @transposes_in_place() {
  %x = hp.input "x" : !t
  // expected-error @+1 {{lists other operands to overwrite than its kernel can}}
  %0 = hp.fused(%x) overwrites [0, 0] {
  ^bb0(%a: !t):
    %1 = hp.aten "aten.permute.default"(self = %a, dims = [1, 0]) : (!t) -> !t
    %2 = hp.copy %1 : !t
    hp.yield %2 : !t
  } : (!t) -> !t
  return
}

// RUN: hp-opt %s --hp-localize-sizes --split-input-file --verify-diagnostics | FileCheck %s

!rows = tensor<4x3xf32, #hp.placement<[dp(2) * 2, 3]>>

// CHECK-LABEL: @sizes
// CHECK: shape = [6]
// CHECK: size = [#hp.extent<tp(2) * 3 of 5>, 7]
func.func @sizes() {
  %x = hp.input "x" : !rows
  %0 = hp.aten "aten.reshape.default"(self = %x, shape = [12]) : (!rows) -> tensor<12xf32, #hp.placement<[dp(2) * 6]>>
  %1 = hp.aten "aten.full.default"(size = [5, 7], fill_value = 0, dtype = f32) : () -> tensor<5x7xf32, #hp.placement<[tp(2) * 3 of 5, 7]>>
  return
}

// -----

!sum = tensor<4xf32, #hp.placement<[4], sum [dp(2)]>>

func.func @pending_sum_as_a_value(%x: !sum) {
  // expected-error@+1 {{no sharding rule lets 'aten.exp.default' turn}}
  %0 = hp.aten "aten.exp.default"(self = %x) : (!sum) -> !sum
  return
}

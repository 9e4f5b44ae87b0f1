// RUN: hp-opt %s --hp-insert-redistributions | FileCheck %s

!split = tensor<4xf32, #hp.placement<[dp(2) * 2]>>
!sum = tensor<4xf32, #hp.placement<[4], sum [dp(2)]>>

// One reduction serves all three users.
// CHECK-LABEL: @reuse
// CHECK: %[[SUM:.*]] = hp.aten "test.source.default"
// CHECK-NEXT: %[[WHOLE:.*]] = hp.redistribute %[[SUM]] : {{.*}} -> tensor<4xf32>
// CHECK-NEXT: %[[PART:.*]] = hp.redistribute %[[WHOLE]] : tensor<4xf32> -> {{.*}}[dp(2) * 2]
// CHECK-NEXT: "test.user.default"(a = %[[WHOLE]], b = %[[WHOLE]], c = %[[PART]]) :
func.func @reuse() {
  %0 = hp.aten "test.source.default"() : () -> !sum
  %1 = hp.aten "test.user.default"(a = %0, b = %0, c = %0) {hp.expects = [#hp.placement<[4]>, #hp.placement<[4]>, #hp.placement<[dp(2) * 2]>]} : (!sum, !sum, !sum) -> tensor<f32>
  hp.loss %1 : tensor<f32>
  return
}

// CHECK-LABEL: @input
// CHECK-NEXT: %[[X:.*]] = hp.input "x" : tensor<4xf32>
// CHECK-NEXT: "test.user.default"(a = %[[X]])
func.func @input() {
  %x = hp.input "x" : !split
  %0 = hp.aten "test.user.default"(a = %x) {hp.expects = [#hp.placement<[4]>]} : (!split) -> tensor<f32>
  hp.loss %0 : tensor<f32>
  return
}

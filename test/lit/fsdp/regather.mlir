// RUN: hp-opt %s --hp-form-buckets --hp-regather --cse | FileCheck %s

!w = tensor<2x2xf32>
!sum = tensor<2x2xf32, #hp.placement<[2, 2], sum [fsdp(2)]>>

// CHECK: %[[FIRST:.*]] = hp.bucket "layers.0"
// CHECK: %[[LAST:.*]] = hp.bucket "layers.1"
// CHECK: %[[FORWARD:.*]] = hp.unshard %[[FIRST]]
// CHECK: "test.first.default"
// CHECK-NEXT: hp.reshard %[[FORWARD]]

// The backward starts with the last unit, so that one stays.
// CHECK-NEXT: %[[KEPT:.*]] = hp.unshard %[[LAST]]
// CHECK-NOT: hp.unshard
// CHECK: hp.post_backward %{{.*}} reshards(%[[KEPT]] :

// The saved transpose is made again, and CSE does not merge the gathers.
// CHECK: %[[BACKWARD:.*]] = hp.unshard %[[FIRST]]
// CHECK-NEXT: %[[W:.*]] = hp.unpack %[[BACKWARD]]
// CHECK-NEXT: %[[T:.*]] = hp.aten "aten.permute.default"(self = %[[W]],
// CHECK-NEXT: "test.first_backward.default"(w = %[[T]])
// CHECK: hp.post_backward %{{.*}} reshards(%[[BACKWARD]] :
func.func @step() attributes {hp.mesh = #hp.mesh<fsdp(2)>} {
  %w0 = hp.parameter ["layers.0.weight"] : !w
  %w1 = hp.parameter ["layers.1.weight"] : !w
  %t = hp.aten "aten.permute.default"(self = %w0, dims = [1, 0]) : (!w) -> !w
  %0 = hp.aten "test.first.default"(w = %t) : (!w) -> tensor<f32>
  %1 = hp.aten "test.last.default"(x = %0, w = %w1) : (tensor<f32>, !w) -> tensor<f32>
  hp.loss %1 : tensor<f32>
  %2 = hp.aten "test.last_backward.default"(w = %w1) : (!w) -> !sum
  hp.gradient %w1, %2 : !w, !sum
  %3 = hp.aten "test.first_backward.default"(w = %t) : (!w) -> !sum
  hp.gradient %w0, %3 : !w, !sum
  return
}

// RUN: hp-opt %s --hp-form-buckets | FileCheck %s

!sum3 = tensor<3xf32, #hp.placement<[3], sum [fsdp(4)]>>
!sum1 = tensor<f32, #hp.placement<[], sum [fsdp(4)]>>

// Each block is a unit, whose frozen part is a bucket of its own. Tensors with fewer rows than
// ranks shard like any other.
// CHECK: %[[FIRST:.*]] = hp.bucket "layers.0" [#hp.member<["layers.0.weight"] at 0 : tensor<3xf32>>, #hp.member<["layers.0.gain"] at 16 : tensor<f32>>] : tensor<64xf32, #hp.placement<[fsdp(4) * 16]>>
// CHECK-NEXT: %[[SECOND:.*]] = hp.bucket "layers.1" [#hp.member<["layers.1.weight", "tied.weight"] at 0 : tensor<3xf32>>]
// CHECK-NEXT: %[[FROZEN:.*]] = hp.bucket "layers.1" [#hp.member<["layers.1.gain"] at 0 : tensor<f32>>]
// CHECK-NEXT: hp.bucket "(unused)"

// CHECK-NEXT: %[[WHOLE:.*]] = hp.unshard %[[FIRST]]
// CHECK-NEXT: hp.unpack %[[WHOLE]] at 0
// CHECK-NEXT: hp.unpack %[[WHOLE]] at 16
// CHECK-NEXT: "test.first.default"
// CHECK-NEXT: hp.unshard %[[SECOND]]
// CHECK: hp.unshard %[[FROZEN]]
// CHECK: hp.loss

// A hook follows its bucket's last gradient at once.
// CHECK-NEXT: %[[G:.*]] = hp.aten "test.second_backward.default"
// CHECK-NEXT: %[[PACKED:.*]] = hp.pack %[[G]] at [0] {{.*}} -> tensor<64xf32, #hp.placement<[64], sum [fsdp(4)]>>
// CHECK-NEXT: %[[REDUCED:.*]] = hp.post_backward %[[PACKED]]
// CHECK-NEXT: hp.gradient %[[SECOND]], %[[REDUCED]]
// CHECK-NEXT: "test.first_backward.default"
// CHECK-NEXT: hp.pack {{.*}} at [0, 16]
// CHECK-NEXT: hp.post_backward
// CHECK-NEXT: hp.gradient %[[FIRST]]
// CHECK-NEXT: return
func.func @step() attributes {hp.mesh = #hp.mesh<fsdp(4)>} {
  %unused = hp.parameter ["spare.weight"] : tensor<5xf32>
  %w0 = hp.parameter ["layers.0.weight"] : tensor<3xf32>
  %g0 = hp.parameter ["layers.0.gain"] : tensor<f32>
  %w1 = hp.parameter ["layers.1.weight", "tied.weight"] : tensor<3xf32>
  %g1 = hp.parameter ["layers.1.gain"] : tensor<f32>
  %0 = hp.aten "test.first.default"(w = %w0, g = %g0) : (tensor<3xf32>, tensor<f32>) -> tensor<f32>
  %1 = hp.aten "test.second.default"(x = %0, w = %w1, g = %g1) : (tensor<f32>, tensor<3xf32>, tensor<f32>) -> tensor<f32>
  hp.loss %1 : tensor<f32>
  %2 = hp.aten "test.second_backward.default"(w = %w1) : (tensor<3xf32>) -> !sum3
  %3:2 = hp.aten "test.first_backward.default"() : () -> (!sum3, !sum1)
  hp.gradient %w0, %3#0 : tensor<3xf32>, !sum3
  hp.gradient %g0, %3#1 : tensor<f32>, !sum1
  hp.gradient %w1, %2 : tensor<3xf32>, !sum3
  return
}

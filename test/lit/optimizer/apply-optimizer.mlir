// RUN: hp-opt %s --hp-apply-optimizer --split-input-file --verify-diagnostics | FileCheck %s

!shard = tensor<32xf32, #hp.placement<[fsdp(2) * 16]>>

// Shards are summed over the ranks, and a replica counts once.
// CHECK-LABEL: @norm
// CHECK: %[[PART:.*]] = hp.squared_norm %arg0 {{.*}} -> tensor<f64, #hp.placement<[], sum [fsdp(2)]>>
// CHECK-NEXT: %[[SHARDS:.*]] = hp.redistribute %[[PART]]
// CHECK-NEXT: %[[REPLICA:.*]] = hp.squared_norm %arg1 {{.*}} -> tensor<f64>
// CHECK-NEXT: %[[SUM:.*]] = hp.aten "aten.add.Tensor"(self = %[[SHARDS]], other = %[[REPLICA]])
// CHECK-NEXT: %[[NORM:.*]] = hp.aten "aten.sqrt.default"(self = %[[SUM]])
// CHECK-NEXT: hp.gradient_norm %[[NORM]]
// CHECK: hp.adamw %{{.*}}, %arg0 {{.*}} norm %[[NORM]]
// CHECK: hp.adamw %{{.*}}, %arg1 {{.*}} norm %[[NORM]]
func.func @norm(%a: !shard, %b: tensor<16xf32>) {
  %0 = hp.bucket "a" [#hp.member<["a"] at 0 : tensor<3xf32>>] : !shard
  %1 = hp.bucket "b" [#hp.member<["b"] at 0 : tensor<3xf32>>] : tensor<16xf32>
  hp.gradient %0, %a : !shard, !shard
  hp.gradient %1, %b : tensor<16xf32>, tensor<16xf32>
  return
}

// -----

// Two buffers swap: each must get what the other held when the step began.
// CHECK-LABEL: @swap
// CHECK: %[[A:.*]] = hp.buffer ["a"]
// CHECK: %[[B:.*]] = hp.buffer ["b"]
// CHECK-NEXT: %[[OLD_B:.*]] = hp.copy %[[B]]
// CHECK-NEXT: %[[OLD_A:.*]] = hp.copy %[[A]]
// CHECK-NEXT: hp.assign %[[A]], %[[OLD_B]]
// CHECK-NEXT: hp.assign %[[B]], %[[OLD_A]]
func.func @swap(%gradient: tensor<16xf32>) {
  %w = hp.bucket "w" [#hp.member<["w"] at 0 : tensor<3xf32>>] : tensor<16xf32>
  %a = hp.buffer ["a"] : tensor<f32>
  %b = hp.buffer ["b"] : tensor<f32>
  hp.assign %a, %b : tensor<f32>, tensor<f32>
  hp.assign %b, %a : tensor<f32>, tensor<f32>
  hp.gradient %w, %gradient : tensor<16xf32>, tensor<16xf32>
  return
}

// -----

func.func @no_bucket() {
  %w = hp.parameter ["w"] : tensor<f32>
  // expected-error@+1 {{run --hp-form-buckets first}}
  hp.gradient %w, %w : tensor<f32>, tensor<f32>
  return
}

// RUN: hp-opt %s --hp-lower-hooks | FileCheck %s

!stored = tensor<32xf32, #hp.placement<[fsdp(2) * 16]>>
!summed = tensor<32xf32, #hp.placement<[32], sum [dp(2), fsdp(2), mb(4)]>>

// CHECK-LABEL: @hybrid
// CHECK: %[[WHOLE:.*]] = hp.collective all_gather %{{.*}} along <fsdp(2)>
// CHECK-NEXT: hp.reshard %[[WHOLE]]
// CHECK-NEXT: %[[SHARD:.*]] = hp.collective reduce_scatter %arg0 along <fsdp(2)>
// CHECK-NEXT: %[[STEP:.*]] = hp.redistribute %[[SHARD]] {{.*}} -> {{.*}}<[fsdp(2) * 16], sum [dp(2)]>
// CHECK-NEXT: %[[ALL:.*]] = hp.collective all_reduce %[[STEP]] along <dp(2)>
// CHECK-NEXT: hp.gradient %{{.*}}, %[[ALL]]
func.func @hybrid(%gradient: !summed) {
  %stored = hp.bucket "w" [#hp.member<["w"] at 0 : tensor<3xf32>>] : !stored
  %whole = hp.unshard %stored : !stored -> tensor<32xf32>
  %reduced = hp.post_backward %gradient reshards(%whole : tensor<32xf32>) : !summed -> !stored
  hp.gradient %stored, %reduced : !stored, !stored
  return
}

// CHECK-LABEL: @one_rank
// CHECK-NEXT: hp.bucket
// CHECK-NEXT: hp.gradient %{{.*}}, %arg0
func.func @one_rank(%gradient: tensor<16xf32>) {
  %stored = hp.bucket "w" [#hp.member<["w"] at 0 : tensor<3xf32>>] : tensor<16xf32>
  %reduced = hp.post_backward %gradient : tensor<16xf32> -> tensor<16xf32>
  hp.gradient %stored, %reduced : tensor<16xf32>, tensor<16xf32>
  return
}

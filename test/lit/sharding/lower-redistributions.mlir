// RUN: hp-opt %s --hp-lower-redistributions --split-input-file --verify-diagnostics | FileCheck %s

!sum = tensor<8xf32, #hp.placement<[8], sum [dp(2), fsdp(2)]>>
!shard = tensor<8xf32, #hp.placement<[fsdp(2) * 4]>>

// CHECK-LABEL: @steps
// CHECK-NEXT: %[[SHARD:.*]] = hp.collective reduce_scatter %arg0 along <fsdp(2)>
// CHECK-NEXT: hp.collective all_reduce %[[SHARD]] along <dp(2)>
// CHECK-NEXT: hp.collective all_reduce %arg0 along <dp(2), fsdp(2)>
// CHECK-NEXT: return
func.func @steps(%x: !sum) {
  %0 = hp.redistribute %x : !sum -> !shard
  %1 = hp.redistribute %x : !sum -> tensor<8xf32>
  %2 = hp.redistribute %x : !sum -> !sum
  return
}

// -----

!sum = tensor<8xf32, #hp.placement<[8], sum [mb(2)]>>

func.func @time(%x: !sum) {
  // expected-error@+1 {{spans micro-batches}}
  %0 = hp.redistribute %x : !sum -> tensor<8xf32>
  return
}

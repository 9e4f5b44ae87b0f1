// RUN: hp-opt %s --hp-loop-microbatches --split-input-file --verify-diagnostics | FileCheck %s

// DEFINE: %{before} = hp-opt %{linear} --hp-apply-mesh="mesh=dp=2,fsdp=2 microbatches=2" \
// DEFINE:   --hp-propagate-placements --hp-insert-redistributions --hp-form-buckets
// DEFINE: %{after} = --hp-lower-hooks --hp-apply-optimizer --hp-loop-microbatches
// RUN: %{before} --hp-regather %{after} | FileCheck %s --check-prefixes=STEP,RESHARD
// RUN: %{before} %{after} | FileCheck %s --check-prefixes=STEP,KEEP

// KEEP-COUNT-2: all_gather
// RESHARD-NOT: all_gather
// STEP: hp.microbatches {
// KEEP-NOT: all_gather
// RESHARD-COUNT-2: all_gather
// STEP-NOT: all_reduce
// STEP: %[[SHARD:.*]] = hp.collective reduce_scatter
// STEP-NEXT: hp.accumulate %[[SHARD]]
// STEP-NOT: all_reduce
// STEP: hp.yield
// STEP-COUNT-2: hp.collective all_reduce {{.*}} along <dp(2)>
// STEP-COUNT-2: hp.adamw

!rows = tensor<4xf32, #hp.placement<[mb(2) * 2]>>
!sum = tensor<f32, #hp.placement<[], sum [mb(2)]>>

// The count depends on no weight, so the prologue takes it from the whole batch.
// CHECK-LABEL: @count
// CHECK: %[[ALL:.*]] = hp.input "x" : tensor<4xf32>
// CHECK-NEXT: "aten.sum.default"(self = %[[ALL]], {{.*}} -> tensor<f32>
// CHECK: %[[LOSS:.*]] = hp.microbatches {
// CHECK-NEXT: hp.input "x" : {{.*}}[mb(2) * 2]
// CHECK-NEXT: %[[PART:.*]] = hp.aten "test.loss.default"
// CHECK-NEXT: %[[SUM:.*]] = hp.accumulate %[[PART]]
// CHECK-NEXT: hp.yield %[[SUM]]
func.func @count() attributes {hp.mesh = #hp.mesh<mb(2)>} {
  %w = hp.parameter ["w"] : tensor<f32>
  %x = hp.input "x" : !rows
  %part = hp.aten "aten.sum.default"(self = %x, dtype = none) : (!rows) -> !sum
  %count = hp.redistribute %part : !sum -> tensor<f32>
  %0 = hp.aten "test.loss.default"(x = %x, w = %w, count = %count) : (!rows, tensor<f32>, tensor<f32>) -> !sum
  %loss = hp.redistribute %0 : !sum -> tensor<f32>
  hp.loss %loss : tensor<f32>
  return
}

// -----

!rows = tensor<4xf32, #hp.placement<[mb(2) * 2]>>

func.func @gather() attributes {hp.mesh = #hp.mesh<mb(2)>} {
  %w = hp.parameter ["w"] : tensor<f32>
  %0 = hp.aten "test.layer.default"(w = %w) : (tensor<f32>) -> !rows
  // expected-error@+1 {{would gather an activation from all micro-batches}}
  %1 = hp.redistribute %0 : !rows -> tensor<4xf32>
  return
}

// -----

!sum = tensor<f32, #hp.placement<[], sum [mb(2)]>>

func.func @too_late() attributes {hp.mesh = #hp.mesh<mb(2)>} {
  %w = hp.parameter ["w"] : tensor<f32>
  %0 = hp.aten "test.layer.default"(w = %w) : (tensor<f32>) -> !sum
  %1 = hp.redistribute %0 : !sum -> tensor<f32>
  // expected-error@+1 {{runs in each micro-batch, but needs the sum of all of them}}
  %2 = hp.aten "test.layer.default"(w = %1) : (tensor<f32>) -> !sum
  %3 = hp.redistribute %2 : !sum -> tensor<f32>
  hp.loss %3 : tensor<f32>
  return
}

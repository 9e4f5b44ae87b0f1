// DEFINE: %{microbatches} = 2
// DEFINE: %{before} = hp-opt %{tower} --hp-apply-mesh="mesh=pp=2 microbatches=%{microbatches}" \
// DEFINE:   --hp-propagate-placements --hp-insert-redistributions \
// DEFINE:   --hp-cut-stages="schedule=1f1b split=layers.1" --hp-form-buckets --hp-lower-hooks \
// DEFINE:   --hp-apply-optimizer --hp-loop-microbatches
// RUN: %{before} --hp-insert-transfers --hp-split-ranks | FileCheck %s
// RUN: not %{before} --hp-split-ranks 2>&1 | FileCheck %s --check-prefix=EARLY

// The functions are the same for any number of micro-batches: only the schedule grows.
// REDEFINE: %{microbatches} = 8
// RUN: %{before} --hp-insert-transfers --hp-split-ranks | FileCheck %s

// CHECK-LABEL: @step_pp0
// CHECK-SAME: hp.schedule
// CHECK-NOT: "layers.1.weight"
// CHECK: hp.task "forward 0"
// CHECK-COUNT-2: "aten.mm.default"
// CHECK-NEXT: hp.task "send from forward 0 to forward 1"
// CHECK-NEXT: hp.send %{{.*}} label [[FORWARD:[0-9]+]] :
// CHECK-NEXT: hp.task "receive from backward 1 to backward 0"
// CHECK-NEXT: hp.receive label [[BACKWARD:[0-9]+]] :
// CHECK-NEXT: hp.task "backward 0"
// CHECK-NOT: hp.task
// CHECK: hp.receive label [[LOSS:[0-9]+]] from 1
// CHECK: hp.collective all_reduce %{{.*}} along <pp(2)>

// CHECK-LABEL: @step_pp1
// CHECK-NOT: "layers.0.weight"
// CHECK: hp.receive label [[FORWARD]] :
// CHECK-NEXT: hp.task "forward 1"
// CHECK: hp.task "backward 1"
// CHECK: hp.send %{{.*}} label [[BACKWARD]] :
// CHECK: hp.send %{{.*}} label [[LOSS]] to 0
// CHECK: hp.collective all_reduce %{{.*}} along <pp(2)>
// CHECK: hp.adamw
// CHECK-NOT: hp.adamw

// EARLY: run --hp-insert-transfers first

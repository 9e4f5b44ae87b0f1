// DEFINE: %{mesh} = pp=2
// DEFINE: %{cut} = hp-opt %{linear} --hp-apply-mesh="mesh=%{mesh} microbatches=2" \
// DEFINE:   --hp-propagate-placements --hp-insert-redistributions --hp-cut-stages
// RUN: %{cut}="schedule=zb-h1 split=layers.1" | FileCheck %s --check-prefixes=CHECK,SPLIT
// RUN: %{cut}="schedule=1f1b split=layers.1" | FileCheck %s --check-prefixes=CHECK,WHOLE

// CHECK: hp.pipeline = {{.*}}cuts = ["layers.1"]
// CHECK: ["layers.0.weight"] {hp.stages = array<i64: 0>}
// CHECK: ["layers.1.weight"] {hp.stages = array<i64: 1>}
// CHECK: "aten.mm.default"{{.*}} {hp.task = "forward 0"}
// CHECK-NEXT: "aten.mm.default"{{.*}} {hp.task = "forward 1"}
// CHECK: hp.loss
// The weight's gradient, and its sum over the micro-batches.
// SPLIT: "aten.mm.default"{{.*}} {hp.task = "weights 1"}
// SPLIT-NEXT: hp.redistribute {{.*}} {hp.task = "weights 1"} {{.*}} -> tensor<6x6xf32>
// WHOLE: "aten.mm.default"{{.*}} {hp.task = "backward 1"}
// WHOLE-NOT: "weights

// RUN: not %{cut}=split=layers.7 2>&1 | FileCheck %s --check-prefix=NAME
// RUN: not %{cut}=split=layers.0 2>&1 | FileCheck %s --check-prefix=FIRST
// RUN: not %{cut}=schedule=2f2b 2>&1 | FileCheck %s --check-prefix=SCHEDULE
// RUN: not %{cut}=transpose=layers.1 2>&1 | FileCheck %s --check-prefix=BLOCK
// RUN: not %{cut}=share=all 2>&1 | FileCheck %s --check-prefix=ALONE
// RUN: not %{cut}="transpose=inputs share=some" 2>&1 | FileCheck %s --check-prefix=SHARE
// RUN: not %{cut}="transpose=inputs backward=none" 2>&1 | FileCheck %s --check-prefix=BACKWARD
// NAME: --split layers.7: no module of that name {{.*}} names look like 'layers.0'
// FIRST: --split layers.0: the stage before it would be empty
// SCHEDULE: 2f2b
// BLOCK: the block must depend only on the inputs, but it needs the result of 'layers.0'
// ALONE: need --transpose MODULE
// SHARE: is 'all' or 'first', not 'some'
// BACKWARD: is 'recompute' or 'owner', not 'none'

// REDEFINE: %{mesh} = dp=2
// RUN: not %{cut}=schedule=gpipe 2>&1 | FileCheck %s --check-prefix=FLAT
// FLAT: need a pipeline; add an axis such as pp=2

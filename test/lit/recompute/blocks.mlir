// RUN: hp-opt %S/../Inputs/blocks.mlir --hp-recompute=blocks=true | FileCheck %s

// CHECK: %[[X:.*]] = hp.input "x"
// CHECK: "aten.silu.default"
// CHECK-NEXT: %[[Y:.*]] = hp.aten "aten.mm.default"
// CHECK: hp.loss

// A block starts again from its input, just before its backward, and leaves out its last product.
// CHECK: %[[H:.*]] = hp.aten "aten.mm.default"(self = %[[Y]],
// CHECK-NEXT: %[[A:.*]] = hp.aten "aten.silu.default"(self = %[[H]])
// CHECK-NEXT: %[[T:.*]] = hp.aten "aten.permute.default"(self = %[[A]],
// CHECK-NEXT: "aten.mm.default"(self = %[[T]],
// CHECK: "aten.silu_backward.default"({{.*}} self = %[[H]])
// CHECK-NEXT: "aten.permute.default"(self = %[[Y]],
// CHECK: "aten.mm.default"(self = %[[X]],
// CHECK-NEXT: "aten.silu.default"

// A copy runs in the backward of its own stage.
// RUN: hp-opt %S/../Inputs/blocks.mlir --hp-apply-mesh='mesh=pp=2 microbatches=2' --hp-propagate-placements \
// RUN:   --hp-insert-redistributions --hp-cut-stages='schedule=zb-h1 split=layers.1' --hp-recompute=blocks=true \
// RUN:   | grep aten.silu.default | FileCheck %s --check-prefix=TASKS
// TASKS: hp.task = "forward 0"
// TASKS-NEXT: hp.task = "forward 1"
// TASKS-NEXT: hp.task = "backward 1"
// TASKS-NEXT: hp.task = "backward 0"

// RUN: hp-opt %S/../Inputs/tower.mlir --mesh dp=1 --recompute block -o %t.plan 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: warning: --recompute block saves nothing

// RUN: hp-opt %s --hp-recompute=blocks=true | FileCheck %s --check-prefix=INDICES
// INDICES: %[[SORTED:.*]]:2 = hp.aten "aten.sort.default"
// INDICES: hp.loss
// INDICES-NEXT: %[[AGAIN:.*]] = hp.aten "aten.exp.default"(self = %[[SORTED]]#0)
// INDICES-NEXT: "test.backward.default"(result = %[[AGAIN]], indices = %[[SORTED]]#1)
!t = tensor<4xf32>
func.func @step() {
  %w0 = hp.parameter ["layers.0.weight"] : !t
  %w1 = hp.parameter ["layers.1.weight"] : !t
  %0:2 = hp.aten "aten.sort.default"(self = %w0) : (!t) -> (!t, tensor<4xi64>) loc("layers.0")
  %1 = hp.aten "aten.exp.default"(self = %0#0) : (!t) -> !t loc("layers.0")
  %2 = hp.aten "aten.neg.default"(self = %1) : (!t) -> !t loc("layers.0")
  %3 = hp.aten "aten.dot.default"(self = %2, tensor = %w1) : (!t, !t) -> tensor<f32> loc("layers.1")
  hp.loss %3 : tensor<f32>
  %4 = hp.aten "test.backward.default"(result = %1, indices = %0#1) : (!t, tensor<4xi64>) -> !t
  hp.gradient %w0, %4 : !t, !t
  return
}

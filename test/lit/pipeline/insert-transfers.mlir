// RUN: hp-opt %s --hp-insert-transfers --split-input-file --verify-diagnostics | FileCheck %s

!t = tensor<2x3xf32>

// Stages 0 and 2 share a rank. The other rank receives the value once, for all of its tasks.
// CHECK: %[[H:.*]] = hp.aten "test.first.default"
// CHECK-NEXT: %[[COPY:.*]] = hp.transfer %[[H]] {hp.task = "forward 1"}
// CHECK-NEXT: %[[VIEW:.*]] = hp.aten "aten.permute.default"(self = %[[COPY]],
// CHECK-NEXT: %[[Y:.*]] = hp.aten "test.second.default"(x = %[[VIEW]])
// CHECK-NEXT: %[[BACK:.*]] = hp.transfer %[[Y]] {hp.task = "forward 2"}
// CHECK-NEXT: "test.third.default"(x = %[[BACK]], skip = %[[H]])
// CHECK-NEXT: "test.saved.default"(x = %[[COPY]])
func.func @step() attributes {hp.mesh = #hp.mesh<pp(2)>, hp.timeline = [
    array<i64: 0, 0, 0, 0, 0, 1>, array<i64: 1, 0, 1, 0, 1, 2>, array<i64: 0, 0, 2, 0, 2, 3>,
    array<i64: 1, 1, 1, 0, 3, 4>]} {
  %r:2 = hp.microbatches {
    %h = hp.aten "test.first.default"() {hp.task = "forward 0"} : () -> !t
    %v = hp.aten "aten.permute.default"(self = %h, dims = [1, 0]) : (!t) -> tensor<3x2xf32>
    %y = hp.aten "test.second.default"(x = %v) {hp.task = "forward 1"} : (tensor<3x2xf32>) -> !t
    %z = hp.aten "test.third.default"(x = %y, skip = %h) {hp.task = "forward 2"} : (!t, !t) -> !t
    %g = hp.aten "test.saved.default"(x = %h) {hp.task = "backward 1"} : (!t) -> !t
    hp.yield %z, %g : !t, !t
  } : !t, !t
  return
}

// -----

// expected-error@+1 {{needs a timeline and a loop}}
func.func @no_timeline() attributes {hp.mesh = #hp.mesh<pp(2)>} {
  return
}

// -----

func.func @unknown_task() attributes {hp.mesh = #hp.mesh<pp(2)>, hp.timeline = []} {
  hp.microbatches {
    // expected-error@+1 {{has the task "forward 0", which the timeline never runs}}
    %x = hp.input "x" {hp.task = "forward 0"} : tensor<2xf32>
    hp.yield
  }
  return
}

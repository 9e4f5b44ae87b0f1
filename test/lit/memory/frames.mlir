// RUN: hp-opt %s --hp-plan-memory --hp-check-memory | FileCheck %s
// RUN: hp-opt %s --hp-plan-memory | sed 's/array<i64: 64, \([0-9]*\), [0-9]*,/array<i64: 64, \1, \1,/' \
// RUN:   | not hp-opt --hp-check-memory 2>&1 | FileCheck %s --check-prefix=SHARED
// RUN: hp-opt %s --hp-plan-memory | sed 's/hp.in_frames = array<i64: 1>, //' \
// RUN:   | not hp-opt --hp-check-memory 2>&1 | FileCheck %s --check-prefix=BARE

!t = tensor<16xf32>

// Two of the three micro-batches are in flight at once, so the third reuses the first's frame. The
// backward may not work in place on what the forward saved.
// CHECK: hp.arena = 192 {{.*}} hp.frames = [array<i64: 64, [[FIRST:[0-9]+]], {{[0-9]+}}, [[FIRST]]>]
// CHECK: hp.input "x" {hp.in_frames = array<i64: 1>, hp.offsets = array<i64: 0>}
// CHECK: "aten.neg.default"(self = %{{.*}}) {hp.offsets = array<i64: 0>}
// SHARED: frame 1 has no memory of its own for slot 1
// BARE: needs one of the function's frames
func.func @step() attributes {hp.mesh = #hp.mesh<pp(2), mb(3)>, hp.schedule = [
    array<i64: 0, 0, 0, 0, -1>, array<i64: 0, 0, 1, 1, -1>, array<i64: 1, 0, 0, 0, -1>,
    array<i64: 0, 0, 2, 2, -1>, array<i64: 1, 0, 1, 1, -1>, array<i64: 1, 0, 2, 2, -1>]} {
  hp.microbatches {
    hp.task "forward 0"
    %x = hp.input "x" : !t
    hp.task "backward 0"
    %0 = hp.aten "aten.neg.default"(self = %x) : (!t) -> !t
    hp.yield
  }
  return
}

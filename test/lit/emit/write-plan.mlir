// RUN: rm -rf %t && mkdir %t
// RUN: hp-opt %s --hp-plan-memory --hp-write-plan=path=%t/a.plan > /dev/null
// RUN: flatc --json --defaults-json -o %t %{schema} -- %t/a.plan
// RUN: tr -d ' \n' < %t/a.json | FileCheck %s
// RUN: not hp-opt %s --hp-write-plan=path=%t/b.plan 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: not hp-opt %{linear} --hp-plan-memory --hp-write-plan=path=%t/b.plan 2>&1 | FileCheck %s --check-prefix=HIGH
// RUN: not test -e %t/b.plan

// CHECK: version:1,mesh:[{name:"mb",size:2}]
// CHECK-SAME: inputs:[{name:"x",dtype:"Float32",shape:[4],
// A view is no instruction.
// CHECK-SAME: views:[{target:"aten.reshape.default"
// CHECK-SAME: constants:[{value:0,data:[1,0,1]},{value:1,data:[7,0,7,0]}]
// CHECK-SAME: functions:[{name:"prologue"},{name:"microbatch",instructions:[{operation_type:"LoadInput"
// CHECK-SAME: target:"aten.neg.default"
// CHECK-SAME: {name:"epilogue"}]
// CHECK-SAME: schedule:[{function:0,microbatch:0,slot:0,peer:-1},{function:1,microbatch:0,slot:0,peer:-1},
// CHECK-SAME: {function:1,microbatch:1,slot:1,peer:-1},{function:2,microbatch:0,slot:0,peer:-1}]
// CHECK-SAME: "model.py:7:layers.0"
// EARLY: run --hp-plan-memory first
// HIGH: 'hp.parameter' op must be lowered before the plan is written

!rows = tensor<4xf32, #hp.placement<[mb(2) * 2]>>
!column = tensor<4x1xf32, #hp.placement<[mb(2) * 2, 1]>>

func.func @step() attributes {hp.mesh = #hp.mesh<mb(2)>} {
  %mask = hp.constant dense<[true, false, true]> : tensor<3xi1>
  %sevens = hp.constant dense<7> : tensor<2xi16>
  hp.microbatches {
    %x = hp.input "x" : !rows
    %0 = hp.aten "aten.reshape.default"(self = %x, shape = [2, 1]) : (!rows) -> !column
    %1 = hp.aten "aten.neg.default"(self = %0) : (!column) -> !column loc("layers.0"("model.py":7:0))
    hp.yield
  }
  return
}

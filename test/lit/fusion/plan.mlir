// RUN: rm -rf %t && mkdir %t
// RUN: hp-opt %s --mesh dp=1 --report %t/report.json -o %t/fused.plan
// RUN: FileCheck %s --check-prefix=REPORT < %t/report.json
// RUN: hp-opt %s --mesh dp=1 --no-fuse -o %t/plain.plan
// RUN: flatc --json -o %t %{schema} -- %t/fused.plan %t/plain.plan
// RUN: FileCheck %s < %t/fused.json
// RUN: not grep -E 'Fused|kernels' %t/plain.json

// Two equal groups share one kernel, and each keeps its calls.
// CHECK: home_type: "InGroup"
// CHECK: operation_type: "Fused"
// CHECK: target: "aten.exp.default"
// CHECK: target: "aten.neg.default"
// CHECK: operation_type: "Fused"
// CHECK: code:
// CHECK-NOT: code:
// REPORT: "fused_groups": 2
// REPORT: "fused_calls": 4

!t = tensor<8x8xf32>

module attributes {hp.version = 1} {
  func.func @step() {
    %w = hp.parameter ["weight"] : !t
    %x = hp.input "x" : !t
    %0 = hp.aten "aten.mm.default"(self = %x, mat2 = %w) : (!t, !t) -> !t
    %1 = hp.aten "aten.exp.default"(self = %0) : (!t) -> !t
    %2 = hp.aten "aten.neg.default"(self = %1) : (!t) -> !t
    %3 = hp.aten "aten.mm.default"(self = %2, mat2 = %w) : (!t, !t) -> !t
    %4 = hp.aten "aten.exp.default"(self = %3) : (!t) -> !t
    %5 = hp.aten "aten.neg.default"(self = %4) : (!t) -> !t
    %loss = hp.aten "aten.sum.default"(self = %5, dtype = none) : (!t) -> tensor<f32>
    hp.loss %loss : tensor<f32>
    hp.gradient %w, %5 : !t, !t
    return
  }
}

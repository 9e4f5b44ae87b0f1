// A file that is truncated, corrupt, huge or of a later version is refused by name.
// RUN: rm -rf %t && split-file %s %t && cd %t
// DEFINE: %{compile} = not hp-opt --mesh dp=1 -o a.plan

// RUN: head -c 500 %{linear} > cut.mlir
// RUN: %{compile} cut.mlir 2>&1 | FileCheck %s --check-prefix=CUT
// CUT: cut.mlir:7: error:
// CUT: note: cut.mlir is truncated, corrupt or no export; export the model again
// RUN: touch empty.mlir && %{compile} empty.mlir 2>&1 | FileCheck %s --check-prefix=NOTHING
// NOTHING: error: empty.mlir is empty

// RUN: hp-opt %{linear} --mesh dp=1 -o good.plan
// RUN: %{compile} good.plan 2>&1 | FileCheck %s --check-prefix=BINARY
// RUN: %{compile} /dev/zero 2>&1 | FileCheck %s --check-prefix=DEVICE
// RUN: truncate -s 5G huge.mlir && %{compile} huge.mlir 2>&1 | FileCheck %s --check-prefix=HUGE
// RUN: rm huge.mlir
// BINARY: good.plan:1: error: the byte 0x{{..}} does not belong
// DEVICE: /dev/zero is a device
// HUGE: huge.mlir has 5368709120 bytes, but IR has at most 4294967296

// RUN: python3 -c "print('#a = ' + '[' * 10**6)" > deep.mlir
// RUN: %{compile} deep.mlir 2>&1 | FileCheck %s --check-prefix=DEEP
// RUN: not hp-opt deep.mlir --hp-simplify 2>&1 | FileCheck %s --check-prefix=DEEP
// DEEP: deep.mlir:1: error: brackets nest more than 64 deep

// RUN: python3 aliases.py 1 1000 > chain.mlir && python3 aliases.py 10 30 > tree.mlir
// RUN: %{compile} chain.mlir 2>&1 | FileCheck %s --check-prefix=CHAIN
// RUN: %{compile} tree.mlir 2>&1 | FileCheck %s --check-prefix=TREE
// CHAIN: chain.mlir: its attributes nest more than 64 deep
// TREE: tree.mlir: its aliases expand to more than

// RUN: %{compile} newer.mlir 2>&1 | FileCheck %s --check-prefix=NEWER
// RUN: %{compile} shape.mlir 2>&1 | FileCheck %s --check-prefix=SHAPE
// RUN: %{compile} splat.mlir 2>&1 | FileCheck %s --check-prefix=SPLAT
// RUN: %{compile} result.mlir 2>&1 | FileCheck %s --check-prefix=RESULT
// RUN: %{compile} invalid.mlir 2>&1 | FileCheck %s --check-prefix=INVALID
// RUN: %{compile} %{linear} --microbatches 2000000 2>&1 | FileCheck %s --check-prefix=MANY
// RUN: not test -e a.plan
// NEWER: newer.mlir has format version 2, but this release reads up to version 1
// SHAPE: shape.mlir: a tensor has more than 72057594037927936 elements
// SPLAT: splat.mlir: its constants take more than the 1073741824 bytes
// RESULT: result.mlir:2: error: the number of a result has more than 5 digits
// INVALID: model.py:3: error: {{.*}} must be a tensor<2xi64>
// INVALID-NEXT: note: invalid.mlir is truncated, corrupt or no export
// MANY: --microbatches must be from 1 to 1048576

//--- aliases.py
import sys
width, depth = map(int, sys.argv[1:])
print("#a0 = 1")
for level in range(depth):
    print(f"#a{level + 1} = [{', '.join([f'#a{level}'] * width)}]")
print(f"func.func @step() attributes {{x = #a{depth}}} {{ return }}")

//--- newer.mlir
module attributes {hp.version = 2 : i64} {
  hp.not_invented_yet
}

//--- shape.mlir
func.func @step() {
  %w = hp.parameter ["w"] : tensor<0x4294967296x4294967296xf32>
  return
}

//--- splat.mlir
func.func @step() {
  %c = hp.constant dense<1.0> : tensor<1000000x1000000xf32>
  return
}

//--- result.mlir
func.func @step() {
  hp.loss %0#4000000000 : tensor<f32>
  return
}

//--- invalid.mlir
func.func @step() {
  %seed = hp.seed : tensor<3xi64> loc("model.py":3:0)
  return
}

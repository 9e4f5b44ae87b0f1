// RUN: split-file %s %t
// RUN: hp-opt %t/evaluation.mlir --mesh dp=2 -o %t/plan
// RUN: not hp-opt %t/role.mlir --mesh dp=1 -o %t/plan 2>&1 | FileCheck %s --check-prefix=ROLE
// RUN: not hp-opt %t/form.mlir 2>&1 | FileCheck %s --check-prefix=FORM

// An evaluation needs no gradient.
//--- evaluation.mlir
module attributes {hp.inputs = {x = {role = "BatchShare", vocabularies = []}}} {
  func.func @step() {
    %x = hp.input "x" : tensor<2xf64>
    %0 = hp.aten "aten.sum.default"(self = %x, dtype = none) : (tensor<2xf64>) -> tensor<f64>
    hp.loss %0 : tensor<f64>
    return
  }
}

// ROLE: the input 'x' has the unknown role 'Pixels'
//--- role.mlir
module attributes {hp.inputs = {x = {role = "Pixels", vocabularies = []}}} {
  func.func @step() {
    %w = hp.parameter ["w"] : tensor<f32>
    %x = hp.input "x" : tensor<2xf32>
    %0 = hp.aten "aten.sum.default"(self = %x, dtype = none) : (tensor<2xf32>) -> tensor<f32>
    hp.loss %0 : tensor<f32>
    hp.gradient %w, %0 : tensor<f32>, tensor<f32>
    return
  }
}

// FORM: 'hp.inputs' must be a dictionary with each input's role and vocabularies
//--- form.mlir
module attributes {hp.inputs = {x = {role = "Tokens", vocabularies = [array<i64: 0, 4>]}}} {}

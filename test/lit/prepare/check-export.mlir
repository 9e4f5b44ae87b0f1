// RUN: hp-opt %s --hp-check-export --split-input-file --verify-diagnostics
// RUN: hp-opt %{linear} --hp-check-export

// expected-error@+1 {{expected one function}}
module {}

// -----

// expected-error@+1 {{without arguments or results}}
func.func @step(%x: tensor<f32>) {
  return
}

// -----

// expected-error@+1 {{exactly one hp.loss}}
func.func @step() {
  return
}

// -----

// expected-error@+1 {{would train nothing}}
func.func @step() {
  %w = hp.parameter ["w"] : tensor<f32>
  hp.loss %w : tensor<f32>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{does not belong in an export}}
  %m = hp.moment : tensor<4xf32>
  return
}

// -----

func.func @step() {
  %w = hp.parameter ["w"] : tensor<f32>
  // expected-error@+1 {{two tensors have the name 'w'}}
  %b = hp.buffer ["w"] : tensor<f32>
  hp.loss %w : tensor<f32>
  hp.gradient %w, %b : tensor<f32>, tensor<f32>
  return
}

// -----

func.func @step() {
  %w = hp.parameter ["w"] : tensor<f32>
  %x = hp.input "x" : tensor<2xf32>
  // expected-error@+1 {{the input 'x' has two types}}
  %y = hp.input "x" : tensor<3xf32>
  hp.loss %w : tensor<f32>
  hp.gradient %w, %w : tensor<f32>, tensor<f32>
  return
}

// -----

func.func @step() {
  %w = hp.parameter ["w"] : tensor<f32>
  hp.loss %w : tensor<f32>
  hp.gradient %w, %w : tensor<f32>, tensor<f32>
  // expected-error@+1 {{names a tensor that an earlier one named}}
  hp.gradient %w, %w : tensor<f32>, tensor<f32>
  return
}

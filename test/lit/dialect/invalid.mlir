// RUN: hp-opt %s --split-input-file --verify-diagnostics

// expected-error@+1 {{this IR has version 99}}
module attributes {hp.version = 99} {}

// -----

// expected-error@+1 {{unknown attribute 'hp.mash'}}
module attributes {hp.mash = 1} {}

// -----

// expected-error@+1 {{the axis 'dp' appears twice}}
module attributes {hp.mesh = #hp.mesh<dp(2), dp(2)>} {}

// -----

// expected-error@+1 {{a size of at least 1}}
module attributes {hp.mesh = #hp.mesh<dp(0)>} {}

// -----

func.func @step() {
  // expected-error@+1 {{does not have the shape [5]}}
  %x = hp.input "x" : tensor<5xf32, #hp.placement<[dp(2) * 2]>>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{written without a placement}}
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[4]>>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{twice}}
  %x = hp.input "x" : tensor<2x2xf32, #hp.placement<[dp(2), dp(2)]>>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{too large}}
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[4611686018427387904 * dp(4)]>>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{expected 'sum', 'avg', 'max' or 'min'}}
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[4], product [dp(2)]>>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{cannot be partial}}
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[4], sum [dp(2)]>>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{needs a dimension 0}}
  %x = hp.input "x" : tensor<f32>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{needs a replicated tensor}}
  %b = hp.buffer ["b"] : tensor<4xf32, #hp.placement<[dp(2) * 2]>>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{must be a tensor<2xi64>}}
  %s = hp.seed : tensor<1xi64>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{needs a target like}}
  %y = hp.aten "neg"(self = %x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{has the argument "self" twice}}
  %y = hp.aten "aten.neg.default"(self = %x, self = 1) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{cannot take unit}}
  %y = hp.aten "aten.neg.default"(self = unit) : () -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{lists nest at most}}
  %y = hp.aten "aten.neg.default"(self = [[[[[1]]]]]) : () -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{must be a placement for each operand}}
  %y = hp.aten "aten.neg.default"(self = %x) {hp.expects = [#hp.placement<[5]>]} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{must be a permutation}}
  %y = hp.copy %x {hp.orders = [array<i64: 1>]} : tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{must name an hp.parameter}}
  hp.gradient %x, %x : tensor<4xf32>, tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{must name an hp.buffer}}
  hp.assign %x, %x : tensor<4xf32>, tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{needs one shape and element type}}
  %y = hp.redistribute %x : tensor<4xf32> -> tensor<4xf64>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[dp(2) * 2]>>
  // expected-error@+1 {{has the unknown kind}}
  %y = hp.collective gather %x along <dp(2)> : tensor<4xf32, #hp.placement<[dp(2) * 2]>> -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[dp(2) * 2]>>
  // expected-error@+1 {{all_reduce}}
  %y = hp.collective all_reduce %x along <dp(2)> : tensor<4xf32, #hp.placement<[dp(2) * 2]>> -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[dp(2) * 2]>>
  // expected-error@+1 {{needs exactly one hp.wait}}
  %y = hp.start all_gather %x along <dp(2)> : tensor<4xf32, #hp.placement<[dp(2) * 2]>> -> !hp.pending<tensor<4xf32>>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{has a member at 2, before element 4}}
  %b = hp.bucket "b" [#hp.member<["w"] at 0 : tensor<4xf32>>, #hp.member<["v"] at 2 : tensor<4xf32>>] : tensor<16xf32>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{has 4 elements at 14, in a bucket of 16}}
  %b = hp.bucket "b" [#hp.member<["w"] at 14 : tensor<4xf32>>] : tensor<16xf32>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{so it cannot hold}}
  %b = hp.bucket "b" [#hp.member<["w"] at 0 : tensor<4xf64>>] : tensor<16xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[dp(2) * 2]>>
  // expected-error@+1 {{must turn a sharded hp.bucket}}
  %y = hp.unshard %x : tensor<4xf32, #hp.placement<[dp(2) * 2]>> -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  %p = hp.redistribute %x : tensor<4xf32> -> tensor<4xf32, #hp.placement<[4], sum [dp(2)]>>
  // expected-error@+1 {{partial along the same axes}}
  %y = hp.pack %p at [0] : (tensor<4xf32, #hp.placement<[4], sum [dp(2)]>>) -> tensor<16xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  %p = hp.redistribute %x : tensor<4xf32> -> tensor<4xf32, #hp.placement<[4], sum [dp(2)]>>
  // expected-error@+1 {{must not leave a partial gradient}}
  %y = hp.post_backward %p : tensor<4xf32, #hp.placement<[4], sum [dp(2)]>> -> tensor<4xf32, #hp.placement<[4], sum [dp(2)]>>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32, #hp.placement<[dp(2) * 2]>>
  // expected-error@+1 {{would not count each element}}
  %y = hp.squared_norm %x : (tensor<4xf32, #hp.placement<[dp(2) * 2]>>) -> tensor<f64>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  %n = hp.constant dense<1.0> : tensor<f64>
  // expected-error@+1 {{must update an hp.bucket}}
  hp.adamw %x, %x moments %x, %x norm %n : tensor<4xf32>, tensor<f64>
  return
}

// -----

func.func @step() {
  // expected-error@+1 {{differs between micro-batches}}
  %y = hp.microbatches {
    %x = hp.input "x" : tensor<4xf32, #hp.placement<[mb(2) * 2]>>
    hp.yield %x : tensor<4xf32, #hp.placement<[mb(2) * 2]>>
  } : tensor<4xf32, #hp.placement<[mb(2) * 2]>>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  hp.microbatches {
  %p = hp.redistribute %x : tensor<4xf32> -> tensor<4xf32, #hp.placement<[4], sum [mb(2)]>>
  // expected-error@+1 {{it can only be yielded}}
  %s = hp.accumulate %p : tensor<4xf32, #hp.placement<[4], sum [mb(2)]>> -> tensor<4xf32>
  %c = hp.copy %s : tensor<4xf32>
  hp.yield
  }
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{of another shape}}
  %y = hp.pin %x to <[tp(2) * 3]> along <tp(2)> : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @step() {
  %x = hp.input "x" : tensor<4xf32>
  // expected-error@+1 {{uses the axis 'tp', so it must be pinned along it}}
  %y = hp.pin %x to <[tp(2) * 2]> along <cp(2)> : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

// expected-error@+1 {{'hp.target' must be "cpu" or "cuda"}}
module attributes {hp.target = "tpu"} {}

// -----

// expected-error@+1 {{'hp.reduce_dtype' must be f32 or bf16}}
module attributes {hp.reduce_dtype = i64} {}

// -----

func.func @step() {
  %w = hp.parameter ["w"] : tensor<4xf32>
  %g = hp.input "g" : tensor<4xbf16>
  // expected-error@+1 {{needs one shape and element type}}
  hp.gradient %w, %g : tensor<4xf32>, tensor<4xbf16>
  return
}

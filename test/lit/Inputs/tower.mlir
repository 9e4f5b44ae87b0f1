// A tower and two layers, whose loss is the sum of the squares of their output.
func.func @step() {
  %w0 = hp.parameter ["tower.weight"] : tensor<6x6xf32>
  %w1 = hp.parameter ["layers.0.weight"] : tensor<6x6xf32>
  %w2 = hp.parameter ["layers.1.weight"] : tensor<6x6xf32>
  %h0 = hp.input "x" : tensor<8x6xf32>
  %h1 = hp.aten "aten.mm.default"(self = %h0, mat2 = %w0) : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32> loc("tower"("model.py":7:0))
  %h2 = hp.aten "aten.mm.default"(self = %h1, mat2 = %w1) : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32> loc("layers.0"("model.py":7:0))
  %h3 = hp.aten "aten.mm.default"(self = %h2, mat2 = %w2) : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32> loc("layers.1"("model.py":7:0))
  %square = hp.aten "aten.mul.Tensor"(self = %h3, other = %h3) : (tensor<8x6xf32>, tensor<8x6xf32>) -> tensor<8x6xf32>
  %loss = hp.aten "aten.sum.default"(self = %square, dtype = none) : (tensor<8x6xf32>) -> tensor<f32>
  hp.loss %loss : tensor<f32>
  %d3 = hp.aten "aten.mul.Tensor"(self = %h3, other = 2) : (tensor<8x6xf32>) -> tensor<8x6xf32>
  %h2t = hp.aten "aten.permute.default"(self = %h2, dims = [1, 0]) : (tensor<8x6xf32>) -> tensor<6x8xf32>
  %dw2 = hp.aten "aten.mm.default"(self = %h2t, mat2 = %d3) : (tensor<6x8xf32>, tensor<8x6xf32>) -> tensor<6x6xf32> loc("layers.1"("model.py":7:0))
  hp.gradient %w2, %dw2 : tensor<6x6xf32>, tensor<6x6xf32>
  %w2t = hp.aten "aten.permute.default"(self = %w2, dims = [1, 0]) : (tensor<6x6xf32>) -> tensor<6x6xf32>
  %d2 = hp.aten "aten.mm.default"(self = %d3, mat2 = %w2t) : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32> loc("layers.1"("model.py":7:0))
  %h1t = hp.aten "aten.permute.default"(self = %h1, dims = [1, 0]) : (tensor<8x6xf32>) -> tensor<6x8xf32>
  %dw1 = hp.aten "aten.mm.default"(self = %h1t, mat2 = %d2) : (tensor<6x8xf32>, tensor<8x6xf32>) -> tensor<6x6xf32> loc("layers.0"("model.py":7:0))
  hp.gradient %w1, %dw1 : tensor<6x6xf32>, tensor<6x6xf32>
  %w1t = hp.aten "aten.permute.default"(self = %w1, dims = [1, 0]) : (tensor<6x6xf32>) -> tensor<6x6xf32>
  %d1 = hp.aten "aten.mm.default"(self = %d2, mat2 = %w1t) : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32> loc("layers.0"("model.py":7:0))
  %h0t = hp.aten "aten.permute.default"(self = %h0, dims = [1, 0]) : (tensor<8x6xf32>) -> tensor<6x8xf32>
  %dw0 = hp.aten "aten.mm.default"(self = %h0t, mat2 = %d1) : (tensor<6x8xf32>, tensor<8x6xf32>) -> tensor<6x6xf32> loc("tower"("model.py":7:0))
  hp.gradient %w0, %dw0 : tensor<6x6xf32>, tensor<6x6xf32>
  return
}

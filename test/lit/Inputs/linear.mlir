// Two linear layers, whose loss is the sum of their output.
func.func @step() {
  %w0 = hp.parameter ["layers.0.weight"] : tensor<6x6xf32>
  %w1 = hp.parameter ["layers.1.weight"] : tensor<6x6xf32>
  %x = hp.input "x" : tensor<8x6xf32>
  %h = hp.aten "aten.mm.default"(self = %x, mat2 = %w0) : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32> loc("layers.0"("model.py":7:0))
  %y = hp.aten "aten.mm.default"(self = %h, mat2 = %w1) : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32> loc("layers.1"("model.py":7:0))
  %loss = hp.aten "aten.sum.default"(self = %y, dtype = none) : (tensor<8x6xf32>) -> tensor<f32>
  hp.loss %loss : tensor<f32>
  %dy = hp.aten "aten.full.default"(size = [8, 6], fill_value = 1.0, dtype = f32) : () -> tensor<8x6xf32>
  %ht = hp.aten "aten.permute.default"(self = %h, dims = [1, 0]) : (tensor<8x6xf32>) -> tensor<6x8xf32>
  %dw1 = hp.aten "aten.mm.default"(self = %ht, mat2 = %dy) : (tensor<6x8xf32>, tensor<8x6xf32>) -> tensor<6x6xf32>
  hp.gradient %w1, %dw1 : tensor<6x6xf32>, tensor<6x6xf32>
  %w1t = hp.aten "aten.permute.default"(self = %w1, dims = [1, 0]) : (tensor<6x6xf32>) -> tensor<6x6xf32>
  %dh = hp.aten "aten.mm.default"(self = %dy, mat2 = %w1t) : (tensor<8x6xf32>, tensor<6x6xf32>) -> tensor<8x6xf32>
  %xt = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (tensor<8x6xf32>) -> tensor<6x8xf32>
  %dw0 = hp.aten "aten.mm.default"(self = %xt, mat2 = %dh) : (tensor<6x8xf32>, tensor<8x6xf32>) -> tensor<6x6xf32>
  hp.gradient %w0, %dw0 : tensor<6x6xf32>, tensor<6x6xf32>
  return
}

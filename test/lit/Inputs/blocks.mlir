// Two blocks, each a product, a SiLU and a product, whose loss is the sum of their squared output.
!t = tensor<512x512xf32>
func.func @step() {
  %u0 = hp.parameter ["layers.0.up"] : !t
  %v0 = hp.parameter ["layers.0.down"] : !t
  %u1 = hp.parameter ["layers.1.up"] : !t
  %v1 = hp.parameter ["layers.1.down"] : !t
  %x = hp.input "x" : !t
  %h0 = hp.aten "aten.mm.default"(self = %x, mat2 = %u0) : (!t, !t) -> !t loc("layers.0")
  %a0 = hp.aten "aten.silu.default"(self = %h0) : (!t) -> !t loc("layers.0")
  %y0 = hp.aten "aten.mm.default"(self = %a0, mat2 = %v0) : (!t, !t) -> !t loc("layers.0")
  %h1 = hp.aten "aten.mm.default"(self = %y0, mat2 = %u1) : (!t, !t) -> !t loc("layers.1")
  %a1 = hp.aten "aten.silu.default"(self = %h1) : (!t) -> !t loc("layers.1")
  %y1 = hp.aten "aten.mm.default"(self = %a1, mat2 = %v1) : (!t, !t) -> !t loc("layers.1")
  %square = hp.aten "aten.mul.Tensor"(self = %y1, other = %y1) : (!t, !t) -> !t
  %loss = hp.aten "aten.sum.default"(self = %square, dtype = none) : (!t) -> tensor<f32>
  hp.loss %loss : tensor<f32>
  %dy1 = hp.aten "aten.mul.Tensor"(self = %y1, other = 2) : (!t) -> !t
  %a1t = hp.aten "aten.permute.default"(self = %a1, dims = [1, 0]) : (!t) -> !t
  %dv1 = hp.aten "aten.mm.default"(self = %a1t, mat2 = %dy1) : (!t, !t) -> !t loc("layers.1")
  hp.gradient %v1, %dv1 : !t, !t
  %v1t = hp.aten "aten.permute.default"(self = %v1, dims = [1, 0]) : (!t) -> !t
  %da1 = hp.aten "aten.mm.default"(self = %dy1, mat2 = %v1t) : (!t, !t) -> !t loc("layers.1")
  %dh1 = hp.aten "aten.silu_backward.default"(grad_output = %da1, self = %h1) : (!t, !t) -> !t loc("layers.1")
  %y0t = hp.aten "aten.permute.default"(self = %y0, dims = [1, 0]) : (!t) -> !t
  %du1 = hp.aten "aten.mm.default"(self = %y0t, mat2 = %dh1) : (!t, !t) -> !t loc("layers.1")
  hp.gradient %u1, %du1 : !t, !t
  %u1t = hp.aten "aten.permute.default"(self = %u1, dims = [1, 0]) : (!t) -> !t
  %dy0 = hp.aten "aten.mm.default"(self = %dh1, mat2 = %u1t) : (!t, !t) -> !t loc("layers.1")
  %a0t = hp.aten "aten.permute.default"(self = %a0, dims = [1, 0]) : (!t) -> !t
  %dv0 = hp.aten "aten.mm.default"(self = %a0t, mat2 = %dy0) : (!t, !t) -> !t loc("layers.0")
  hp.gradient %v0, %dv0 : !t, !t
  %v0t = hp.aten "aten.permute.default"(self = %v0, dims = [1, 0]) : (!t) -> !t
  %da0 = hp.aten "aten.mm.default"(self = %dy0, mat2 = %v0t) : (!t, !t) -> !t loc("layers.0")
  %dh0 = hp.aten "aten.silu_backward.default"(grad_output = %da0, self = %h0) : (!t, !t) -> !t loc("layers.0")
  %xt = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (!t) -> !t
  %du0 = hp.aten "aten.mm.default"(self = %xt, mat2 = %dh0) : (!t, !t) -> !t loc("layers.0")
  hp.gradient %u0, %du0 : !t, !t
  return
}

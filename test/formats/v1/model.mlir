module attributes {hp.version = 1 : i64, hp.inputs = {"ids" = {role = "Tokens", vocabularies = [array<i64: 0, 3, 7, 0>]}, "labels" = {role = "NextLabels", vocabularies = [array<i64: 0, 3, 7, -100>]}}} {
  func.func @step() {
    %0 = hp.seed : tensor<2xi64>
    %1 = hp.parameter ["embed.weight"] : tensor<7x4xf32>
    %2 = hp.parameter ["blocks.0.weight"] : tensor<4x4xf32>
    %3 = hp.parameter ["blocks.1.weight"] : tensor<4x4xf32>
    %4 = hp.buffer ["calls"] : tensor<f32>
    %5 = hp.constant dense<"0x0000003FABAA2A3F5555553F0000803F"> : tensor<4xf32>
    %6 = hp.input "ids" : tensor<4x3xi64>
    %7 = hp.input "labels" : tensor<4x3xi64>
    %8 = hp.aten "aten.add.Tensor"(self = %4, other = 1, alpha = 1) : (tensor<f32>) -> tensor<f32> loc(""("model.py":19:0))
    %9 = hp.aten "aten.embedding.default"(weight = %1, indices = %6, padding_idx = -1, scale_grad_by_freq = false, sparse = false) : (tensor<7x4xf32>, tensor<4x3xi64>) -> tensor<4x3x4xf32> loc("embed"("model.py":20:0))
    %10 = hp.aten "aten.mul.Tensor"(self = %9, other = %5) : (tensor<4x3x4xf32>, tensor<4xf32>) -> tensor<4x3x4xf32> loc(""("model.py":20:0))
    %11 = hp.aten "aten.arange.default"(end = 4, dtype = i64) : () -> tensor<4xi64> loc(""("model.py":20:0))
    %12 = hp.aten "aten.arange.default"(end = 3, dtype = i64) : () -> tensor<3xi64> loc(""("model.py":20:0))
    %13 = hp.aten "aten.arange.default"(end = 4, dtype = i64) : () -> tensor<4xi64> loc(""("model.py":20:0))
    %14 = hp.aten "hyperplan.dropout.default"(self = %10, positions = [%11, %12, %13], global_shape = [4, 3, 4], p = 0.25, seed = %0, stream = 0) : (tensor<4x3x4xf32>, tensor<4xi64>, tensor<3xi64>, tensor<4xi64>, tensor<2xi64>) -> tensor<4x3x4xf32> loc(""("model.py":20:0))
    %15 = hp.aten "aten.reshape.default"(self = %14, shape = [12, 4]) : (tensor<4x3x4xf32>) -> tensor<12x4xf32> loc(""("model.py":20:0))
    %16 = hp.aten "aten.permute.default"(self = %2, dims = [1, 0]) : (tensor<4x4xf32>) -> tensor<4x4xf32> loc("blocks.0"("model.py":22:0))
    %17 = hp.aten "aten.mm.default"(self = %15, mat2 = %16) : (tensor<12x4xf32>, tensor<4x4xf32>) -> tensor<12x4xf32> loc("blocks.0"("model.py":22:0))
    %18 = hp.aten "aten.tanh.default"(self = %17) : (tensor<12x4xf32>) -> tensor<12x4xf32> loc(""("model.py":22:0))
    %19 = hp.aten "aten.permute.default"(self = %3, dims = [1, 0]) : (tensor<4x4xf32>) -> tensor<4x4xf32> loc("blocks.1"("model.py":22:0))
    %20 = hp.aten "aten.mm.default"(self = %18, mat2 = %19) : (tensor<12x4xf32>, tensor<4x4xf32>) -> tensor<12x4xf32> loc("blocks.1"("model.py":22:0))
    %21 = hp.aten "aten.tanh.default"(self = %20) : (tensor<12x4xf32>) -> tensor<12x4xf32> loc(""("model.py":22:0))
    %22 = hp.aten "aten.permute.default"(self = %1, dims = [1, 0]) : (tensor<7x4xf32>) -> tensor<4x7xf32> loc(""("model.py":23:0))
    %23 = hp.aten "aten.mm.default"(self = %21, mat2 = %22) : (tensor<12x4xf32>, tensor<4x7xf32>) -> tensor<12x7xf32> loc(""("model.py":23:0))
    %24 = hp.aten "aten.reshape.default"(self = %7, shape = [12]) : (tensor<4x3xi64>) -> tensor<12xi64> loc(""("model.py":23:0))
    %25:2 = hp.aten "hyperplan.cross_entropy.default"(logits = %23, labels = %24, ignore_index = -100) : (tensor<12x7xf32>, tensor<12xi64>) -> (tensor<12xf32>, tensor<12xf64>) loc(""("model.py":23:0))
    %26 = hp.aten "aten.sum.default"(self = %25#0, dtype = none) : (tensor<12xf32>) -> tensor<f32> loc(""("model.py":23:0))
    %27 = hp.aten "aten.ne.Scalar"(self = %24, other = -100) : (tensor<12xi64>) -> tensor<12xi1> loc(""("model.py":23:0))
    %28 = hp.aten "aten.sum.default"(self = %27, dtype = none) : (tensor<12xi1>) -> tensor<i64> loc(""("model.py":23:0))
    %29 = hp.aten "aten.div.Tensor"(self = %26, other = %28) : (tensor<f32>, tensor<i64>) -> tensor<f32> loc(""("model.py":23:0))
    hp.loss %29 : tensor<f32> loc(""("model.py":23:0))
    %30 = hp.aten "aten.full.default"(size = [], fill_value = 1, dtype = f32) : () -> tensor<f32> loc(""("model.py":23:0))
    %31 = hp.aten "aten.div.Tensor"(self = %30, other = %28) : (tensor<f32>, tensor<i64>) -> tensor<f32> loc(""("model.py":23:0))
    %32 = hp.aten "aten.expand.default"(self = %31, size = [12], implicit = false) : (tensor<f32>) -> tensor<12xf32> loc(""("model.py":23:0))
    %33 = hp.aten "hyperplan.cross_entropy_backward.default"(grad = %32, logits = %23, logsumexp = %25#1, labels = %24, ignore_index = -100, columns = none, classes = none) : (tensor<12xf32>, tensor<12x7xf32>, tensor<12xf64>, tensor<12xi64>) -> tensor<12x7xf32> loc(""("model.py":23:0))
    %34 = hp.aten "aten.permute.default"(self = %33, dims = [1, 0]) : (tensor<12x7xf32>) -> tensor<7x12xf32> loc(""("model.py":23:0))
    %35 = hp.aten "aten.mm.default"(self = %34, mat2 = %21) : (tensor<7x12xf32>, tensor<12x4xf32>) -> tensor<7x4xf32> loc(""("model.py":23:0))
    %36 = hp.aten "aten.mm.default"(self = %33, mat2 = %1) : (tensor<12x7xf32>, tensor<7x4xf32>) -> tensor<12x4xf32> loc(""("model.py":23:0))
    %37 = hp.aten "aten.tanh_backward.default"(grad_output = %36, output = %21) : (tensor<12x4xf32>, tensor<12x4xf32>) -> tensor<12x4xf32> loc(""("model.py":22:0))
    %38 = hp.aten "aten.permute.default"(self = %37, dims = [1, 0]) : (tensor<12x4xf32>) -> tensor<4x12xf32> loc("blocks.1"("model.py":22:0))
    %39 = hp.aten "aten.mm.default"(self = %38, mat2 = %18) : (tensor<4x12xf32>, tensor<12x4xf32>) -> tensor<4x4xf32> loc("blocks.1"("model.py":22:0))
    hp.gradient %3, %39 : tensor<4x4xf32>, tensor<4x4xf32> loc("blocks.1"("model.py":22:0))
    %40 = hp.aten "aten.mm.default"(self = %37, mat2 = %3) : (tensor<12x4xf32>, tensor<4x4xf32>) -> tensor<12x4xf32> loc("blocks.1"("model.py":22:0))
    %41 = hp.aten "aten.tanh_backward.default"(grad_output = %40, output = %18) : (tensor<12x4xf32>, tensor<12x4xf32>) -> tensor<12x4xf32> loc(""("model.py":22:0))
    %42 = hp.aten "aten.permute.default"(self = %41, dims = [1, 0]) : (tensor<12x4xf32>) -> tensor<4x12xf32> loc("blocks.0"("model.py":22:0))
    %43 = hp.aten "aten.mm.default"(self = %42, mat2 = %15) : (tensor<4x12xf32>, tensor<12x4xf32>) -> tensor<4x4xf32> loc("blocks.0"("model.py":22:0))
    hp.gradient %2, %43 : tensor<4x4xf32>, tensor<4x4xf32> loc("blocks.0"("model.py":22:0))
    %44 = hp.aten "aten.mm.default"(self = %41, mat2 = %2) : (tensor<12x4xf32>, tensor<4x4xf32>) -> tensor<12x4xf32> loc("blocks.0"("model.py":22:0))
    %45 = hp.aten "aten.reshape.default"(self = %44, shape = [4, 3, 4]) : (tensor<12x4xf32>) -> tensor<4x3x4xf32> loc(""("model.py":20:0))
    %46 = hp.aten "hyperplan.dropout.default"(self = %45, positions = [%11, %12, %13], global_shape = [4, 3, 4], p = 0.25, seed = %0, stream = 0) : (tensor<4x3x4xf32>, tensor<4xi64>, tensor<3xi64>, tensor<4xi64>, tensor<2xi64>) -> tensor<4x3x4xf32> loc(""("model.py":20:0))
    %47 = hp.aten "aten.mul.Tensor"(self = %46, other = %5) : (tensor<4x3x4xf32>, tensor<4xf32>) -> tensor<4x3x4xf32> loc(""("model.py":20:0))
    %48 = hp.aten "aten.embedding_dense_backward.default"(grad_output = %47, indices = %6, num_weights = 7, padding_idx = -1, scale_grad_by_freq = false) : (tensor<4x3x4xf32>, tensor<4x3xi64>) -> tensor<7x4xf32> loc("embed"("model.py":20:0))
    %49 = hp.aten "aten.add.Tensor"(self = %35, other = %48, alpha = 1) : (tensor<7x4xf32>, tensor<7x4xf32>) -> tensor<7x4xf32> loc("embed"("model.py":20:0))
    hp.gradient %1, %49 : tensor<7x4xf32>, tensor<7x4xf32> loc("embed"("model.py":20:0))
    hp.assign %4, %8 : tensor<f32>, tensor<f32> loc(""("model.py":19:0))
    return
  }
}

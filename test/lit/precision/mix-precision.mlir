// RUN: hp-opt %s --hp-mix-precision=param-dtype=bf16 --split-input-file | FileCheck %s
// RUN: hp-opt %s --hp-mix-precision="param-dtype=torch.bfloat16 reduce-dtype=BF16" --split-input-file | FileCheck %s --check-prefix=NARROW

!x = tensor<4x8xf32>
!w = tensor<8x8xf32>
!row = tensor<4x1xf32>

// The statistic, what leads to it and what applies it are wide. So is the loss.
// CHECK-LABEL: @norm() attributes {hp.param_dtype = bf16, hp.reduce_dtype = f32}
// CHECK-NEXT: %[[W:.*]] = hp.parameter ["w"] {hp.master = f32} : tensor<8x8xbf16>
// CHECK-NEXT: hp.parameter ["unused"] : tensor<8x8xf32>
// CHECK-NEXT: hp.input "x" : tensor<4x8xf32>
// CHECK-NEXT: %[[X:.*]] = hp.aten "aten._to_copy.default"({{.*}} dtype = bf16)
// CHECK-NEXT: %[[H:.*]] = hp.aten "aten.mm.default"(self = %[[X]], mat2 = %[[W]]) {{.*}} -> tensor<4x8xbf16>
// CHECK-NEXT: %[[WIDE:.*]] = hp.aten "aten._to_copy.default"(self = %[[H]], dtype = f32)
// CHECK-NEXT: "aten.mul.Tensor"(self = %[[WIDE]], other = %[[WIDE]])
// CHECK-NEXT: "aten.sum.dim_IntList"{{.*}} -> tensor<4x1xf32>
// CHECK-NEXT: %[[RSTD:.*]] = hp.aten "aten.rsqrt.default"{{.*}} -> tensor<4x1xf32>
// CHECK-NEXT: "aten.mul.Tensor"(self = %[[WIDE]], other = %[[RSTD]])
// CHECK-NEXT: "aten._to_copy.default"({{.*}} dtype = bf16)
// CHECK-NEXT: "aten.add.Tensor"({{.*}} other = %[[H]]) {{.*}} -> tensor<4x8xbf16>
// CHECK-NEXT: %[[Y:.*]] = hp.aten "aten.mm.default"{{.*}} -> tensor<4x8xbf16>
// CHECK-NEXT: "aten._to_copy.default"(self = %[[Y]], dtype = f32)
// CHECK-NEXT: "aten.tanh.default"{{.*}} -> tensor<4x8xf32>
// CHECK-NEXT: "aten.sum.default"
// CHECK-NEXT: hp.loss {{.*}} : tensor<f32>
// The backward widens the saved value again, and reads the input's one cast.
// CHECK-NEXT: "aten._to_copy.default"(self = %[[Y]], dtype = f32)
// CHECK-NEXT: "aten.sigmoid.default"{{.*}} -> tensor<4x8xf32>
// CHECK-NEXT: %[[DY:.*]] = hp.aten "aten._to_copy.default"({{.*}} dtype = bf16)
// CHECK-NEXT: %[[XT:.*]] = hp.aten "aten.permute.default"(self = %[[X]],
// CHECK-NEXT: %[[DW:.*]] = hp.aten "aten.mm.default"(self = %[[XT]], mat2 = %[[DY]])
// CHECK-NEXT: hp.gradient %[[W]], %[[DW]] : tensor<8x8xbf16>, tensor<8x8xbf16>
func.func @norm() {
  %w = hp.parameter ["w"] : !w
  %unused = hp.parameter ["unused"] : !w
  %x = hp.input "x" : !x
  %h = hp.aten "aten.mm.default"(self = %x, mat2 = %w) : (!x, !w) -> !x
  %square = hp.aten "aten.mul.Tensor"(self = %h, other = %h) : (!x, !x) -> !x
  %sum = hp.aten "aten.sum.dim_IntList"(self = %square, dim = [1], keepdim = true) : (!x) -> !row
  %rstd = hp.aten "aten.rsqrt.default"(self = %sum) : (!row) -> !row
  %unit = hp.aten "aten.mul.Tensor"(self = %h, other = %rstd) : (!x, !row) -> !x
  %residual = hp.aten "aten.add.Tensor"(self = %unit, other = %h) : (!x, !x) -> !x
  %y = hp.aten "aten.mm.default"(self = %residual, mat2 = %w) : (!x, !w) -> !x
  %terms = hp.aten "aten.tanh.default"(self = %y) : (!x) -> !x
  %loss = hp.aten "aten.sum.default"(self = %terms) : (!x) -> tensor<f32>
  hp.loss %loss : tensor<f32>
  %dy = hp.aten "aten.sigmoid.default"(self = %y) : (!x) -> !x
  %xt = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (!x) -> tensor<8x4xf32>
  %dw = hp.aten "aten.mm.default"(self = %xt, mat2 = %dy) : (tensor<8x4xf32>, !x) -> !w
  hp.gradient %w, %dw : !w, !w
  return
}

// -----

!s = tensor<4x4xf32>
!hidden = tensor<4x4xi1>

// Angles are rounded only as cosines. Masks stay finite, and softmax and buffers are wide.
// CHECK-LABEL: @without_weights
// CHECK: "aten.mm.default"{{.*}} -> tensor<4x4xf32>
// CHECK-NEXT: "aten.cos.default"{{.*}} -> tensor<4x4xf32>
// CHECK-NEXT: "aten._to_copy.default"({{.*}} dtype = bf16)
// CHECK-NEXT: "aten.mul.Tensor"{{.*}} -> tensor<4x4xbf16>
// CHECK-NEXT: "aten.masked_fill.Scalar"({{.*}} value = -3.3895313892515355E+38 : f64) {{.*}} -> tensor<4x4xbf16>
// CHECK-NEXT: "aten.full.default"(size = [4, 4], fill_value = -3.3895313892515355E+38 : f64, dtype = bf16)
// CHECK-NEXT: "aten.where.self"{{.*}} -> tensor<4x4xbf16>
// CHECK-NEXT: %[[BOUNDED:.*]] = hp.aten "aten.clamp.default"(self = %[[MASK:.*]], min = -3.38953
// CHECK-NEXT: %[[INFINITE:.*]] = hp.aten "aten.isinf.default"(self = %[[MASK]])
// CHECK-NEXT: "aten.where.self"(condition = %[[INFINITE]], self = %[[MASK]], other = %[[BOUNDED]])
// CHECK-NEXT: "aten._to_copy.default"({{.*}} dtype = bf16)
// CHECK-NEXT: "aten.addmm.default"{{.*}} -> tensor<4x4xbf16>
// CHECK-NEXT: "aten._to_copy.default"({{.*}} dtype = f32)
// CHECK-NEXT: "aten._softmax.default"{{.*}} -> tensor<4x4xf32>
// CHECK-NEXT: hp.assign {{.*}} : tensor<4x4xf32>, tensor<4x4xf32>
func.func @without_weights() {
  %w = hp.parameter ["w"] : !s
  %seen = hp.buffer ["seen"] : !s
  %mask = hp.input "mask" : !s
  %hidden = hp.input "hidden" : !hidden
  %steps = hp.constant dense<1001.0> : !s
  %angles = hp.aten "aten.mm.default"(self = %steps, mat2 = %steps) : (!s, !s) -> !s
  %cos = hp.aten "aten.cos.default"(self = %angles) : (!s) -> !s
  %0 = hp.aten "aten.mul.Tensor"(self = %w, other = %cos) : (!s, !s) -> !s
  %1 = hp.aten "aten.masked_fill.Scalar"(self = %0, mask = %hidden, value = -3.4028234663852886e+38) : (!s, !hidden) -> !s
  %lowest = hp.aten "aten.full.default"(size = [4, 4], fill_value = -3.4028234663852886e+38, dtype = f32) : () -> !s
  %2 = hp.aten "aten.where.self"(condition = %hidden, self = %lowest, other = %1) : (!hidden, !s, !s) -> !s
  %3 = hp.aten "aten.addmm.default"(self = %mask, mat1 = %2, mat2 = %w) : (!s, !s, !s) -> !s
  %4 = hp.aten "aten._softmax.default"(self = %3, dim = 1, half_to_float = false) : (!s) -> !s
  hp.assign %seen, %4 : !s, !s
  return
}

// -----

!logits = tensor<4x8xf32>
!rows = tensor<4xf32>

// The logits are never widened, and the losses never narrowed.
// CHECK-LABEL: @cross_entropy
// CHECK-NOT: _to_copy
// CHECK: "hyperplan.cross_entropy.default"{{.*}} : (tensor<4x8xbf16>, tensor<4xi64>) -> (tensor<4xf32>, tensor<4xf64>)
// CHECK-NOT: _to_copy
// CHECK: "hyperplan.cross_entropy_backward.default"{{.*}} : (tensor<4xf32>, tensor<4x8xbf16>, tensor<4xf64>, tensor<4xi64>) -> tensor<4x8xbf16>
// CHECK-NEXT: hp.gradient
func.func @cross_entropy() {
  %w = hp.parameter ["w"] : !logits
  %labels = hp.input "labels" : tensor<4xi64>
  %logits = hp.aten "aten.tanh.default"(self = %w) : (!logits) -> !logits
  %0:2 = hp.aten "hyperplan.cross_entropy.default"(logits = %logits, labels = %labels) : (!logits, tensor<4xi64>) -> (!rows, tensor<4xf64>)
  %loss = hp.aten "aten.dot.default"(self = %0#0, tensor = %0#0) : (!rows, !rows) -> tensor<f32>
  hp.loss %loss : tensor<f32>
  %d = hp.aten "hyperplan.cross_entropy_backward.default"(grad = %0#0, logits = %logits, logsumexp = %0#1, labels = %labels) : (!rows, !logits, tensor<4xf64>, tensor<4xi64>) -> !logits
  hp.gradient %w, %d : !logits, !logits
  return
}

// -----

!whole = tensor<4x4xf32>
!rows = tensor<4x4xf32, #hp.placement<[tp(2) * 2, 4]>>
!columns = tensor<4x4xf32, #hp.placement<[4, tp(2) * 2]>>
!terms = tensor<4x4xf32, #hp.placement<[4, 4], sum [tp(2)]>>

// Terms are summed in the type for reductions, and the sum is gathered in bfloat16.
// CHECK-LABEL: @collectives
// CHECK: "aten.mm.default"{{.*}} -> tensor<4x4xbf16, {{.*}}sum
// CHECK-NEXT: "aten._to_copy.default"({{.*}} dtype = f32)
// CHECK-NEXT: hp.redistribute {{.*}} -> tensor<4x4xf32,
// CHECK-NEXT: "aten._to_copy.default"({{.*}} dtype = bf16)
// CHECK-NEXT: hp.redistribute {{.*}} -> tensor<4x4xbf16>
// CHECK-NEXT: "aten._to_copy.default"({{.*}} dtype = f32)
// CHECK-NEXT: "test.mystery.default"({{.*}}) {hp.fallback = 32 : i64} : (tensor<4x4xf32>) -> tensor<f32>
// NARROW-LABEL: @collectives
// NARROW: "aten.mm.default"
// NARROW-NEXT: hp.redistribute {{.*}} -> tensor<4x4xbf16,
// NARROW-NEXT: hp.redistribute {{.*}} -> tensor<4x4xbf16>
func.func @collectives() {
  %a = hp.parameter ["a"] : !columns
  %b = hp.parameter ["b"] : !rows
  %0 = hp.aten "aten.mm.default"(self = %a, mat2 = %b) : (!columns, !rows) -> !terms
  %1 = hp.redistribute %0 : !terms -> !rows
  %2 = hp.redistribute %1 : !rows -> !whole
  %3 = hp.aten "test.mystery.default"(self = %2) {hp.fallback = 64} : (!whole) -> tensor<f32>
  hp.loss %3 : tensor<f32>
  return
}

// -----

// A value is compared with its maximum in the type of the narrower of the two.
// CHECK-LABEL: @ties
// CHECK: %[[EXP:.*]] = hp.aten "aten.exp.default"{{.*}} -> tensor<4xf32>
// CHECK-NEXT: %[[ROUNDED:.*]] = hp.aten "aten._to_copy.default"(self = %[[EXP]], dtype = bf16)
// CHECK-NEXT: %[[MAX:.*]] = hp.aten "aten.amax.default"(self = %[[ROUNDED]],
// CHECK: "aten.eq.Tensor"(self = %[[ROUNDED]], other = %[[MAX]])
!v = tensor<4xf32>
!one = tensor<1xf32>
func.func @ties() {
  %w = hp.parameter ["w"] : !v
  %0 = hp.aten "aten.exp.default"(self = %w) : (!v) -> !v
  %1 = hp.aten "aten.amax.default"(self = %0, dim = [0], keepdim = true) : (!v) -> !one
  %2 = hp.aten "aten.dot.default"(self = %1, tensor = %1) : (!one, !one) -> tensor<f32>
  hp.loss %2 : tensor<f32>
  %3 = hp.aten "aten.eq.Tensor"(self = %0, other = %1) : (!v, !one) -> tensor<4xi1>
  %4 = hp.aten "aten._to_copy.default"(self = %3, dtype = f32) : (tensor<4xi1>) -> !v
  hp.gradient %w, %4 : !v, !v
  return
}

// -----

// A model that was traced in bfloat16 keeps its own casts, and trained weights gain masters.
// CHECK-LABEL: @already_narrow
// CHECK-NEXT: hp.parameter ["w"] {hp.master = f32} : tensor<4xbf16>
// CHECK-NEXT: hp.parameter ["frozen"] : tensor<4xbf16>
// CHECK-NEXT: "aten._to_copy.default"({{.*}} dtype = f32)
// CHECK-NEXT: "aten.dot.default"{{.*}} -> tensor<f32>
!v = tensor<4xbf16>
func.func @already_narrow() {
  %w = hp.parameter ["w"] : !v
  %frozen = hp.parameter ["frozen"] : !v
  %0 = hp.aten "aten._to_copy.default"(self = %w, dtype = f32) : (!v) -> tensor<4xf32>
  %1 = hp.aten "aten.dot.default"(self = %0, tensor = %0) : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>
  hp.loss %1 : tensor<f32>
  hp.gradient %w, %frozen : !v, !v
  return
}

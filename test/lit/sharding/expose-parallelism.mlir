// RUN: hp-opt %s --hp-expose-parallelism --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s

!table = tensor<101x8xf32>
!tokens = tensor<2x6xi64>
!vectors = tensor<2x6x8xf32>

// CHECK-LABEL: @embedding
// CHECK: %[[ROWS:.*]] = hp.aten "aten.arange.default"(end = 101, dtype = i64) {{.*}} loc("embed")
// CHECK-NEXT: %[[OUT:.*]] = hp.aten "hyperplan.embedding.default"(weight = %0, indices = %1, rows = %[[ROWS]], num_weights = 101) {{.*}} loc("embed")
// CHECK-NEXT: %[[ROWS:.*]] = hp.aten "aten.arange.default"(end = 101,
// CHECK-NEXT: %[[GRAD:.*]] = hp.aten "hyperplan.embedding_backward.default"(grad = %[[OUT]], indices = %1, rows = %[[ROWS]], num_weights = 101, padding_idx = 3)
// CHECK-NEXT: "aten.embedding_dense_backward.default"({{.*}} scale_grad_by_freq = true)
// CHECK-NEXT: hp.gradient %0, %[[GRAD]]
func.func @embedding() attributes {hp.mesh = #hp.mesh<tp(4)>} {
  %w = hp.parameter ["w"] : !table
  %x = hp.input "x" : !tokens
  %0 = hp.aten "aten.embedding.default"(weight = %w, indices = %x, padding_idx = 3, scale_grad_by_freq = false, sparse = false) : (!table, !tokens) -> !vectors loc("embed")
  %1 = hp.aten "aten.embedding_dense_backward.default"(grad_output = %0, indices = %x, num_weights = 101, padding_idx = 3, scale_grad_by_freq = false) : (!vectors, !tokens) -> !table
  %2 = hp.aten "aten.embedding_dense_backward.default"(grad_output = %0, indices = %x, num_weights = 101, padding_idx = 3, scale_grad_by_freq = true) : (!vectors, !tokens) -> !table
  hp.gradient %w, %1 : !table, !table
  return
}

!logits = tensor<6x5xbf16>

// CHECK-LABEL: @loss
// CHECK: %[[MAX:.*]] = hp.aten "hyperplan.row_maximum.default"(logits = %0) : {{.*}} -> tensor<6xf32>
// CHECK-NEXT: %[[COLUMNS:.*]] = hp.aten "aten.arange.default"(end = 5,
// CHECK-NEXT: %[[SUMS:.*]]:2 = hp.aten "hyperplan.cross_entropy_sums.default"(logits = %0, maximum = %[[MAX]], labels = %1, ignore_index = -100, columns = %[[COLUMNS]], classes = 5)
// CHECK-NEXT: %[[LOG:.*]] = hp.aten "aten.log.default"(self = %[[SUMS]]#0)
// CHECK-NEXT: %[[WIDE:.*]] = hp.aten "aten._to_copy.default"(self = %[[MAX]], dtype = f64)
// CHECK-NEXT: %[[LSE:.*]] = hp.aten "aten.add.Tensor"(self = %[[LOG]], other = %[[WIDE]],
// CHECK-NEXT: %[[ALL:.*]] = hp.aten "aten.sub.Tensor"(self = %[[LOG]], other = %[[SUMS]]#1,
// CHECK-NEXT: %[[IGNORED:.*]] = hp.aten "aten.eq.Scalar"(self = %1, other = -100)
// CHECK-NEXT: %[[LOSSES:.*]] = hp.aten "aten.masked_fill.Scalar"(self = %[[ALL]], mask = %[[IGNORED]], value = 0)
// CHECK-NEXT: %[[COLUMNS:.*]] = hp.aten "aten.arange.default"(end = 5,
// CHECK-NEXT: "hyperplan.cross_entropy_backward.default"(grad = %[[LOSSES]], logits = %0, logsumexp = %[[LSE]], labels = %1, ignore_index = -100, columns = %[[COLUMNS]], classes = 5)
func.func @loss() attributes {hp.mesh = #hp.mesh<tp(4)>} {
  %x = hp.input "x" : !logits
  %y = hp.input "y" : tensor<6xi64>
  %0:2 = hp.aten "hyperplan.cross_entropy.default"(logits = %x, labels = %y, ignore_index = -100) : (!logits, tensor<6xi64>) -> (tensor<6xf32>, tensor<6xf64>)
  %1 = hp.aten "hyperplan.cross_entropy_backward.default"(grad = %0#0, logits = %x, logsumexp = %0#1, labels = %y, ignore_index = -100, columns = none, classes = none) : (tensor<6xf32>, !logits, tensor<6xf64>, tensor<6xi64>) -> !logits
  return
}

!q = tensor<1x8x6x4xf32>
!kv = tensor<1x2x6x4xf32>
!lse = tensor<1x8x6xf32>

// Without tp, the vocabulary and the key heads stay as they are.
// CHECK-LABEL: @positions
// CHECK: %[[AT:.*]] = hp.aten "aten.arange.default"(end = 6,
// CHECK-NEXT: "hyperplan.attention.default"(query = %0, key = %1, value = %1, {{.*}}, positions = %[[AT]])
// CHECK-NEXT: %[[AT:.*]] = hp.aten "aten.arange.default"(end = 6,
// CHECK-NEXT: "hyperplan.attention_backward.default"({{.*}}, positions = %[[AT]])
// CHECK-NEXT: "hyperplan.attention.default"({{.*}}, causal = false, scale = 5.000000e-01 : f64) :
// CHECK: "aten.embedding.default"
func.func @positions() attributes {hp.mesh = #hp.mesh<cp(4), tp(1)>} {
  %q = hp.input "q" : !q
  %k = hp.input "k" : !kv
  %0:2 = hp.aten "hyperplan.attention.default"(query = %q, key = %k, value = %k, mask = none, causal = true, scale = 0.5) : (!q, !kv, !kv) -> (!q, !lse)
  %1:3 = hp.aten "hyperplan.attention_backward.default"(grad = %q, query = %q, key = %k, value = %k, output = %0#0, logsumexp = %0#1, mask = none, causal = true, scale = 0.5, positions = none) : (!q, !q, !kv, !kv, !q, !lse) -> (!q, !kv, !kv)
  %2:2 = hp.aten "hyperplan.attention.default"(query = %q, key = %k, value = %k, mask = none, causal = false, scale = 0.5) : (!q, !kv, !kv) -> (!q, !lse)
  %w = hp.parameter ["w"] : !table
  %x = hp.input "x" : !tokens
  %3 = hp.aten "aten.embedding.default"(weight = %w, indices = %x) : (!table, !tokens) -> !vectors
  return
}

// Two copies of each key head do for four ranks, and the backward reads the forward's.
// CHECK-LABEL: @repeat
// CHECK: "aten.reshape.default"(self = %1, shape = [1, 2, 1, 6, 4])
// CHECK-NEXT: "aten.expand.default"({{.*}} size = [1, 2, 2, 6, 4],
// CHECK-NEXT: %[[K:.*]] = hp.aten "aten.reshape.default"({{.*}} shape = [1, 4, 6, 4])
// CHECK: %[[V:.*]] = hp.aten "aten.reshape.default"({{.*}} shape = [1, 4, 6, 4])
// CHECK-NEXT: "hyperplan.attention.default"(query = %0, key = %[[K]], value = %[[V]], {{.*}} scale = 5.000000e-01 : f64) :
// CHECK-NEXT: %[[GRADS:.*]]:3 = hp.aten "hyperplan.attention_backward.default"(grad = %0, query = %0, key = %[[K]], value = %[[V]],
// CHECK-NEXT: %[[APART:.*]] = hp.aten "aten.reshape.default"(self = %[[GRADS]]#1, shape = [1, 2, 2, 6, 4])
// CHECK-NEXT: %[[GRAD_K:.*]] = hp.aten "aten.sum.dim_IntList"(self = %[[APART]], dim = [2],
// CHECK-NEXT: %[[APART:.*]] = hp.aten "aten.reshape.default"(self = %[[GRADS]]#2,
// CHECK-NEXT: %[[GRAD_V:.*]] = hp.aten "aten.sum.dim_IntList"(self = %[[APART]], dim = [2],
// CHECK-NEXT: hp.gradient %1, %[[GRAD_K]]
// CHECK-NEXT: hp.gradient %2, %[[GRAD_V]]
func.func @repeat() attributes {hp.mesh = #hp.mesh<tp(4)>} {
  %q = hp.input "q" : !q
  %k = hp.parameter ["k"] : !kv
  %v = hp.parameter ["v"] : !kv
  %0:2 = hp.aten "hyperplan.attention.default"(query = %q, key = %k, value = %v, mask = none, causal = true, scale = 0.5) : (!q, !kv, !kv) -> (!q, !lse)
  %1:3 = hp.aten "hyperplan.attention_backward.default"(grad = %q, query = %q, key = %k, value = %v, output = %0#0, logsumexp = %0#1, mask = none, causal = true, scale = 0.5) : (!q, !q, !kv, !kv, !q, !lse) -> (!q, !kv, !kv)
  hp.gradient %k, %1#1 : !kv, !kv
  hp.gradient %v, %1#2 : !kv, !kv
  return
}

// No number of copies divides by three. Two heads would leave a rank idle, but four would not.
// CHECK-LABEL: @uneven
// CHECK: "hyperplan.attention.default"({{.*}}) : (tensor<1x8x6x4xf32>, tensor<1x8x6x4xf32>, tensor<1x8x6x4xf32>)
// CHECK-NEXT: "hyperplan.attention.default"(query = %0, key = %2, value = %2,
func.func @uneven() attributes {hp.mesh = #hp.mesh<tp(3)>} {
  %q = hp.input "q" : !q
  %two = hp.input "two" : !kv
  %four = hp.input "four" : tensor<1x4x6x4xf32>
  %0:2 = hp.aten "hyperplan.attention.default"(query = %q, key = %two, value = %two, mask = none, causal = true, scale = 0.5) : (!q, !kv, !kv) -> (!q, !lse)
  %1:2 = hp.aten "hyperplan.attention.default"(query = %q, key = %four, value = %four, mask = none, causal = true, scale = 0.5) : (!q, tensor<1x4x6x4xf32>, tensor<1x4x6x4xf32>) -> (!q, !lse)
  return
}

// CHECK-LABEL: @malformed
// CHECK-NOT: arange
// CHECK: return
func.func @malformed() attributes {hp.mesh = #hp.mesh<cp(2), tp(4)>} {
  %q = hp.input "q" : !q
  %0 = hp.aten "aten.embedding.default"(weight = %q, indices = 1) : (!q) -> !q
  %1 = hp.aten "aten.embedding_dense_backward.default"() : () -> none
  %2 = hp.aten "hyperplan.cross_entropy.default"(logits = %q) : (!q) -> !q
  %3 = hp.aten "hyperplan.cross_entropy_backward.default"() : () -> !q
  %4 = hp.aten "hyperplan.attention_backward.default"(key = %q, causal = true) : (!q) -> !q
  return
}

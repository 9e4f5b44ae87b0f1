// masked_scatter of whole rows, as models use it to put image features among their tokens, in a
// form that can run on a part of the batch. Ops.h says what all ops have in common.

#pragma once

#include <ATen/core/Tensor.h>

namespace hp::kernels {

/// `self` [B, S, H], with the rows that `mask` [B, S] marks replaced by those of `source`
/// [B, K, H], in order. `samples` is the size of the whole batch. A part of it cannot know what the
/// samples before it took, so there each sample must mark exactly K rows.
at::Tensor scatterRows(const at::Tensor &self, const at::Tensor &mask, const at::Tensor &source,
                       int64_t samples);
at::Tensor &scatterRowsOut(const at::Tensor &self, const at::Tensor &mask, const at::Tensor &source,
                           int64_t samples, at::Tensor &out);

/// The gradient of a `source` with K = `rows`. Rows that were not used get zeros.
at::Tensor scatterRowsBackward(const at::Tensor &grad, const at::Tensor &mask, int64_t rows,
                               int64_t samples);
at::Tensor &scatterRowsBackwardOut(const at::Tensor &grad, const at::Tensor &mask, int64_t rows,
                                   int64_t samples, at::Tensor &gradSource);

} // namespace hp::kernels

#include "kernels/HeldIndices.h"
#include "kernels/Ops.h"
#include "kernels/cpu/Kernels.h"

#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/index_select.h>

#include <cstring>

namespace hp::kernels {
namespace {

constexpr OperandCheck kLookup{"hyperplan.embedding"},
    kLookupBackward{"hyperplan.embedding_backward"};

/// Every rank checks every token. Otherwise one that no rank holds would silently read as zeros.
void checkTokens(const OperandCheck &check, const Tensor &indices, int64_t vocabulary) {
  TORCH_CHECK(indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt, check.op,
              ": 'indices' is ", indices.scalar_type(), ", but must be Long or Int");
  auto outside = [&] {
    return c10::str(" is outside the vocabulary of ", vocabulary, ". Use tokens from 0 to ",
                    vocabulary - 1);
  };
  Tensor tokens = indices.to(at::kLong).contiguous();
  if (!tokens.is_cpu()) {
    check.holdsOnDevice(tokens.ge(0).logical_and_(tokens.lt(vocabulary)), "a token", outside());
    return;
  }
  for (int64_t token : std::span(tokens.const_data_ptr<int64_t>(), tokens.numel()))
    TORCH_CHECK_INDEX(token >= 0 && token < vocabulary, check.op, ": the token ", token, outside());
}

at::DimVector shapeOfLookup(const Tensor &indices, int64_t width) {
  at::DimVector shape(indices.sizes());
  shape.push_back(width);
  return shape;
}

int64_t widthOf(const Tensor &grad) {
  TORCH_CHECK(grad.dim() > 0, kLookupBackward.op, ": 'grad' has no dimensions");
  return grad.size(-1);
}

/// Here and below, `local` has each token's place among the rows, or kElsewhere.
void referenceLookup(const Tensor &weight, const Tensor &local, const Tensor &out) {
  DenseOutput result(out);
  Tensor vectors = result.tensor().view({local.numel(), weight.size(1)});
  at::index_select_out(vectors, weight, 0, local.clamp_min(0));
  vectors.masked_fill_(local.eq(HeldIndices::kElsewhere).unsqueeze(1), 0);
  result.finish();
}

void copyRows(const Tensor &weight, const Tensor &local, const Tensor &out) {
  DenseInput table(weight);
  DenseOutput result(out);
  const int64_t *row = local.const_data_ptr<int64_t>();
  const int64_t rowBytes = weight.size(1) * weight.element_size();
  forEachInParallel(local.numel(), weight.size(1), [&](int64_t token) {
    std::byte *to = result.bytes() + token * rowBytes;
    if (row[token] == HeldIndices::kElsewhere)
      std::memset(to, 0, rowBytes);
    else
      std::memcpy(to, table.bytes() + row[token] * rowBytes, rowBytes);
  });
  result.finish();
}

/// The tokens of other ranks go to one more row, which is padding.
void referenceLookupBackward(const Tensor &grad, const Tensor &local, Tensor &gradWeight) {
  const int64_t padding = gradWeight.size(0);
  Tensor terms = widened(grad.reshape({local.numel(), gradWeight.size(1)}));
  Tensor rows = local.masked_fill(local.eq(HeldIndices::kElsewhere), padding);
  Tensor sums =
      at::embedding_dense_backward(terms, rows, padding + 1, padding, /*scale_grad_by_freq=*/false);
  gradWeight.copy_(sums.slice(0, 0, padding));
}

/// Each thread owns a range of rows, and adds to them in the tokens' order.
void vectorLookupBackward(const Tensor &grad, const Tensor &local, Tensor &gradWeight) {
  const int64_t width = gradWeight.size(1);
  std::span rows(local.const_data_ptr<int64_t>(), local.numel());
  DenseInput input(grad);
  DenseOutput result(gradWeight);
  at::parallel_for(0, gradWeight.size(0), grainFor(width), [&](int64_t begin, int64_t end) {
    std::fill(result.data() + begin * width, result.data() + end * width, 0.0F);
    for (int64_t token = 0; token < std::ssize(rows); ++token)
      if (rows[token] >= begin && rows[token] < end)
        cpu::accumulate(input.data() + token * width, width, result.data() + rows[token] * width);
  });
  result.finish();
}

} // namespace

Tensor &embeddingOut(const Tensor &weight, const Tensor &indices, const Tensor &rows,
                     int64_t numWeights, Tensor &out) {
  kLookup.hasRank("weight", weight, 2);
  kLookup.is("out", out, shapeOfLookup(indices, weight.size(1)), weight.scalar_type());
  kLookup.shareDevice({weight, indices, rows, out});
  checkTokens(kLookup, indices, numWeights);
  Tensor local = HeldIndices(kLookup, "rows", rows, weight.size(0), numWeights).findAll(indices);
  if (out.numel() == 0 || weight.numel() == 0)
    return out.zero_();
  auto *kernel = weight.is_cpu() ? copyRows : referenceLookup;
  kernel(weight, local, out);
  return out;
}

Tensor &embeddingBackwardOut(const Tensor &grad, const Tensor &indices, const Tensor &rows,
                             int64_t numWeights, int64_t paddingIndex, Tensor &gradWeight) {
  const int64_t width = widthOf(grad);
  kLookupBackward.is("grad", grad, shapeOfLookup(indices, width), grad.scalar_type());
  kLookupBackward.shareDevice({grad, indices, rows, gradWeight});
  HeldIndices held(kLookupBackward, "rows", rows, rows.numel(), numWeights);
  kLookupBackward.is("grad_weight", gradWeight, {rows.numel(), width}, grad.scalar_type());
  checkTokens(kLookupBackward, indices, numWeights);
  if (grad.numel() == 0 || gradWeight.numel() == 0)
    return gradWeight.zero_();
  bool isVector = grad.is_cpu() && grad.scalar_type() == at::kFloat;
  auto *kernel = isVector ? vectorLookupBackward : referenceLookupBackward;
  kernel(grad, held.findAll(indices, paddingIndex), gradWeight);
  return gradWeight;
}

Tensor embedding(const Tensor &weight, const Tensor &indices, const Tensor &rows,
                 int64_t numWeights) {
  kLookup.hasRank("weight", weight, 2);
  Tensor out = weight.new_empty(shapeOfLookup(indices, weight.size(1)));
  return embeddingOut(weight, indices, rows, numWeights, out);
}

Tensor embeddingBackward(const Tensor &grad, const Tensor &indices, const Tensor &rows,
                         int64_t numWeights, int64_t paddingIndex) {
  Tensor gradWeight = grad.new_empty({rows.numel(), widthOf(grad)});
  return embeddingBackwardOut(grad, indices, rows, numWeights, paddingIndex, gradWeight);
}

} // namespace hp::kernels

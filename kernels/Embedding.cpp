#include "kernels/HeldIndices.h"
#include "kernels/Ops.h"
#include "kernels/cpu/Kernels.h"

#include <cstring>

namespace hp::kernels {
namespace {

constexpr OperandCheck kLookup{"hyperplan.embedding"},
    kLookupBackward{"hyperplan.embedding_backward"};

/// Every rank checks every token. Otherwise one that no rank holds would silently read as zeros.
void checkTokens(const OperandCheck &check, const Tensor &indices, int64_t vocabulary) {
  TORCH_CHECK(indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt, check.op,
              ": 'indices' is ", indices.scalar_type(), ", but must be Long or Int");
  Tensor tokens = indices.to(at::kLong).contiguous();
  for (int64_t token : std::span(tokens.const_data_ptr<int64_t>(), tokens.numel()))
    TORCH_CHECK_INDEX(token >= 0 && token < vocabulary, check.op, ": the token ", token,
                      " is outside the vocabulary of ", vocabulary, ". Use tokens from 0 to ",
                      vocabulary - 1);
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

void referenceLookupBackward(const Tensor &grad, const Tensor &local, Tensor &gradWeight) {
  Tensor held = local.ne(HeldIndices::kElsewhere).nonzero().squeeze(1);
  Tensor terms = widened(grad.reshape({local.numel(), gradWeight.size(1)}).index_select(0, held));
  gradWeight.copy_(
      terms.new_zeros(gradWeight.sizes()).index_add_(0, local.index_select(0, held), terms));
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
  checkTokens(kLookup, indices, numWeights);
  Tensor local = HeldIndices(kLookup, "rows", rows, weight.size(0), numWeights).findAll(indices);
  if (out.numel() == 0)
    return out;

  Tensor table = weight.contiguous();
  DenseOutput result(out);
  const auto *from = static_cast<const std::byte *>(table.const_data_ptr());
  const int64_t *row = local.const_data_ptr<int64_t>();
  const int64_t rowBytes = weight.size(1) * weight.element_size();
  forEachInParallel(local.numel(), weight.size(1), [&](int64_t token) {
    std::byte *to = result.bytes() + token * rowBytes;
    if (row[token] == HeldIndices::kElsewhere)
      std::memset(to, 0, rowBytes);
    else
      std::memcpy(to, from + row[token] * rowBytes, rowBytes);
  });
  result.finish();
  return out;
}

Tensor &embeddingBackwardOut(const Tensor &grad, const Tensor &indices, const Tensor &rows,
                             int64_t numWeights, int64_t paddingIndex, Tensor &gradWeight) {
  const int64_t width = widthOf(grad);
  kLookupBackward.is("grad", grad, shapeOfLookup(indices, width), grad.scalar_type());
  HeldIndices held(kLookupBackward, "rows", rows, rows.numel(), numWeights);
  kLookupBackward.is("grad_weight", gradWeight, {rows.numel(), width}, grad.scalar_type());
  checkTokens(kLookupBackward, indices, numWeights);
  auto *kernel = grad.scalar_type() == at::kFloat ? vectorLookupBackward : referenceLookupBackward;
  if (gradWeight.numel() > 0)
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

#include "kernels/ScatterRows.h"

#include "kernels/Operands.h"

namespace hp::kernels {
namespace {

using at::Tensor;

constexpr OperandCheck kScatter{"hyperplan.scatter_rows"},
    kScatterBackward{"hyperplan.scatter_rows_backward"};

/// The positions that `mask` marks among the B * S rows of `tokens`.
Tensor markedRows(const OperandCheck &check, const Tensor &tokens, const Tensor &mask, int64_t rows,
                  int64_t samples) {
  check.is("mask", mask, tokens.sizes().slice(0, 2), at::kBool);
  if (mask.size(0) != samples) {
    Tensor counts = mask.sum(1), wrong = counts.masked_select(counts.ne(rows));
    TORCH_CHECK(wrong.numel() == 0, "a sample has ", wrong[0].item<int64_t>(),
                " placeholders for its ", rows,
                " rows of features, so the batch cannot be split. Give each sample ", rows,
                " placeholders, or export with a batch whose counts differ as these do");
  }
  Tensor marked = mask.flatten().nonzero().squeeze(1);
  TORCH_CHECK(marked.numel() <= mask.size(0) * rows, "the batch has ", marked.numel(),
              " placeholders, but only ", mask.size(0) * rows,
              " rows of features. Give each sample ", rows, " placeholders");
  return marked;
}

} // namespace

Tensor &scatterRowsOut(const Tensor &self, const Tensor &mask, const Tensor &source,
                       int64_t samples, Tensor &out) {
  kScatter.hasRank("self", self, 3);
  kScatter.hasRank("source", source, 3);
  kScatter.is("source", source, {self.size(0), source.size(1), self.size(2)}, self.scalar_type());
  kScatter.isLike("out", out, self);
  Tensor marked = markedRows(kScatter, self, mask, source.size(1), samples);
  Tensor dense = out.is_contiguous() ? out : out.new_empty(out.sizes());
  dense.copy_(self).flatten(0, 1).index_copy_(0, marked,
                                              source.flatten(0, 1).slice(0, 0, marked.numel()));
  return out.copy_(dense);
}

Tensor &scatterRowsBackwardOut(const Tensor &grad, const Tensor &mask, int64_t rows,
                               int64_t samples, Tensor &gradSource) {
  kScatterBackward.hasRank("grad", grad, 3);
  kScatterBackward.is("grad_source", gradSource, {grad.size(0), rows, grad.size(2)},
                      grad.scalar_type());
  Tensor marked = markedRows(kScatterBackward, grad, mask, rows, samples);
  Tensor dense = gradSource.is_contiguous() ? gradSource : gradSource.new_empty(gradSource.sizes());
  dense.flatten(0, 1).slice(0, marked.numel()).zero_();
  dense.flatten(0, 1).slice(0, 0, marked.numel()).copy_(grad.flatten(0, 1).index_select(0, marked));
  return gradSource.copy_(dense);
}

Tensor scatterRows(const Tensor &self, const Tensor &mask, const Tensor &source, int64_t samples) {
  Tensor out = self.new_empty(self.sizes());
  return scatterRowsOut(self, mask, source, samples, out);
}

Tensor scatterRowsBackward(const Tensor &grad, const Tensor &mask, int64_t rows, int64_t samples) {
  kScatterBackward.hasRank("grad", grad, 3);
  Tensor gradSource = grad.new_empty({grad.size(0), rows, grad.size(2)});
  return scatterRowsBackwardOut(grad, mask, rows, samples, gradSource);
}

} // namespace hp::kernels

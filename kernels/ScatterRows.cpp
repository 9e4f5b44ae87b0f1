#include "kernels/ScatterRows.h"

#include "kernels/Operands.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

namespace hp::kernels {
namespace {

using at::Tensor;

constexpr OperandCheck kScatter{"hyperplan.scatter_rows"},
    kScatterBackward{"hyperplan.scatter_rows_backward"};

/// How many of the B * S rows of `tokens` are marked, up to and including each.
Tensor countMarks(const OperandCheck &check, const Tensor &tokens, const Tensor &mask, int64_t rows,
                  int64_t samples) {
  check.is("mask", mask, tokens.sizes().slice(0, 2), at::kBool);
  const int64_t features = mask.size(0) * rows;
  const bool isPart = mask.size(0) != samples;
  Tensor counts = isPart ? mask.sum(1) : mask.sum().view(1);
  Tensor fit = isPart ? counts.eq(rows) : counts.le(features);
  auto complaint = [&](const auto &count) {
    if (isPart)
      return c10::str("a sample has ", count, " placeholders for its ", rows,
                      " rows of features, so the batch cannot be split. Give each sample ", rows,
                      " placeholders, or export with a batch whose counts differ as these do");
    return c10::str("the batch has ", count, " placeholders, but only ", features,
                    " rows of features. Give each sample ", rows, " placeholders");
  };
  if (mask.is_cpu()) {
    TORCH_CHECK(fit.all().item<bool>(),
                complaint(counts.masked_select(fit.logical_not())[0].item<int64_t>()));
  } else {
    check.holdsOnDevice(fit, complaint(isPart ? "too few or many" : "more"));
  }
  return mask.flatten().cumsum(0, at::kLong);
}

} // namespace

Tensor &scatterRowsOut(const Tensor &self, const Tensor &mask, const Tensor &source,
                       int64_t samples, Tensor &out) {
  kScatter.hasRank("self", self, 3);
  kScatter.hasRank("source", source, 3);
  kScatter.is("source", source, {self.size(0), source.size(1), self.size(2)}, self.scalar_type());
  kScatter.isLike("out", out, self);
  kScatter.shareDevice({self, mask, source, out});
  Tensor counts = countMarks(kScatter, self, mask, source.size(1), samples);
  if (source.numel() == 0)
    return out.copy_(self);
  Tensor features = source.flatten(0, 1);
  Tensor taken = features.index_select(0, counts.sub(1).clamp_(0, features.size(0) - 1));
  return out.copy_(taken.view(self.sizes()).where(mask.unsqueeze(2), self));
}

Tensor &scatterRowsBackwardOut(const Tensor &grad, const Tensor &mask, int64_t rows,
                               int64_t samples, Tensor &gradSource) {
  kScatterBackward.hasRank("grad", grad, 3);
  kScatterBackward.is("grad_source", gradSource, {grad.size(0), rows, grad.size(2)},
                      grad.scalar_type());
  kScatterBackward.shareDevice({grad, mask, gradSource});
  Tensor counts = countMarks(kScatterBackward, grad, mask, rows, samples);
  if (grad.numel() == 0)
    return gradSource.zero_();
  // Row k of the features went to the first place at which the count exceeds k.
  Tensor places = at::searchsorted(counts, at::arange(grad.size(0) * rows, counts.options()),
                                   /*out_int32=*/false, /*right=*/true);
  Tensor taken = grad.flatten(0, 1).index_select(0, places.clamp_max(counts.numel() - 1));
  taken.masked_fill_(places.eq(counts.numel()).unsqueeze(1), 0);
  return gradSource.copy_(taken.view(gradSource.sizes()));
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

#include "kernels/Operands.h"
#include "kernels/Ops.h"
#include "kernels/cpu/Kernels.h"

namespace hp::kernels {
namespace {

void checkInputs(const OperandCheck &check, const Tensor &logits, const Tensor &labels,
                 int64_t ignoreIndex) {
  check.isFloating("logits", logits);
  check.hasRank("logits", logits, 2);
  int64_t rows = logits.size(0), classes = logits.size(1);
  check.is("labels", labels, {rows}, at::kLong);
  TORCH_CHECK(classes > 0 || rows == 0, check.op, ": 'logits' has no classes");
  auto label = labels.accessor<const int64_t, 1>();
  for (int64_t row = 0; row < rows; ++row)
    TORCH_CHECK_INDEX(label[row] == ignoreIndex || (label[row] >= 0 && label[row] < classes),
                      check.op, ": the label ", label[row], " is outside the vocabulary of ",
                      classes, ". Use labels from 0 to ", classes - 1, ", or ", ignoreIndex,
                      " to ignore a position");
}

void referenceForward(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex,
                      Tensor &losses, Tensor &logSumExp) {
  Tensor ignored = labels.eq(ignoreIndex);
  Tensor max = widened(logits.amax(1));
  Tensor shifted = widened(logits).sub(max.unsqueeze(1));
  Tensor logSum = shifted.exp().sum(1).log();
  Tensor atLabel = shifted.gather(1, labels.masked_fill(ignored, 0).unsqueeze(1)).squeeze(1);
  losses.copy_(logSum.sub(atLabel).masked_fill(ignored, 0));
  logSumExp.copy_(max.add(logSum));
}

void referenceBackward(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                       const Tensor &labels, int64_t ignoreIndex, Tensor &gradLogits) {
  Tensor ignored = labels.eq(ignoreIndex).unsqueeze(1);
  Tensor result = widened(logits).sub(logSumExp.unsqueeze(1)).exp_();
  Tensor label = labels.unsqueeze(1).masked_fill(ignored, 0);
  result.scatter_(1, label, result.gather(1, label).sub(1));
  gradLogits.copy_(result.mul_(grad.unsqueeze(1)).masked_fill_(ignored, 0));
}

void vectorForward(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex, Tensor &losses,
                   Tensor &logSumExp) {
  int64_t classes = logits.size(1);
  DenseInput input(logits);
  auto label = labels.accessor<const int64_t, 1>();
  auto loss = losses.accessor<float, 1>(), total = logSumExp.accessor<float, 1>();
  forEachInParallel(logits.size(0), classes, [&](int64_t i) {
    const float *row = input.data() + i * classes;
    auto [max, logSum] = cpu::logSumExp(row, classes);
    loss[i] = label[i] == ignoreIndex ? 0 : logSum - (row[label[i]] - max);
    total[i] = max + logSum;
  });
}

void vectorBackward(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                    const Tensor &labels, int64_t ignoreIndex, Tensor &gradLogits) {
  int64_t classes = logits.size(1);
  DenseInput input(logits);
  DenseOutput result(gradLogits);
  auto label = labels.accessor<const int64_t, 1>();
  auto factor = grad.accessor<const float, 1>(), total = logSumExp.accessor<const float, 1>();
  forEachInParallel(logits.size(0), classes, [&](int64_t i) {
    float *row = result.data() + i * classes;
    if (label[i] == ignoreIndex)
      std::fill_n(row, classes, 0.0F);
    else
      cpu::crossEntropyBackward(factor[i], input.data() + i * classes, total[i], label[i], classes,
                                row);
  });
  result.finish();
}

} // namespace

TwoOutputs crossEntropyOut(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex,
                           Tensor &losses, Tensor &logSumExp) {
  OperandCheck check{"hyperplan.cross_entropy"};
  checkInputs(check, logits, labels, ignoreIndex);
  check.is("losses", losses, labels.sizes(), logits.scalar_type());
  check.is("logsumexp", logSumExp, labels.sizes(), wideType(logits));
  auto *kernel = logits.scalar_type() == at::kFloat ? vectorForward : referenceForward;
  if (logits.numel() > 0)
    kernel(logits, labels, ignoreIndex, losses, logSumExp);
  return {losses, logSumExp};
}

Tensor &crossEntropyBackwardOut(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                                const Tensor &labels, int64_t ignoreIndex, Tensor &gradLogits) {
  OperandCheck check{"hyperplan.cross_entropy_backward"};
  checkInputs(check, logits, labels, ignoreIndex);
  check.is("grad", grad, labels.sizes(), logits.scalar_type());
  check.is("logsumexp", logSumExp, labels.sizes(), wideType(logits));
  check.isLike("grad_logits", gradLogits, logits);
  auto *kernel = logits.scalar_type() == at::kFloat ? vectorBackward : referenceBackward;
  if (logits.numel() > 0)
    kernel(grad, logits, logSumExp, labels, ignoreIndex, gradLogits);
  return gradLogits;
}

TwoTensors crossEntropy(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex) {
  Tensor losses = logits.new_empty(labels.sizes());
  Tensor logSumExp = logits.new_empty(labels.sizes(), wideType(logits));
  return crossEntropyOut(logits, labels, ignoreIndex, losses, logSumExp);
}

Tensor crossEntropyBackward(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                            const Tensor &labels, int64_t ignoreIndex) {
  Tensor gradLogits = logits.new_empty(logits.sizes());
  return crossEntropyBackwardOut(grad, logits, logSumExp, labels, ignoreIndex, gradLogits);
}

} // namespace hp::kernels

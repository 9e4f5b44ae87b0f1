#include "kernels/Gpu.h"
#include "kernels/HeldIndices.h"
#include "kernels/Ops.h"
#include "kernels/cpu/Kernels.h"

#include <ATen/ops/arange.h>

#include <cmath>

namespace hp::kernels {
namespace {

void checkLogits(const OperandCheck &check, const Tensor &logits) {
  check.isFloating("logits", logits);
  check.hasRank("logits", logits, 2);
}

/// Without `globalClasses`, the logits have them all.
void checkInputs(const OperandCheck &check, const Tensor &logits, const Tensor &labels,
                 int64_t ignoreIndex, std::optional<int64_t> globalClasses = {}) {
  checkLogits(check, logits);
  int64_t rows = logits.size(0), classes = globalClasses.value_or(logits.size(1));
  check.is("labels", labels, {rows}, at::kLong);
  TORCH_CHECK(classes > 0 || rows == 0, check.op, ": 'logits' has no classes");
  auto outside = [&] {
    return c10::str(" is outside the vocabulary of ", classes, ". Use labels from 0 to ",
                    classes - 1, ", or ", ignoreIndex, " to ignore a position");
  };
  if (!labels.is_cpu()) {
    Tensor known = labels.ge(0).logical_and_(labels.lt(classes));
    check.holdsOnDevice(known.logical_or_(labels.eq(ignoreIndex)), "a label", outside());
    return;
  }
  auto label = labels.accessor<const int64_t, 1>();
  for (int64_t row = 0; row < rows; ++row)
    TORCH_CHECK_INDEX(label[row] == ignoreIndex || (label[row] >= 0 && label[row] < classes),
                      check.op, ": the label ", label[row], outside());
}

void referenceLoss(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex, Tensor &losses,
                   Tensor &logSumExp) {
  Tensor ignored = labels.eq(ignoreIndex);
  Tensor max = widened(logits.amax(1));
  Tensor shifted = widened(logits).sub(max.unsqueeze(1));
  Tensor logSum = shifted.exp().sum(1).log();
  Tensor atLabel = shifted.gather(1, labels.masked_fill(ignored, 0).unsqueeze(1)).squeeze(1);
  losses.copy_(logSum.sub(atLabel).masked_fill(ignored, 0));
  logSumExp.copy_(max.to(at::kDouble).add(logSum));
}

void referenceMaximum(const Tensor &logits, Tensor &maximum) { maximum.copy_(logits.amax(1)); }

/// Here and below, `local` has each label's place in its row, or a negative number.
void referenceSums(const Tensor &logits, const Tensor &maximum, const Tensor &local,
                   Tensor &exponentials, Tensor &atLabel) {
  Tensor shifted = widened(logits).sub(maximum.unsqueeze(1));
  atLabel.copy_(shifted.gather(1, local.clamp_min(0).unsqueeze(1)).squeeze(1))
      .masked_fill_(local.lt(0), 0);
  exponentials.copy_(shifted.exp_().sum(1));
}

void referenceLossBackward(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                           const Tensor &labels, const Tensor &local, int64_t ignoreIndex,
                           Tensor &gradLogits) {
  Tensor ignored = labels.eq(ignoreIndex).unsqueeze(1);
  Tensor high = logSumExp.unsqueeze(1).to(wideType(logits));
  Tensor low = logSumExp.unsqueeze(1).sub(high).to(wideType(logits));
  Tensor result = widened(logits).sub(high).sub_(low).exp_();
  result.sub_(at::arange(logits.size(1), local.options()).eq(local.unsqueeze(1)).to(at::kByte));
  gradLogits.copy_(result.mul_(grad.unsqueeze(1)).masked_fill_(ignored, 0));
}

void vectorLoss(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex, Tensor &losses,
                Tensor &logSumExp) {
  int64_t classes = logits.size(1);
  DenseInput input(logits);
  auto label = labels.accessor<const int64_t, 1>();
  auto loss = losses.accessor<float, 1>();
  auto total = logSumExp.accessor<double, 1>();
  forEachInParallel(logits.size(0), classes, [&](int64_t i) {
    const float *row = input.data() + i * classes;
    // Kept apart, the two terms of the logsumexp give a loss that suffers no cancellation.
    float max = cpu::maximum(row, classes);
    float logSum = std::log(cpu::sumOfExponentials(row, max, classes));
    loss[i] = label[i] == ignoreIndex ? 0 : logSum - (row[label[i]] - max);
    total[i] = static_cast<double>(max) + logSum;
  });
}

void vectorMaximum(const Tensor &logits, Tensor &maximum) {
  const int64_t columns = logits.size(1);
  DenseInput input(logits);
  auto max = maximum.accessor<float, 1>();
  forEachInParallel(logits.size(0), columns,
                    [&](int64_t i) { max[i] = cpu::maximum(input.data() + i * columns, columns); });
}

void vectorSums(const Tensor &logits, const Tensor &maximum, const Tensor &local,
                Tensor &exponentials, Tensor &atLabel) {
  int64_t columns = logits.size(1);
  DenseInput input(logits);
  auto max = maximum.accessor<const float, 1>();
  auto place = local.accessor<const int64_t, 1>();
  auto sum = exponentials.accessor<float, 1>(), chosen = atLabel.accessor<float, 1>();
  forEachInParallel(logits.size(0), columns, [&](int64_t i) {
    const float *row = input.data() + i * columns;
    sum[i] = cpu::sumOfExponentials(row, max[i], columns);
    chosen[i] = place[i] < 0 ? 0 : row[place[i]] - max[i];
  });
}

void vectorLossBackward(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                        const Tensor &labels, const Tensor &local, int64_t ignoreIndex,
                        Tensor &gradLogits) {
  int64_t classes = logits.size(1);
  DenseInput input(logits);
  DenseOutput result(gradLogits);
  auto label = labels.accessor<const int64_t, 1>(), place = local.accessor<const int64_t, 1>();
  auto factor = grad.accessor<const float, 1>();
  auto total = logSumExp.accessor<const double, 1>();
  forEachInParallel(logits.size(0), classes, [&](int64_t i) {
    float *row = result.data() + i * classes;
    if (label[i] == ignoreIndex)
      std::fill_n(row, classes, 0.0F);
    else
      cpu::crossEntropyBackward(factor[i], input.data() + i * classes, total[i], place[i], classes,
                                row);
  });
  result.finish();
}

void gpuLoss(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex, Tensor &losses,
             Tensor &logSumExp) {
  DenseInput input(logits), label(labels);
  DenseOutput loss(losses), total(logSumExp);
  cuda::Loss call{rowsOf(input.tensor()), label.data<int64_t>(), ignoreIndex, loss.data(),
                  total.data<double>()};
  onGpuOf(logits, [&](void *stream) { cuda::run(call, stream); });
  loss.finish();
  total.finish();
}

void gpuMaximum(const Tensor &logits, Tensor &maximum) {
  DenseInput input(logits);
  DenseOutput max(maximum);
  cuda::RowMaximum call{rowsOf(input.tensor()), max.data()};
  onGpuOf(logits, [&](void *stream) { cuda::run(call, stream); });
  max.finish();
}

void gpuSums(const Tensor &logits, const Tensor &maximum, const Tensor &local, Tensor &exponentials,
             Tensor &atLabel) {
  DenseInput input(logits), max(maximum), place(local);
  DenseOutput sum(exponentials), chosen(atLabel);
  cuda::LossSums call{rowsOf(input.tensor()), max.data(), place.data<int64_t>(), sum.data(),
                      chosen.data()};
  onGpuOf(logits, [&](void *stream) { cuda::run(call, stream); });
  sum.finish();
  chosen.finish();
}

void gpuLossBackward(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                     const Tensor &labels, const Tensor &local, int64_t ignoreIndex,
                     Tensor &gradLogits) {
  DenseInput input(logits), factor(grad), total(logSumExp), label(labels), place(local);
  DenseOutput result(gradLogits);
  cuda::LossBackward call{.logits = rowsOf(input.tensor()),
                          .grad = factor.data(),
                          .logSumExp = total.data<double>(),
                          .labels = label.data<int64_t>(),
                          .places = place.data<int64_t>(),
                          .ignoreIndex = ignoreIndex,
                          .gradLogits = result.bytes()};
  onGpuOf(logits, [&](void *stream) { cuda::run(call, stream); });
  result.finish();
}

} // namespace

TwoOutputs crossEntropyOut(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex,
                           Tensor &losses, Tensor &logSumExp) {
  OperandCheck check{"hyperplan.cross_entropy"};
  check.shareDevice({logits, labels, losses, logSumExp});
  checkInputs(check, logits, labels, ignoreIndex);
  check.is("losses", losses, labels.sizes(), wideType(logits));
  check.is("logsumexp", logSumExp, labels.sizes(), at::kDouble);
  auto *kernel = kernelFor(logits, vectorLoss, gpuLoss, referenceLoss);
  if (logits.numel() > 0)
    kernel(logits, labels, ignoreIndex, losses, logSumExp);
  return {losses, logSumExp};
}

Tensor &crossEntropyBackwardOut(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                                const Tensor &labels, int64_t ignoreIndex,
                                const std::optional<Tensor> &columns,
                                std::optional<int64_t> classes, Tensor &gradLogits) {
  OperandCheck check{"hyperplan.cross_entropy_backward"};
  check.shareDevice({logits, grad, logSumExp, labels, columns.value_or(Tensor()), gradLogits});
  const bool isPart = columns && columns->defined();
  TORCH_CHECK(isPart == classes.has_value(), check.op, ": 'columns' and 'classes' go together");
  checkInputs(check, logits, labels, ignoreIndex, classes);
  Tensor local = classes && columns
                     ? HeldIndices(check, "columns", *columns, logits.size(1), *classes)
                           .findAll(labels, ignoreIndex)
                     : labels.masked_fill(labels.eq(ignoreIndex), HeldIndices::kElsewhere);
  check.is("grad", grad, labels.sizes(), wideType(logits));
  check.is("logsumexp", logSumExp, labels.sizes(), at::kDouble);
  check.isLike("grad_logits", gradLogits, logits);
  auto *kernel = kernelFor(logits, vectorLossBackward, gpuLossBackward, referenceLossBackward);
  if (logits.numel() > 0)
    kernel(grad, logits, logSumExp, labels, local, ignoreIndex, gradLogits);
  return gradLogits;
}

Tensor &rowMaximumOut(const Tensor &logits, Tensor &maximum) {
  OperandCheck check{"hyperplan.row_maximum"};
  check.shareDevice({logits, maximum});
  checkLogits(check, logits);
  check.is("maximum", maximum, {logits.size(0)}, wideType(logits));
  if (logits.size(1) == 0)
    return maximum.fill_(-std::numeric_limits<double>::infinity());
  kernelFor(logits, vectorMaximum, gpuMaximum, referenceMaximum)(logits, maximum);
  return maximum;
}

TwoOutputs crossEntropySumsOut(const Tensor &logits, const Tensor &maximum, const Tensor &labels,
                               int64_t ignoreIndex, const Tensor &columns, int64_t classes,
                               Tensor &exponentials, Tensor &atLabel) {
  OperandCheck check{"hyperplan.cross_entropy_sums"};
  check.shareDevice({logits, maximum, labels, columns, exponentials, atLabel});
  checkInputs(check, logits, labels, ignoreIndex, classes);
  HeldIndices held(check, "columns", columns, logits.size(1), classes);
  check.is("maximum", maximum, labels.sizes(), wideType(logits));
  check.isLike("exponentials", exponentials, maximum);
  check.isLike("at_label", atLabel, maximum);
  if (logits.numel() == 0)
    return {exponentials.zero_(), atLabel.zero_()};
  auto *kernel = kernelFor(logits, vectorSums, gpuSums, referenceSums);
  kernel(logits, maximum, held.findAll(labels, ignoreIndex), exponentials, atLabel);
  return {exponentials, atLabel};
}

TwoTensors crossEntropy(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex) {
  Tensor losses = logits.new_empty(labels.sizes(), wideType(logits));
  Tensor logSumExp = logits.new_empty(labels.sizes(), at::kDouble);
  return crossEntropyOut(logits, labels, ignoreIndex, losses, logSumExp);
}

Tensor crossEntropyBackward(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                            const Tensor &labels, int64_t ignoreIndex,
                            const std::optional<Tensor> &columns, std::optional<int64_t> classes) {
  Tensor gradLogits = logits.new_empty(logits.sizes());
  return crossEntropyBackwardOut(grad, logits, logSumExp, labels, ignoreIndex, columns, classes,
                                 gradLogits);
}

Tensor rowMaximum(const Tensor &logits) {
  checkLogits({"hyperplan.row_maximum"}, logits);
  Tensor maximum = logits.new_empty({logits.size(0)}, wideType(logits));
  return rowMaximumOut(logits, maximum);
}

TwoTensors crossEntropySums(const Tensor &logits, const Tensor &maximum, const Tensor &labels,
                            int64_t ignoreIndex, const Tensor &columns, int64_t classes) {
  Tensor exponentials = logits.new_empty(labels.sizes(), wideType(logits));
  Tensor atLabel = exponentials.new_empty(labels.sizes());
  return crossEntropySumsOut(logits, maximum, labels, ignoreIndex, columns, classes, exponentials,
                             atLabel);
}

} // namespace hp::kernels

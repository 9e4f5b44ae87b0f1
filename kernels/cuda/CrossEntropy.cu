// A block takes a row of logits, and reads it once.

#include "kernels/cuda/Blocks.h"
#include "kernels/cuda/Kernels.h"

#include <cfloat>
#include <cmath>

namespace hp::kernels::cuda {
namespace {

constexpr int kBatch = 4;

/// What one pass learns of a row.
struct Scan {
  /// The largest logit, but never -inf, which could not be subtracted from itself.
  float shift;
  /// sum(exp(logits - shift))
  float sum;
};

template <typename T>
HP_DEVICE void finish(const Loss &call, int64_t row, const T *logits, Scan scan) {
  // Kept apart, the two terms of the logsumexp give a loss that suffers no cancellation.
  const float logSum = logf(scan.sum);
  const int64_t label = call.labels[row];
  const float atLabel = label >= 0 && label < call.logits.width ? widen(logits[label]) : NAN;
  call.losses[row] = label == call.ignoreIndex ? 0 : logSum - (atLabel - scan.shift);
  call.logSumExp[row] = double(scan.shift) + logSum;
}

template <typename T>
HP_DEVICE void finish(const RowMaximum &call, int64_t row, const T *, Scan scan) {
  call.maximum[row] = scan.sum == 0 ? -INFINITY : scan.shift;
}

template <typename T>
HP_DEVICE void finish(const LossSums &call, int64_t row, const T *logits, Scan scan) {
  const float maximum = call.maximum[row];
  const int64_t place = call.places[row];
  call.exponentials[row] = scan.sum * expf(scan.shift - maximum);
  call.atLabel[row] = place < 0 ? 0 : widen(logits[place]) - maximum;
}

/// Each thread rescales its sum whenever it meets a larger logit.
template <typename T, typename Call>
HP_ROW_KERNEL void scanRows(Call call) {
  const int64_t row = blockIndex(), width = call.logits.width;
  const T *logits = static_cast<const T *>(call.logits.data) + row * width;
  Scan own{-FLT_MAX, 0};
  forEachPack<kBatch>(
      Packs<T>{width, skewOf(logits)}, [&](Span span) { return load(logits, span, -INFINITY); },
      [&](Span, Pack<T> pack) {
        float shift = own.shift, sum = 0;
        HP_UNROLL
        for (int i = 0; i < kPackSize<T>; ++i)
          shift = fmaxf(shift, pack[i]);
        HP_UNROLL
        for (int i = 0; i < kPackSize<T>; ++i)
          sum += quickExp(pack[i] - shift);
        own = {shift, fmaf(own.sum, quickExp(own.shift - shift), sum)};
      });
  const float shift = reduceOverBlock(own.shift, [](float a, float b) { return fmaxf(a, b); });
  const float sum = sumOverBlock(own.sum * quickExp(own.shift - shift));
  if (threadIndex() == 0)
    finish(call, row, logits, {shift, sum});
}

template <typename T>
HP_ROW_KERNEL void differentiateRows(LossBackward call) {
  const int64_t row = blockIndex(), width = call.logits.width;
  const T *logits = static_cast<const T *>(call.logits.data) + row * width;
  T *result = static_cast<T *>(call.gradLogits) + row * width;
  const Packs<T> packs{width, skewOf(result)};
  if (call.labels[row] == call.ignoreIndex) {
    for (int64_t index = threadIndex(); index < packs.count(); index += threadsOfBlock())
      store(result, packs[index], Pack<T>{});
    return;
  }
  const int64_t place = call.places[row];
  const double logSumExp = call.logSumExp[row];
  const float grad = call.grad[row], high = float(logSumExp), low = float(logSumExp - high);
  forEachPack<kBatch>(
      packs, [&](Span span) { return load(logits, span); },
      [&](Span span, Pack<T> pack) {
        const int64_t ahead = place - span.first;
        const int label = ahead >= 0 && ahead < span.count ? int(ahead) : -1;
        store(result, span, makePack<T>([&](int i) {
                return (expf(pack[i] - high - low) - (i == label ? 1.0F : 0.0F)) * grad;
              }));
      });
}

/// Several batches for each thread outweigh a block's start and end.
template <typename T>
Grid gridOf(const Rows &logits) {
  return {logits.count, threadsFor<T>(logits.width, 4 * kBatch), kReductionBytes};
}

template <typename Call>
void scan(const Call &call, void *stream) {
  withElement(call.logits.element, [&]<typename T>() {
    launch(scanRows<T, Call>, gridOf<T>(call.logits), stream, call);
  });
}

} // namespace

void run(const Loss &call, void *stream) { scan(call, stream); }
void run(const RowMaximum &call, void *stream) { scan(call, stream); }
void run(const LossSums &call, void *stream) { scan(call, stream); }

void run(const LossBackward &call, void *stream) {
  withElement(call.logits.element, [&]<typename T>() {
    launch(differentiateRows<T>, gridOf<T>(call.logits), stream, call);
  });
}

} // namespace hp::kernels::cuda

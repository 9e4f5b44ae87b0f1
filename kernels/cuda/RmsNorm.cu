// A block passes over a row twice, and finds it in the cache the second time. A thread writes only
// the packs that it has read, so a result may take an operand's place.

#include "kernels/cuda/Blocks.h"
#include "kernels/cuda/Kernels.h"

#include <cmath>

namespace hp::kernels::cuda {
namespace {

constexpr int kBatch = 2;

template <typename T>
struct Operands {
  Pack<T> self, weight, grad;
};

template <typename T>
HP_ROW_KERNEL void normalize(Norm call) {
  const int64_t row = blockIndex(), width = call.self.width;
  const T *self = static_cast<const T *>(call.self.data) + row * width;
  const T *weight = static_cast<const T *>(call.weight);
  const Packs<T> packs{width};
  float squares = 0;
  forEachPack<kBatch>(
      packs, [&](Span span) { return load(self, span); },
      [&](Span, Pack<T> x) {
        HP_UNROLL
        for (int i = 0; i < kPackSize<T>; ++i)
          squares = fmaf(x[i], x[i], squares);
      });
  const float rstd = 1 / sqrtf(sumOverBlock(squares) / float(width) + call.epsilon);
  if (threadIndex() == 0)
    call.rstd[row] = rstd;
  forEachPack<kBatch>(
      packs, [&](Span span) { return Operands<T>{load(self, span), load(weight, span)}; },
      [&](Span span, const Operands<T> &in) {
        store(static_cast<T *>(call.output) + row * width, span,
              makePack<T>([&](int i) { return in.self[i] * rstd * in.weight[i]; }));
      });
}

/// A block takes every `shares`-th row.
struct SharedBackward {
  NormBackward call;
  int64_t shares;
};

template <typename T>
size_t sharedBytesFor(int64_t width) {
  return kReductionBytes + Packs<T>{width}.count() * kPackSize<T> * sizeof(float);
}

template <typename T>
HP_ROW_KERNEL void differentiateRows(SharedBackward arguments) {
  const NormBackward &call = arguments.call;
  const int width = int(call.self.width);
  const Packs<T> packs{width};
  // Element i of each pack comes before element i + 1 of any, so a warp's sums share no bank.
  auto sumAt = [sums = reinterpret_cast<float *>(sharedMemory() + kReductionBytes),
                stride = int(packs.count())](int pack, int i) -> float & {
    return sums[i * stride + pack];
  };
  for (int pack = threadIndex(); pack < packs.count(); pack += threadsOfBlock())
    for (int i = 0; i < kPackSize<T>; ++i)
      sumAt(pack, i) = 0;

  for (int64_t row = blockIndex(); row < call.self.count; row += arguments.shares) {
    auto fetch = [&](Span span) {
      return Operands<T>{load(static_cast<const T *>(call.self.data) + row * width, span),
                         load(static_cast<const T *>(call.weight), span),
                         load(static_cast<const T *>(call.grad) + row * width, span)};
    };
    const float rstd = call.rstd[row];
    float products = 0;
    forEachPack<kBatch>(packs, fetch, [&](Span, const Operands<T> &in) {
      HP_UNROLL
      for (int i = 0; i < kPackSize<T>; ++i)
        products = fmaf(in.grad[i] * in.weight[i], in.self[i], products);
    });
    const float projection = sumOverBlock(products) * rstd / float(width);
    forEachPack<1>(packs, fetch, [&](Span span, const Operands<T> &in) {
      store(static_cast<T *>(call.gradSelf) + row * width, span, makePack<T>([&](int i) {
              const float normal = in.self[i] * rstd;
              float &sum = sumAt(int(span.first) / kPackSize<T>, i);
              sum = fmaf(in.grad[i], normal, sum);
              return fmaf(-normal, projection, in.grad[i] * in.weight[i]) * rstd;
            }));
    });
  }

  syncBlock();
  float *share = call.shares + blockIndex() * width;
  for (int column = threadIndex(); column < width; column += threadsOfBlock())
    share[column] = sumAt(column / kPackSize<T>, column % kPackSize<T>);
}

/// A lane takes a column, and a warp some of the shares.
template <typename T>
HP_ROW_KERNEL void addShares(SharedBackward arguments) {
  const int64_t width = arguments.call.self.width, column = blockIndex() * kLanes + laneIndex();
  const int warps = threadsOfBlock() / kLanes;
  float sum = 0;
  if (column < width) {
    HP_UNROLL_BY(16)
    for (int share = warpIndex(); share < int(arguments.shares); share += warps)
      sum += arguments.call.shares[share * width + column];
  }
  auto *sums = reinterpret_cast<float *>(sharedMemory());
  sums[threadIndex()] = sum;
  syncBlock();
  if (warpIndex() > 0 || column >= width)
    return;
  for (int warp = 1; warp < warps; ++warp)
    sum += sums[warp * kLanes + laneIndex()];
  static_cast<T *>(arguments.call.gradWeight)[column] = narrow<T>(sum);
}

} // namespace

void run(const Norm &call, void *stream) {
  withElement(call.self.element, [&]<typename T>() {
    launch(normalize<T>, {call.self.count, threadsFor<T>(call.self.width, kBatch), kReductionBytes},
           stream, call);
  });
}

/// As many blocks as can run at once.
int64_t sharesOfWeightGradient(const Rows &self) {
  constexpr size_t kReservedBytes = 1024;
  const Device device = currentDevice();
  int64_t resident = 0;
  withElement(self.element, [&]<typename T>() {
    resident = std::min<int64_t>(kThreadsOfProcessor / threadsFor<T>(self.width, kBatch),
                                 int64_t((device.sharedBytes + kReservedBytes) /
                                         (sharedBytesFor<T>(self.width) + kReservedBytes)));
  });
  return std::min(self.count, resident * device.processors);
}

void run(const NormBackward &call, void *stream) {
  constexpr int kSharesOfWarp = 8;
  const int64_t width = call.self.width, shares = sharesOfWeightGradient(call.self);
  const int adders = int(std::min<int64_t>(divideUp(shares, kSharesOfWarp) * kLanes, kMostThreads));
  withElement(call.self.element, [&]<typename T>() {
    launch(differentiateRows<T>, {shares, threadsFor<T>(width, kBatch), sharedBytesFor<T>(width)},
           stream, {call, shares});
    launch(addShares<T>, {divideUp(width, kLanes), adders, adders * sizeof(float)}, stream,
           {call, shares});
  });
}

} // namespace hp::kernels::cuda

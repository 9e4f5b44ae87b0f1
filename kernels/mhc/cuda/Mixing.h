// The mixing of the streams. The backward repeats it rather than read `newX`, and gets the
// forward's very bits because both run this code.

#pragma once

#include "kernels/mhc/Boundary.h"
#include "kernels/mhc/cuda/Fragments.h"

namespace hp::kernels::mhc::cuda {

/// The four streams, and then y.
inline constexpr int kSources = kStreams + 1;

HP_DEVICE int logitOfWeight(int source, int stream) {
  return (source < kStreams ? kMixLogits + source * kStreams : kPostLogits) + stream;
}

/// One token's coefficients, in the order of the logits.
struct alignas(16) Mixing {
  float pre[kStreams], post[kStreams], mix[kStreams][kStreams];

  HP_DEVICE float weight(int source, int stream) const {
    return source < kStreams ? mix[source][stream] : post[stream];
  }

  template <typename T>
  HP_DEVICE PairOf<T> newStream(int stream, const Pair (&sources)[kSources]) const {
    Pair sum = weight(0, stream) * sources[0];
    HP_UNROLL
    for (int source = 1; source < kSources; ++source)
      sum = addProduct(sum, weight(source, stream), sources[source]);
    return narrow<T>(sum);
  }
};
static_assert(sizeof(Mixing) == kLogits * sizeof(float));

} // namespace hp::kernels::mhc::cuda

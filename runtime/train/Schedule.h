// The learning rate of each step.

#pragma once

#include <cstdint>

namespace hp {

enum class RateDecay : uint8_t { Constant, Linear, Cosine };

struct RateSchedule {
  double peak = 1e-3;
  /// Step k of these has k / warmup of the peak.
  int64_t warmup = 0;
  /// From the peak, in the first step after the warm-up, towards 0 in the step after the last.
  RateDecay decay = RateDecay::Constant;

  /// `step` counts from 1 to `steps`.
  double at(int64_t step, int64_t steps) const;
};

} // namespace hp

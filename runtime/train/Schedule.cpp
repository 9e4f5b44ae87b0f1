#include "runtime/train/Schedule.h"

#include <cmath>
#include <numbers>

namespace hp {

double RateSchedule::at(int64_t step, int64_t steps) const {
  if (step <= warmup)
    return peak * static_cast<double>(step) / static_cast<double>(warmup);
  double done = static_cast<double>(step - 1 - warmup) / static_cast<double>(steps - warmup);
  switch (decay) {
  case RateDecay::Linear:
    return peak * (1 - done);
  case RateDecay::Cosine:
    return peak * (1 + std::cos(std::numbers::pi * done)) / 2;
  case RateDecay::Constant:
    break;
  }
  return peak;
}

} // namespace hp

// What a rank is to do with a plan's generated kernels, and what came of it.

#pragma once

#include <cstdint>
#include <string>

namespace hp {

enum class KernelUse : uint8_t {
  /// Wherever they can run.
  Run,
  /// Likewise, and compare each run with the ATen form. A difference fails the step.
  Check,
  /// Run the ATen forms alone.
  Avoid,
};

struct KernelReport {
  /// The rank's fused instructions, and those of them that cannot run their kernels.
  int64_t groups = 0, fallbacks = 0;
  /// Of the first fallback.
  std::string cause;
  /// How many runs of kernels have been checked.
  int64_t checks = 0;
};

} // namespace hp

// Which frames a stage's values lie in, and which its functions therefore need.

#pragma once

#include "runtime/plan/LoadedPlan.h"

#include <set>

namespace hp {

/// The values among `arguments`, and in their lists.
std::vector<uint32_t> tensorsIn(const std::vector<std::unique_ptr<plan::ArgumentT>> &arguments);

/// Frames are named by their positions in the stage's `frames`.
class FrameUse {
public:
  /// The stage's indices of values and frames must be in range.
  explicit FrameUse(const plan::StageT &stage);

  /// Empty for a value with a fixed address.
  const std::set<uint32_t> &framesOf(uint32_t value) const { return byValue[value]; }
  std::set<uint32_t> framesOf(const plan::FunctionT &function) const;

private:
  std::vector<std::set<uint32_t>> byValue;
};

} // namespace hp

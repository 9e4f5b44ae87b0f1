// The plan's schema, and conversions between its tables and the placement algebra.

#pragma once

#include "ir/placement/Redistribution.h"
#include "runtime/plan/Alignment.h"
#include "runtime/plan/Plan_generated.h"

namespace hp::plan {

inline constexpr uint32_t kPlanVersion = 1;

std::unique_ptr<DimensionT> encode(const hp::Dimension &dimension);
std::unique_ptr<PlacementT> encode(const hp::Placement &placement);
std::vector<std::unique_ptr<AxisT>> encode(const std::vector<hp::Axis> &axes);
Reduction encode(hp::Reduction reduction);
StepKind encode(hp::StepKind kind);

// These throw std::invalid_argument on a table that makes no sense.
hp::Dimension decode(const DimensionT &dimension);
hp::Placement decode(const PlacementT &placement);
std::vector<hp::Axis> decode(const std::vector<std::unique_ptr<AxisT>> &axes);
hp::Reduction decode(Reduction reduction);
hp::StepKind decode(StepKind kind);

} // namespace hp::plan

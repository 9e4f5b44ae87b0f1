// The files that hp-schedule writes.

#pragma once

#include "passes/pipeline/schedule/Planner.h"

namespace hp::schedule {

/// "F", "B", "W", "TF", "R" or "TB".
std::string_view symbolOf(Work work);

/// As on the command line.
std::string_view nameOf(Sharing sharing);
std::string_view nameOf(BlockBackward backward);

std::string toJson(const Pipeline &pipeline);

/// A row of jobs for each rank. The time axis reaches `span`, or the last job's end if that is
/// later.
std::string toSvg(const Pipeline &pipeline, double span);

} // namespace hp::schedule

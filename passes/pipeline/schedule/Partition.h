// Cuts a model's segments into stages of even cost. A stage's cost includes the transfers at its
// ends.

#pragma once

#include "passes/pipeline/schedule/Body.h"

namespace hp::schedule {

/// The segments that begin stages 1, 2, ... of `chunks` stages for each rank. `otherWork` is each
/// rank's time for a micro-batch besides its stages. There must be a segment for each stage.
///
/// The costliest stage is as cheap as it can be, and within that bound the stages are most even.
std::vector<size_t> balanceStages(const std::vector<Segment> &segments, int64_t chunks,
                                  Layout layout, const std::vector<double> &otherWork);

/// Moves `cuts` for as long as that evens out the ranks' totals. With several chunks, even stages
/// do not imply that: the segments are too coarse, and one rank may get all the larger stages.
std::vector<size_t> balanceRanks(const std::vector<Segment> &segments,
                                 const std::vector<size_t> &cuts, Layout layout,
                                 const std::vector<double> &otherWork);

} // namespace hp::schedule

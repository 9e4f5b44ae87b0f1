// Predicts when each job of an order runs.

#pragma once

#include "passes/pipeline/schedule/Body.h"

namespace hp::schedule {

/// Gives each job the earliest time that its rank's order and its inputs allow. The order must be
/// one that can finish.
///
/// With `leastGap`, a rank that would be idle for that part of a later job of the block runs the
/// job at once, but at most two rounds of micro-batches early. Connected forwards of a trained
/// block stay in place, since they keep their activations.
void simulate(Timeline &timeline, const Body &body, const Block &block = {},
              std::optional<double> leastGap = std::nullopt);

} // namespace hp::schedule

// MPipe Transpose: adds the jobs of the block to an order of the body, which stays as it is.
// The block's options must all be chosen.

#pragma once

#include "passes/pipeline/schedule/Body.h"

namespace hp::schedule {

/// `order` must have its times.
Timeline addBlock(const Timeline &order, const Body &body, const Block &block);

/// Each rank's time in the block, on average for one micro-batch of the step.
std::vector<double> blockWork(const Block &block, int64_t ranks, int64_t microbatches);

/// The time before and after the timeline in which rank 0 sends the block's parameters to the other
/// owners, and collects their gradients.
double exchangeSeconds(const Block &block, int64_t ranks, int64_t microbatches);

} // namespace hp::schedule

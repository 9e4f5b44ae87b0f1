// List scheduling: whenever a rank is free, a policy picks one of the jobs whose inputs are there.

#pragma once

#include "passes/pipeline/schedule/Body.h"

namespace hp::schedule {

struct Policy {
  /// Which of a Forward and a Backward goes first. Within a kind, the oldest micro-batch does.
  enum class Preference : uint8_t { Forward, Backward, Alternate };
  Preference preference = Preference::Forward;
  /// Keeps memory for a rank's later chunks, by capping the earlier ones at their usual share.
  bool reserves = false;
  /// Weights fill idle time, but not a gap that is shorter than this part of the job.
  double leastGap = 0;
  /// Whether Weights take the turn of a Forward that lacks memory.
  bool makesRoom = false;
};

/// An order with a split backward, in which no rank holds the activations of more than `limit`
/// micro-batches. There is one for any limit from 1.
Timeline orderGreedily(const Body &body, int64_t limit, const Policy &policy);

} // namespace hp::schedule

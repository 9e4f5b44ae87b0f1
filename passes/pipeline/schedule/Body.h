// The body of a pipeline: its stages and their ranks, without any transposed block.

#pragma once

#include "passes/pipeline/schedule/Planner.h"

namespace hp::schedule {

/// How stages are dealt to ranks. For three ranks, a loop is 0 1 2 0 1 2, and a V is 0 1 2 2 1 0.
enum class Layout : uint8_t { Loop, V };

int64_t rankOf(int64_t stage, int64_t ranks, Layout layout);

struct Stage {
  int64_t rank = 0;
  double forward = 0, backward = 0, weights = 0;
  /// The delay between it and the stage before it; 0 if they share a rank.
  double transfer = 0;
  /// Its part of what its rank keeps for one micro-batch. A rank's parts add up to 1.
  double activations = 0;
};

struct Body {
  Body(const Request &request, const std::vector<size_t> &cuts, Layout layout);

  int64_t chunks() const { return std::ssize(stages) / ranks; }
  /// No order is shorter. `otherWork` is each rank's further time for a micro-batch, if any.
  double leastSeconds(const std::vector<double> &otherWork = {}) const;
  /// The most micro-batches whose activations a rank holds, from a Forward to the stage's last job.
  double peakActivations(const Timeline &timeline) const;

  int64_t ranks, microbatches;
  std::vector<Stage> stages;
  /// Each rank's stages, in rising order.
  std::vector<std::vector<int64_t>> stagesOf;
};

/// Sums of `Stage::activations` are rounded, so they may pass a limit by this much.
inline constexpr double kActivationSlack = 1e-6;

/// Whether the timeline has Weights jobs.
bool splitsBackward(const Timeline &timeline);

} // namespace hp::schedule

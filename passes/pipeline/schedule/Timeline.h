// A pipeline's schedule, as a table of jobs in time. Plain C++.

#pragma once

#include <cstdint>
#include <vector>

namespace hp::schedule {

enum class Work : uint8_t {
  Forward,
  /// The gradients of the stage's inputs; of its weights too, in a schedule that has no Weights.
  Backward,
  Weights,
  /// MPipe Transpose: the block's forward, on the rank that owns the micro-batch.
  TransposedForward,
  /// The block's forward again, on rank 0, just before its backward.
  Recompute,
  TransposedBackward,
};

struct Job {
  Work work = Work::Forward;
  /// 0 for the block's jobs.
  int64_t stage = 0;
  int64_t microbatch = 0;
  /// Predicted, in seconds.
  double start = 0, end = 0;
};

/// For each micro-batch, these run one after the other: TransposedForward, the Forward of each
/// stage, the Backward of each from the last, and TransposedBackward. A stage's Weights follows its
/// Backward. All jobs of a stage are on one rank, and are listed even if they take no time.
struct Timeline {
  /// Each rank's jobs, in its order.
  std::vector<std::vector<Job>> ranks;

  double makespan() const;
  /// The part of all ranks' time that is idle.
  double bubble() const;
};

} // namespace hp::schedule

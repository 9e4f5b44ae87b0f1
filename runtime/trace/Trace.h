// A timeline of all ranks over a job's last steps.
//
// A stage runs the same instructions in every step, so ranks record nothing but times. The first
// rank has the whole plan, and finds there what each time belongs to.

#pragma once

#include "runtime/executor/Executor.h"

#include <filesystem>

namespace hp {

class Trace {
public:
  /// Some 50 MB of JSON, which viewers still open quickly.
  static constexpr int64_t kDefaultLimit = 250'000;

  /// Collective, for a job of `steps` on `mesh`, which is the plan's. It covers as many of the last
  /// steps as have `limit` instructions on all ranks together. If even one has more, it covers one
  /// step, and shows only its tasks and its communication. `plan` must outlive it.
  /// The job goes on after `stepsDone`, which is less than `steps`.
  Trace(const LoadedPlan &plan, dtensor::DeviceMesh mesh, int64_t steps,
        int64_t limit = kDefaultLimit, int64_t stepsDone = 0);

  /// For the settings of `step`, counted from 1. Empty if it is not covered.
  std::span<Timing> timingsOf(int64_t step);
  /// Collective, after the last step. The first rank writes Chrome's JSON format.
  void write(const std::filesystem::path &path) const;

private:
  int64_t instructionsPerStepOf(int64_t rank) const;

  const LoadedPlan &plan;
  dtensor::DeviceMesh mesh;
  int64_t firstStep = 1, coveredSteps = 0;
  bool showsOps = true;
  std::chrono::steady_clock::time_point origin;
  std::vector<Timing> timings;
};

} // namespace hp

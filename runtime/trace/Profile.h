// Where the time of a step goes, as a mean over steps and ranks.

#pragma once

#include "runtime/executor/Executor.h"

namespace hp {

class Profile {
public:
  /// `mesh` is the plan's. `plan` must outlive it.
  Profile(const LoadedPlan &plan, dtensor::DeviceMesh mesh);

  /// For a step's settings, unless a trace has given it room.
  std::span<Timing> room() { return spare; }
  /// Counts a step that took `seconds` in all. The first is dropped when a second comes.
  void add(std::span<const Timing> timings, double seconds);
  /// Collective, after at least one step. It measures the rate of matrix products.
  std::string report() const;

private:
  struct Sums {
    int64_t steps = 0;
    double seconds = 0;
    /// From the first instruction's beginning to the last one's end.
    double secondsInside = 0;
    /// For each instruction of a step, in the order they run.
    std::vector<double> secondsOf;
  };

  const LoadedPlan &plan;
  dtensor::DeviceMesh mesh;
  std::vector<Timing> spare;
  Sums sums;
  int64_t stepsSeen = 0;
};

} // namespace hp

// Everything that hp-run's flags say about a job.

#pragma once

#include "kernels/Optimizer.h"
#include "runtime/train/Schedule.h"

#include <chrono>
#include <filesystem>
#include <optional>
#include <vector>

namespace hp {

struct TrainingOptions {
  std::filesystem::path plan, weights, data;
  int64_t steps = 0;
  int64_t seed = 0;
  bool shuffle = false;

  RateSchedule rate;
  /// Its betas, epsilon and weight decay.
  kernels::AdamWOptions optimizer;
  /// Globs over the names of parameters.
  std::vector<std::string> noDecay;
  std::optional<double> clip;

  /// Each is empty if it is not wanted.
  std::filesystem::path metrics, dumpGrads, save, trace;

  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  std::optional<int> threads;
  bool deterministic = false;
  bool poison = false;
};

} // namespace hp

// Writes timings as events in Chrome's JSON trace format, which Perfetto reads.
//
// A rank is a process. Its thread shows steps, their tasks and their instructions. What is in
// flight lies on tracks below that, and an arrow leads from each send to the wait for its data.

#pragma once

#include "runtime/executor/Executor.h"
#include "runtime/io/File.h"
#include "runtime/plan/LoadedPlan.h"

namespace hp {

class TraceFile {
public:
  /// The file's times count from `origin`.
  TraceFile(const std::filesystem::path &path, const LoadedPlan &plan,
            std::chrono::steady_clock::time_point origin, bool showsOps);

  /// `timings` are those of whole steps, from `firstStep` on.
  void addRank(int64_t rank, int64_t firstStep, std::span<const Timing> timings);
  void commit();

private:
  class RankWriter;
  void addEvent(const std::string &json);

  AtomicFile file;
  const LoadedPlan &plan;
  std::chrono::steady_clock::time_point origin;
  bool showsOps;
  /// What is not in the file yet.
  std::string text;
  int64_t events = 0;
};

} // namespace hp

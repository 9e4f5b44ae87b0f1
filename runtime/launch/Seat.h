// A process's place in a job, however the job was started.

#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace hp {

struct Seat {
  int64_t rank = 0;
  int64_t worldSize = 1;
  /// Among the ranks on this machine.
  int64_t localRank = 0;
  int64_t localSize = 1;
  /// Whether the launcher has already given this process cores of its own.
  bool isBound = false;
  /// "torchrun" or "Slurm"; empty for our own launcher.
  std::string launcher;

  /// Where the store listens.
  std::string host = "127.0.0.1";
  uint16_t port = 0;
  /// If not, rank 0 serves it.
  bool launcherServesStore = false;
  /// A socket that already listens there, for rank 0 to serve; -1 if none.
  int listener = -1;
  /// The launcher's name for the job, which keeps apart the keys of jobs that share a store.
  std::string job;

  bool allLocal() const { return localSize == worldSize; }
};

/// Reads an environment variable.
using Environment = std::function<std::optional<std::string>(const std::string &)>;
std::optional<std::string> processEnvironment(const std::string &name);

/// The seat that torchrun or srun has given this process, if either started it.
std::optional<Seat> assignedSeat(const Environment &environment = processEnvironment);

} // namespace hp

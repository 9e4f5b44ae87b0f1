// A rank's part in a job: it agrees with the others before they start, and they fail together.

#pragma once

#include "runtime/launch/Launcher.h"
#include "runtime/launch/Store.h"

#include <atomic>
#include <map>
#include <thread>

namespace hp {

/// What all ranks must have in common, by the names that users know: {"--lr", "0.001"}.
using Terms = std::map<std::string, std::string>;

class Membership {
public:
  Membership(Seat seat, std::chrono::milliseconds timeout)
      : seat(std::move(seat)), timeout(timeout) {}

  /// Returns once all ranks have come with the same terms, with keys that no earlier attempt at the
  /// job has used. Otherwise all ranks throw an hp::Error that says what differs, who cannot start,
  /// or who is absent.
  ///
  /// Under torchrun or Slurm, a thread then calls `abort` if another rank leaves or is restarted,
  /// or if the store is lost. `abort` must outlive this object.
  JobStore join(const Terms &terms, const Abort &abort);

  /// Call it before the last barrier, after which the store's server may end at any time.
  void expectEnd() { isEnding = true; }

  /// Tells the other ranks why this one fails, whether or not it has joined. It gives up within
  /// seconds if they cannot be reached.
  void leave(const std::string &cause);

private:
  void watch(const JobStore &store, const Abort &abort, const std::stop_token &stop) const;

  Seat seat;
  std::chrono::milliseconds timeout;
  bool hasTriedToJoin = false;
  /// Kept, because rank 0's server lasts only as long as this does.
  std::optional<JobStore> job;
  /// The round in which the ranks have agreed.
  std::optional<JobStore> round;
  std::atomic<bool> isEnding = false;
  std::jthread watcher;
};

} // namespace hp

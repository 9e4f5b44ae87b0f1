// Under torchrun or Slurm no launcher of ours sees all ranks, so they keep watch over each other.

#pragma once

#include "runtime/launch/Blame.h"
#include "runtime/launch/Launcher.h"
#include "runtime/launch/Store.h"

#include <atomic>
#include <thread>

namespace hp {

/// It does nothing under our own launcher. Otherwise its threads call `abort`, which must outlive
/// it, when a roll call has found a rank to blame, when a wait is overdue, and when the job has not
/// obeyed a deferred SIGTERM within `timeout`.
class Vigil {
public:
  Vigil(Seat seat, std::chrono::milliseconds timeout, const Abort &abort);

  /// From now on this rank answers roll calls, through the keys of the job's current attempt.
  void attend(const JobStore &round);

  /// For a rank that has failed. If that was in a wait, it has the roll called, and returns only if
  /// that ends nothing: with the store's server if that is silent, and otherwise with `cause`.
  std::string explain(const std::string &cause);

private:
  using Clock = std::chrono::steady_clock;

  /// This thread never uses the store, whose calls have no deadline.
  void keepTime(const std::stop_token &stop);
  void converse(const JobStore &store, const std::stop_token &stop);
  void respond(const JobStore &store);
  void callRoll(const JobStore &store, const std::string &occasion, Clock::duration patience,
                const std::stop_token &stop);
  std::string blameStore() const;

  Seat seat;
  std::chrono::milliseconds timeout;
  const Abort &abort;

  std::atomic<bool> isAttending = false, wantsRollCall = false;
  /// When the store last replied.
  std::atomic<Clock::time_point> lastReply;
  int64_t callsAnswered = 0;
  std::jthread timekeeper, speaker;
};

/// This rank's own line of `describeWaits`, if it waits.
std::string describeOwnWait(const Seat &seat);

} // namespace hp

// Runs a job's ranks as processes, and sees to it that a failure ends them all with one message.

#pragma once

#include "runtime/launch/Seat.h"

#include <chrono>

namespace hp {

/// Reports a rank's failure and ends its process without returning. A rank calls it before it
/// closes its connections, so that the peers' complaints about those cannot come first.
using Abort = std::function<void(const std::string &message)>;
/// All that one rank does. It reports failures through its Abort, and does not throw.
using RankMain = std::function<void(const Seat &, const Abort &)>;

/// Forks the ranks, and returns when all have succeeded. Otherwise it kills and reaps them all, and
/// throws an hp::Error with the first cause; after SIGINT, SIGTERM or SIGHUP it dies of that
/// signal. Once one rank has finished, the others have `timeout` to follow, and so have all after a
/// deferred SIGTERM. The error names a rank that has died or stalled, and what the others wait in.
///
/// Forked ranks inherit the loaded libtorch and all that the caller has read, so they start at
/// once. The caller must have started no threads.
void launchLocalRanks(int64_t ranks, std::chrono::milliseconds timeout, const RankMain &rankMain);

/// Runs the one rank that torchrun or Slurm has started.
void runAssignedRank(const Seat &seat, const RankMain &rankMain);

} // namespace hp

// Finds the rank that has stalled a job, from what all ranks are doing.

#pragma once

#include "runtime/comm/Waiting.h"

#include <vector>

namespace hp {

/// A wait that outlasts the timeout by this much is inside a call that knows no deadline, such as
/// one to a store whose process has been stopped.
inline constexpr std::chrono::seconds kOverdue(3);

struct RankStatus {
  int64_t rank = 0;
  /// It is dead or stopped, and so has no wait.
  bool isSilent = false;
  std::optional<RankWait> wait;
};
using Attendance = std::vector<RankStatus>;

std::chrono::milliseconds longestWait(const Attendance &ranks);

/// Lines to end a message with, the longest wait first: "\n  ranks 0, 1 were waiting in ...".
std::string describeWaits(const Attendance &ranks);

/// A message that names the silent ranks, of which it says that they have `silence`. If there are
/// none, and a wait has run out, it names those that wait for nobody. Nothing if there are none of
/// those either.
std::optional<std::string> blame(const Attendance &ranks, std::string_view silence,
                                 std::chrono::milliseconds timeout);

/// The start of the message for a job that has not obeyed a deferred SIGTERM.
std::string describeIgnoredTermination(std::chrono::milliseconds timeout);

} // namespace hp

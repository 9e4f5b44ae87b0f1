// Places the starts and ends of transfers among a timeline's jobs. Plain C++.
//
// Each ordered pair of ranks has one link, which matches sends and receives by their order alone.
// A send ends only once its receive has started.

#pragma once

#include "passes/pipeline/schedule/Timeline.h"

namespace hp::schedule {

/// A message for each micro-batch, from the end of one job to the start of a later one, which need
/// not be the next. A Recompute sends nothing. Both jobs may be on one rank.
struct Channel {
  Work fromWork = Work::Forward;
  int64_t fromStage = 0;
  Work toWork = Work::Forward;
  int64_t toStage = 0;
};

enum class Action : uint8_t { Run, StartSend, FinishSend, StartReceive, FinishReceive };

struct Event {
  Action action = Action::Run;
  /// For Run, a position in the rank's jobs; otherwise one in the channels.
  size_t index = 0;
  int64_t microbatch = 0;
  /// The other end of a transfer.
  int64_t peer = 0;
};

/// Each rank's events. They cannot deadlock, whatever the real times are. A receive starts before
/// its send is predicted to, and a send is finished a job later, so transfers overlap the jobs.
/// Throws std::invalid_argument if a channel's job is missing, or if no order of the jobs sends
/// each message before it is needed.
std::vector<std::vector<Event>> placeTransfers(const Timeline &timeline,
                                               const std::vector<Channel> &channels);

} // namespace hp::schedule

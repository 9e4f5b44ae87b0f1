// Compares the clocks of two ranks, which may be on different machines.

#pragma once

#include "runtime/comm/Communicator.h"

#include <chrono>
#include <functional>

namespace hp {

using ClockReading = std::function<std::chrono::steady_clock::time_point()>;

/// On member 0: how far the clock of the other `member` is ahead, to within half a round trip. It
/// is exactly 0 if the two share a clock. That member calls `answerClockQueries` meanwhile.
std::chrono::nanoseconds measureClockOffset(Communicator &group, int64_t member);
void answerClockQueries(Communicator &group,
                        const ClockReading &now = std::chrono::steady_clock::now);

} // namespace hp

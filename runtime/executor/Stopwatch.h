// Times a step's instructions, by the clock of the device that runs them.

#pragma once

#include "runtime/executor/Executor.h"

#include <c10/core/Event.h>

#include <vector>

namespace hp {

class Stopwatch {
public:
  /// With no `timings`, it does nothing.
  Stopwatch(std::span<Timing> timings, c10::Stream stream) : timings(timings), stream(stream) {
    if (!timings.empty() && stream.device_type() != c10::kCPU)
      mark();
  }

  template <typename Work>
  void time(const Work &work) {
    if (timings.empty())
      return work();
    if (!marks.empty()) {
      work();
      return mark();
    }
    timings[done].begin = Clock::now();
    work();
    timings[done++].end = Clock::now();
  }

  /// Waits for a GPU, and puts its times on the host's clock by that moment.
  void finish() const {
    if (marks.empty())
      return;
    marks.back().synchronize();
    const Clock::time_point end = Clock::now();
    auto timeOf = [&](const c10::Event &event) {
      std::chrono::duration<double, std::milli> before(event.elapsedTime(marks.back()));
      return end - std::chrono::round<Clock::duration>(before);
    };
    for (size_t i = 0; i < timings.size(); ++i)
      timings[i] = {i == 0 ? timeOf(marks[0]) : timings[i - 1].end, timeOf(marks[i + 1])};
  }

private:
  using Clock = std::chrono::steady_clock;

  void mark() {
    marks.emplace_back(stream.device_type(), c10::EventFlag::BACKEND_DEFAULT).record(stream);
  }

  std::span<Timing> timings;
  c10::Stream stream;
  size_t done = 0;
  /// On a GPU: the step's start, and the end of each instruction.
  std::vector<c10::Event> marks;
};

} // namespace hp

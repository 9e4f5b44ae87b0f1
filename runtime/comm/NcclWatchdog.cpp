#include "runtime/comm/NcclWatchdog.h"

#include "runtime/comm/Rendezvous.h"
#include "runtime/device/Device.h"

#include <algorithm>
#include <format>

namespace hp {

NcclWatchdog::NcclWatchdog(c10::Device gpu, std::chrono::milliseconds timeout, Inspect inspect,
                           Alarm alarm)
    : gpu(gpu), timeout(timeout), inspect(std::move(inspect)), alarm(std::move(alarm)),
      thread([this](const std::stop_token &stop) { run(stop); }) {}

void NcclWatchdog::watch(std::shared_ptr<const NcclOperation> operation) {
  std::scoped_lock lock(mutex);
  arrivals.push_back({std::move(operation)});
}

void NcclWatchdog::run(const std::stop_token &stop) {
  constexpr std::chrono::milliseconds kInterval(50);
  std::condition_variable_any pause;
  std::vector<Watched> watched;
  std::optional<std::string> trouble;
  try {
    // Otherwise this thread's first query would take memory on GPU 0.
    claimGpu(gpu.index());
    while (!trouble) {
      std::unique_lock lock(mutex);
      if (pause.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); }))
        return;
      std::ranges::move(std::exchange(arrivals, {}), std::back_inserter(watched));
      lock.unlock();
      trouble = findTrouble(watched);
      noteWait(watched);
    }
  } catch (const c10::Error &failure) {
    trouble = std::format("the GPU has failed: {}", failure.what_without_backtrace());
  }
  alarm(*trouble);
}

void NcclWatchdog::noteWait(const std::vector<Watched> &watched) {
  if (!watched.empty() && watched.front().operation == awaited)
    return;
  awaited.reset();
  waiting.reset();
  if (watched.empty())
    return;
  const auto &[operation, deadline] = watched.front();
  if (deadline - timeout > Clock::now() - kNoticeableWait)
    return;
  awaited = operation;
  waiting.emplace(operation->description, deadline - timeout);
}

std::optional<std::string> NcclWatchdog::findTrouble(std::vector<Watched> &watched) const {
  // NCCL may end an operation by failing, so look for errors before dropping any.
  std::vector<const NcclLane *> inspected;
  for (const auto &[operation, deadline] : watched) {
    if (std::ranges::find(inspected, operation->lane) != inspected.end())
      continue;
    inspected.push_back(operation->lane);
    if (std::optional<std::string> error = inspect(*operation->lane))
      return std::format("{} failed: {}", operation->description, *error);
  }
  std::erase_if(watched, [](const Watched &entry) { return entry.operation->ended.query(); });
  Clock::time_point now = Clock::now();
  for (auto &[operation, deadline] : watched) {
    if (now >= deadline)
      return std::format("{} did not end within {}; {}", operation->description,
                         describeTimeout(timeout), kStuckRank);
    // They become ready in the order of their starts.
    if (deadline == Clock::time_point::max() && !operation->ready.query())
      break;
    deadline = std::min(deadline, now + timeout);
  }
  return std::nullopt;
}

} // namespace hp

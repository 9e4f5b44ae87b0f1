// Notices that an operation on the GPU has failed, or is overdue.
//
// The thread that trains cannot do that: once a stuck operation has filled the GPU's queue, that
// thread blocks inside whichever CUDA call comes next.

#pragma once

#include "runtime/comm/Waiting.h"

#include <c10/core/Event.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace hp {

struct NcclLane;

/// A collective or a transfer that has been given to the GPU.
struct NcclOperation {
  const NcclLane *lane = nullptr;
  /// "all_gather of 64 Float elements among ranks 0, 1"
  std::string description;
  /// When the computation has come to its start, and when it has ended.
  c10::Event ready{c10::kCUDA}, ended{c10::kCUDA};
};

class NcclWatchdog {
public:
  /// Gives the error that NCCL has met on a lane, if any.
  using Inspect = std::function<std::optional<std::string>(const NcclLane &)>;
  using Alarm = std::function<void(const std::string &message)>;

  /// Both functions are called on the watchdog's own thread, and `alarm` at most once. An
  /// operation's `timeout` counts from when it is ready, however far the host has run ahead.
  NcclWatchdog(c10::Device gpu, std::chrono::milliseconds timeout, Inspect inspect, Alarm alarm);

  /// Both of its events have been recorded.
  void watch(std::shared_ptr<const NcclOperation> operation);

private:
  using Clock = std::chrono::steady_clock;
  struct Watched {
    std::shared_ptr<const NcclOperation> operation;
    Clock::time_point deadline = Clock::time_point::max();
  };

  void run(const std::stop_token &stop);
  std::optional<std::string> findTrouble(std::vector<Watched> &watched) const;
  /// The rank counts as waiting in its oldest operation, once that has been ready for a while.
  void noteWait(const std::vector<Watched> &watched);

  c10::Device gpu;
  std::chrono::milliseconds timeout;
  Inspect inspect;
  Alarm alarm;

  std::mutex mutex;
  std::vector<Watched> arrivals;
  std::shared_ptr<const NcclOperation> awaited;
  std::optional<Waiting> waiting;
  /// Last, so that it is joined first.
  std::jthread thread;
};

} // namespace hp

// What this rank waits for the others in, kept where another thread or process can look it up.
//
// When a job stalls, the rank that waits for nobody is the cause. A step's waits are noted only
// once they have lasted kNoticeableWait, so a healthy one pays nothing.

#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <optional>
#include <string>

namespace hp {

inline constexpr std::chrono::milliseconds kNoticeableWait(50);

struct RankWait {
  /// "all_gather of 64 Float elements among ranks 0, 1 (model.py:41: layers.2)"
  std::string operation;
  std::chrono::milliseconds lasted{};
};

/// Notes a wait while it exists. One that ends in an exception stays noted: the rank has given up,
/// but is no more to blame than before. For any thread.
class Waiting {
public:
  using Clock = std::chrono::steady_clock;

  explicit Waiting(std::string operation, Clock::time_point since = Clock::now());
  Waiting(const Waiting &) = delete;
  Waiting &operator=(const Waiting &) = delete;
  ~Waiting();

private:
  std::pair<Clock::time_point, uint64_t> key;
};

/// While it exists, this thread's waits say that they come from `location`, which outlives it.
class WaitLocation {
public:
  explicit WaitLocation(std::string_view location);
  WaitLocation(const WaitLocation &) = delete;
  WaitLocation &operator=(const WaitLocation &) = delete;
  ~WaitLocation();
};

/// The oldest of this process's waits.
std::optional<RankWait> currentWait();

/// A rank's `currentWait`, in a form that shared memory can hold. Reading it takes no lock, because
/// the writer may be stopped or killed at any point.
class WaitRecord {
public:
  /// From now on it follows this process's waits.
  void claim();
  std::optional<RankWait> read() const;

private:
  friend class Waiting;
  static void update();

  /// In the clock's ticks. It is 0 while there is no wait, and while the text changes.
  std::atomic<Waiting::Clock::rep> since = 0;
  std::array<std::atomic<char>, 504> operation{};
};

} // namespace hp

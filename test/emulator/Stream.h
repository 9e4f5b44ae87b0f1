// Streams and events.
//
// Transfers and communication run on their stream's own thread, each after a random delay. Kernels
// run on the host's thread, once their stream has caught up. The host learns nothing from that
// wait: to the race checker, a kernel has ended only when the host has synchronised with it.

#pragma once

#include "test/emulator/Races.h"

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <random>
#include <string_view>

namespace hp::emulator {

/// Of the calling thread.
int currentDevice();
void setCurrentDevice(int device);
/// It counts as one synchronisation.
void synchronizeDevice(int device);

class Stream;

/// The moment after all the work that a stream had been given.
class Event {
public:
  /// Always false the first time, unless the host has reason to know better.
  bool query();
  void synchronize(std::string_view reason) const;
  /// Once it has passed.
  std::chrono::steady_clock::time_point time() const { return *passed; }

private:
  friend class Stream;
  friend void synchronizeDevice(int device);

  void await() const;

  Stream *stream = nullptr;
  uint64_t tasks = 0;
  Races::Clock moment;
  std::shared_ptr<std::chrono::steady_clock::time_point> passed;
  bool wasQueried = false;
};

class Stream {
public:
  /// Number 0 is the device's default stream.
  static Stream &of(int device, int64_t id);
  /// From a cudaStream_t. Null is the default stream of the current device.
  static Stream &ofHandle(void *handle);
  static Stream &current(int device);

  int device() const { return owner; }
  int64_t id() const { return number; }
  void *handle() { return number == 0 ? nullptr : this; }
  void makeCurrent();
  /// For the faults that ignore waits.
  void markAsCarryingNccl() { carriesNccl = true; }

  void enqueue(const std::string &name, std::span<const Access> accesses,
               std::function<void()> work);
  /// Returns when the caller may do the work.
  void takeTurn(const std::string &name, std::span<const Access> accesses);
  /// The host runs `action` when it learns that the work so far has ended.
  void onceSeen(std::function<void()> action);

  Event record();
  /// It never blocks the host.
  void wait(const Event &event);
  /// For the emulator's own use. A program's question is `query`.
  bool isIdle() const;
  bool query();

private:
  friend class Event;

  Stream(int device, int64_t id);
  void push(std::function<void()> task);
  void serve();
  void reach(uint64_t tasks);

  const int owner;
  const int64_t number;
  const size_t timeline;
  bool carriesNccl = false;
  std::minstd_rand random;

  std::deque<std::function<void()>> queue;
  uint64_t pushed = 0, ended = 0;
  std::condition_variable changed;
};

} // namespace hp::emulator

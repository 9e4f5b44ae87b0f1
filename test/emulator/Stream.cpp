#include "test/emulator/Stream.h"

#include "test/emulator/Memory.h"
#include "test/emulator/Settings.h"

#include <unistd.h>

#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace hp::emulator {
namespace {

/// One mutex guards this and the queues of all streams.
struct Shared {
  std::mutex mutex;
  Races races;
  std::map<std::pair<int, int64_t>, std::unique_ptr<Stream>> streams;
  std::list<std::pair<Races::Clock, std::function<void()>>> onceSeen;
};

Shared &shared() {
  static auto *const instance = new Shared;
  return *instance;
}

thread_local int threadDevice = 0;
thread_local std::map<int, int64_t> threadStreams;

/// What another thread sees, such as a watchdog, tells the one that issues work nothing.
bool isHost() { return ::gettid() == ::getpid(); }

void learn(const Races::Clock &moment) {
  if (!isHost())
    return;
  std::vector<std::function<void()>> due;
  {
    std::scoped_lock lock(shared().mutex);
    shared().races.learn(moment);
    shared().onceSeen.remove_if([&](auto &entry) {
      bool isDue = shared().races.knows(entry.first);
      if (isDue)
        due.push_back(std::move(entry.second));
      return isDue;
    });
  }
  for (const std::function<void()> &action : due)
    action();
}

} // namespace

int currentDevice() { return threadDevice; }
void setCurrentDevice(int device) { threadDevice = device; }

void synchronizeDevice(int device) {
  log("sync", "device");
  std::vector<Stream *> streams;
  {
    std::scoped_lock lock(shared().mutex);
    for (const auto &[key, stream] : shared().streams)
      if (key.first == device)
        streams.push_back(stream.get());
  }
  for (Stream *stream : streams)
    stream->record().await();
}

bool Event::query() {
  {
    std::scoped_lock lock(shared().mutex);
    bool hasPassed = stream->ended >= tasks;
    if (!isHost())
      return hasPassed;
    if (hasPassed && shared().races.knows(moment))
      return true;
    if (!std::exchange(wasQueried, true) || !hasPassed)
      return false;
  }
  synchronize("polled event");
  return true;
}

void Event::synchronize(std::string_view reason) const {
  log("sync", reason);
  await();
}

void Event::await() const {
  stream->reach(tasks);
  learn(moment);
}

Stream::Stream(int device, int64_t id)
    : owner(device), number(id),
      timeline(shared().races.addStream("stream " + std::to_string(id))) {
  std::seed_seq seeds{int64_t{settings().seed}, int64_t{device}, id};
  random.seed(seeds);
}

Stream &Stream::of(int device, int64_t id) {
  if (device < 0 || device >= settings().devices)
    fail("there is no device " + std::to_string(device));
  std::scoped_lock lock(shared().mutex);
  std::unique_ptr<Stream> &stream = shared().streams[{device, id}];
  if (!stream)
    stream.reset(new Stream(device, id));
  return *stream;
}

Stream &Stream::ofHandle(void *handle) {
  if (!handle)
    return of(currentDevice(), 0);
  std::scoped_lock lock(shared().mutex);
  for (const auto &[key, stream] : shared().streams)
    if (stream.get() == handle)
      return *stream;
  fail("a stream's handle is not one that a stream gave");
}

Stream &Stream::current(int device) { return of(device, threadStreams[device]); }
void Stream::makeCurrent() { threadStreams[owner] = number; }

void Stream::enqueue(const std::string &name, std::span<const Access> accesses,
                     std::function<void()> work) {
  exposeDeviceMemory(false);
  std::scoped_lock lock(shared().mutex);
  shared().races.issue(timeline, name, accesses);
  // Half of all work is prompt, so that any stream may overtake any other.
  auto delay = settings().longestDelay * (random() % 2) * (random() % 1000) / 1000;
  push([delay, work = std::move(work)] {
    std::this_thread::sleep_for(delay);
    work();
  });
}

void Stream::takeTurn(const std::string &name, std::span<const Access> accesses) {
  exposeDeviceMemory(false);
  std::unique_lock lock(shared().mutex);
  shared().races.issue(timeline, name, accesses);
  changed.wait(lock, [&] { return ended == pushed; });
}

void Stream::onceSeen(std::function<void()> action) {
  std::scoped_lock lock(shared().mutex);
  shared().onceSeen.emplace_back(shared().races.record(timeline), std::move(action));
}

Event Stream::record() {
  exposeDeviceMemory(false);
  using Clock = std::chrono::steady_clock;
  Event event;
  event.stream = this;
  event.passed = std::make_shared<Clock::time_point>(Clock::now());
  std::scoped_lock lock(shared().mutex);
  if (ended != pushed)
    push([passed = event.passed] { *passed = Clock::now(); });
  event.tasks = pushed;
  event.moment = shared().races.record(timeline);
  return event;
}

void Stream::wait(const Event &event) {
  Stream &other = *event.stream;
  if (carriesNccl != other.carriesNccl &&
      settings().fault == (carriesNccl ? Fault::NcclDoesNotWait : Fault::NobodyWaitsForNccl))
    return;
  std::scoped_lock lock(shared().mutex);
  shared().races.wait(timeline, event.moment);
  if (&other != this && other.ended < event.tasks)
    push([&other, tasks = event.tasks] { other.reach(tasks); });
}

bool Stream::isIdle() const {
  std::scoped_lock lock(shared().mutex);
  return ended == pushed;
}

bool Stream::query() {
  if (!isIdle())
    return false;
  if (isHost())
    record().synchronize("polled stream");
  return true;
}

/// With the mutex held.
void Stream::push(std::function<void()> task) {
  if (pushed++ == 0)
    std::thread(&Stream::serve, this).detach();
  queue.push_back(std::move(task));
  changed.notify_all();
}

void Stream::serve() {
  std::unique_lock lock(shared().mutex);
  while (true) {
    changed.wait(lock, [&] { return !queue.empty(); });
    std::function<void()> task = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    ++ended;
    changed.notify_all();
  }
}

void Stream::reach(uint64_t tasks) {
  std::unique_lock lock(shared().mutex);
  changed.wait(lock, [&] { return ended >= tasks; });
}

} // namespace hp::emulator

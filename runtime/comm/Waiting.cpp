#include "runtime/comm/Waiting.h"

#include <algorithm>
#include <exception>
#include <format>
#include <map>
#include <mutex>

namespace hp {
namespace {

struct NotedWaits {
  std::mutex mutex;
  /// Oldest first. The number tells apart those of one instant.
  std::map<std::pair<Waiting::Clock::time_point, uint64_t>, std::string> operations;
  uint64_t count = 0;
  WaitRecord *record = nullptr;
};

NotedWaits notedWaits;
thread_local std::string_view waitLocation;

std::chrono::milliseconds timeSince(Waiting::Clock::time_point start) {
  return std::chrono::ceil<std::chrono::milliseconds>(Waiting::Clock::now() - start);
}

} // namespace

Waiting::Waiting(std::string operation, Clock::time_point since) {
  if (!waitLocation.empty())
    operation += std::format(" ({})", waitLocation);
  std::scoped_lock lock(notedWaits.mutex);
  key = {since, ++notedWaits.count};
  notedWaits.operations.emplace(key, std::move(operation));
  WaitRecord::update();
}

Waiting::~Waiting() {
  if (std::uncaught_exceptions() != 0)
    return;
  std::scoped_lock lock(notedWaits.mutex);
  notedWaits.operations.erase(key);
  WaitRecord::update();
}

WaitLocation::WaitLocation(std::string_view location) { waitLocation = location; }
WaitLocation::~WaitLocation() { waitLocation = {}; }

std::optional<RankWait> currentWait() {
  std::scoped_lock lock(notedWaits.mutex);
  if (notedWaits.operations.empty())
    return std::nullopt;
  const auto &[key, operation] = *notedWaits.operations.begin();
  return RankWait{operation, timeSince(key.first)};
}

void WaitRecord::claim() {
  std::scoped_lock lock(notedWaits.mutex);
  notedWaits.record = this;
  update();
}

void WaitRecord::update() {
  WaitRecord *record = notedWaits.record;
  if (!record)
    return;
  record->since = 0;
  if (notedWaits.operations.empty())
    return;
  const auto &[key, text] = *notedWaits.operations.begin();
  const size_t length = std::min(text.size(), record->operation.size() - 1);
  std::copy_n(text.begin(), length, record->operation.begin());
  record->operation[length] = '\0';
  record->since = key.first.time_since_epoch().count();
}

std::optional<RankWait> WaitRecord::read() const {
  while (const Waiting::Clock::rep start = since) {
    std::string text;
    while (const char next = operation[text.size()])
      text += next;
    if (since == start)
      return RankWait{text, timeSince(Waiting::Clock::time_point(Waiting::Clock::duration(start)))};
  }
  return std::nullopt;
}

} // namespace hp

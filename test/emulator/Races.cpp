#include "test/emulator/Races.h"

#include "test/emulator/Settings.h"

#include <algorithm>
#include <ranges>

namespace hp::emulator {
namespace {

uint64_t timeOf(const Races::Clock &clock, size_t stream) {
  return stream < clock.size() ? clock[stream] : 0;
}

void merge(Races::Clock &clock, const Races::Clock &other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t stream = 0; stream < other.size(); ++stream)
    clock[stream] = std::max(clock[stream], other[stream]);
}

std::string describe(const std::string &work, const std::string &stream, const Access &access) {
  return work + " on " + stream + (access.writes ? " writes" : " reads");
}

} // namespace

size_t sharedBytes(const Access &a, const Access &b) {
  auto first = reinterpret_cast<uintptr_t>(a.data), second = reinterpret_cast<uintptr_t>(b.data);
  uintptr_t start = std::max(first, second), end = std::min(first + a.bytes, second + b.bytes);
  return end > start ? end - start : 0;
}

size_t Races::addStream(std::string name) {
  streams.push_back({std::move(name), Clock(streams.size() + 1)});
  return streams.size() - 1;
}

void Races::advance(size_t stream) {
  merge(streams[stream].clock, host);
  ++streams[stream].clock[stream];
}

void Races::issue(size_t stream, const std::string &work, std::span<const Access> accesses) {
  advance(stream);
  Timeline &own = streams[stream];
  for (size_t other = 0; other < streams.size(); ++other) {
    for (const Use &use : streams[other].uses | std::views::reverse) {
      if (use.time <= timeOf(own.clock, other))
        break;
      for (const Access &access : accesses) {
        size_t bytes = sharedBytes(access, use.access);
        if (bytes != 0 && (access.writes || use.access.writes))
          fail("a race: " + describe(work, own.name, access) + " " + std::to_string(bytes) +
               " bytes that an earlier " + describe(use.work, streams[other].name, use.access) +
               ", and no event orders the two");
      }
    }
  }
  for (const Access &access : accesses)
    own.uses.push_back({access, own.clock[stream], work});
}

Races::Clock Races::record(size_t stream) {
  advance(stream);
  return streams[stream].clock;
}

void Races::wait(size_t stream, const Clock &moment) { merge(streams[stream].clock, moment); }

void Races::learn(const Clock &moment) {
  merge(host, moment);
  for (size_t stream = 0; stream < streams.size(); ++stream) {
    std::deque<Use> &uses = streams[stream].uses;
    while (!uses.empty() && uses.front().time <= timeOf(host, stream))
      uses.pop_front();
  }
}

bool Races::knows(const Clock &moment) const {
  for (size_t stream = 0; stream < moment.size(); ++stream)
    if (moment[stream] > timeOf(host, stream))
      return false;
  return true;
}

} // namespace hp::emulator

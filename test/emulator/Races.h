// Finds accesses to device memory that conflict, and that no event orders.
//
// It sees work in the order in which the host issues it, so its verdict does not depend on timing.
// Each stream has a vector clock, and so has the host, which learns only by synchronising.

#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

namespace hp::emulator {

struct Access {
  const void *data = nullptr;
  size_t bytes = 0;
  bool writes = false;
};

/// How many bytes two accesses have in common.
size_t sharedBytes(const Access &a, const Access &b);

class Races {
public:
  /// For each stream, how much of its work has ended. Missing entries are 0.
  using Clock = std::vector<uint64_t>;

  /// Streams are numbered from 0.
  size_t addStream(std::string name);
  /// Ends the process if the work races with work that was issued before.
  void issue(size_t stream, const std::string &work, std::span<const Access> accesses);
  /// The moment after all that `stream` has been given.
  Clock record(size_t stream);
  void wait(size_t stream, const Clock &moment);

  /// The host has seen `moment` pass, so it precedes all work that is issued from now on.
  void learn(const Clock &moment);
  bool knows(const Clock &moment) const;

private:
  struct Use {
    Access access;
    uint64_t time = 0;
    std::string work;
  };
  struct Timeline {
    std::string name;
    Clock clock;
    /// Those that the host has not seen end, oldest first.
    std::deque<Use> uses;
  };

  void advance(size_t stream);

  std::vector<Timeline> streams;
  Clock host;
};

} // namespace hp::emulator

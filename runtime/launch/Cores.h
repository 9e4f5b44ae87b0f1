// Divides a machine's cores among its ranks.

#pragma once

#include "runtime/launch/Seat.h"

#include <vector>

namespace hp {

struct CoreShare {
  int threads = 1;
  /// Empty if the rank is not to be pinned.
  std::vector<int> cores;

  bool operator==(const CoreShare &) const = default;
};

/// All ranks get as many threads, because the count decides how kernels round, and replicas must
/// not drift apart. `quota` is how many of `cores` may be busy at once. `threads` overrides.
CoreShare shareOfCores(const std::vector<int> &cores, int quota, const Seat &seat,
                       std::optional<int> threads);

/// Pins this process to its share of the cores that it may use, and sets libtorch's number of
/// threads. Call it before any thread starts.
CoreShare claimCores(const Seat &seat, std::optional<int> threads);
/// Starts libtorch's threads and, if there is one for each core of the share, pins each to its own.
/// The calling thread keeps the whole share, for the threads that it starts later to inherit.
void pinThreads(const CoreShare &share);

} // namespace hp

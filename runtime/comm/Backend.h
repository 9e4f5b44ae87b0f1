// What a communication library provides to the world.

#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/comm/Rendezvous.h"

#include <memory>

namespace hp {

/// This rank's connection to the others. It outlives the communicators that it makes.
class Backend {
public:
  virtual ~Backend() = default;

  /// Waits for the other `members`, who ask with the same list. There are at least two.
  virtual std::unique_ptr<Communicator> join(const std::vector<int64_t> &members) = 0;
  virtual void progress() = 0;
};

/// Waits for all ranks. Exists only if the runtime is built with UCC.
std::unique_ptr<Backend> connectThroughUcc(Rendezvous rendezvous, bool allLocal);

} // namespace hp

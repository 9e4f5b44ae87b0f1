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
/// Likewise with NCCL. `gpu` is this thread's.
std::unique_ptr<Backend> connectThroughNccl(Rendezvous rendezvous, const Mesh &mesh,
                                            c10::Device gpu, bool allLocal);

// What all libraries' errors have in common. `from` and `to` are places among the members.

std::string describeCollective(std::string_view kind, int64_t count, c10::ScalarType dtype,
                               const Rendezvous &group);
std::string describeTransfer(int64_t count, c10::ScalarType dtype, int64_t from, int64_t to,
                             const Rendezvous &group);
/// Throws hp::Error unless they are two members.
void requireLink(int64_t from, int64_t to, const Rendezvous &group);

} // namespace hp

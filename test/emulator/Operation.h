// What one collective, send or receive of NCCL means on one rank: the memory that it uses, the
// messages that it exchanges, and the arithmetic that follows them.

#pragma once

#include "test/emulator/Channels.h"
#include "test/emulator/Races.h"

#include <nccl.h>

namespace hp::emulator {

enum class Kind : uint8_t { AllGather, AllReduce, Broadcast, ReduceScatter, Send, Recv };

struct Operation {
  Kind kind{};
  const void *source = nullptr;
  void *result = nullptr;
  size_t count = 0;
  ncclDataType_t type{};
  ncclRedOp_t reduction = ncclSum;
  /// The root, or the peer.
  int other = 0;
  /// This rank's place in the communicator, and the number of places.
  int rank = 0, size = 0;

  std::string name() const;
  /// Why NCCL's rules forbid it on `device`.
  std::optional<std::string> flaw(int device) const;
  std::vector<Access> accesses() const;
  /// Whether it is a send or a receive.
  bool isTransfer() const { return kind == Kind::Send || kind == Kind::Recv; }

  /// A collective has one to and one from every rank. `inbox` must outlive them.
  std::vector<Message> messages(std::vector<std::byte> &inbox) const;
  /// Writes the result, once the messages have ended.
  void finish(std::span<const std::byte> inbox) const;
};

} // namespace hp::emulator

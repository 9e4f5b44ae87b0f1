// A rank's transfers to and from the ranks of other stages, and itself.

#pragma once

#include "runtime/comm/Communicator.h"

#include <span>

namespace hp {

class Links {
public:
  /// What a plan knows a transfer by, from its start to its finish.
  struct Name {
    bool isSend = false;
    uint32_t value = 0, label = 0, microbatch = 0;

    bool operator==(const Name &) const = default;
  };

  /// `pipeline` is the ranks that differ from this one only in their stage. `stream` is the
  /// compute stream of the device on which the memory lies.
  Links(Communicator &pipeline, c10::Stream stream) : pipeline(pipeline), stream(stream) {}

  /// `memory` belongs to the transfer until `finish`. The other end's has the same size.
  void start(const Name &name, std::span<std::byte> memory, c10::ScalarType dtype, int64_t peer);
  /// For a transfer that has started.
  void finish(const Name &name);

private:
  struct Transfer {
    Name name;
    std::span<std::byte> memory;
    Request request;
    /// Whether this rank is its peer, and has yet to start the other end.
    bool awaitsSelf = false;
  };

  void meetSelf(Transfer &transfer);

  Communicator &pipeline;
  c10::Stream stream;
  /// Oldest first.
  std::vector<Transfer> inFlight;
};

} // namespace hp

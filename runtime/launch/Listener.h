// Listening TCP sockets: one that only this machine can reach, and the wait for another's.

#pragma once

#include "runtime/io/File.h"

#include <chrono>
#include <optional>

namespace hp {

struct LoopbackListener {
  /// With port 0, the kernel picks a free one, which nobody can take while the socket is open.
  explicit LoopbackListener(uint16_t wantedPort = 0);

  Descriptor socket;
  uint16_t port = 0;
};

/// Waits until `host` accepts a connection on `port`. Returns the last obstacle if it never does.
std::optional<std::string> awaitListener(const std::string &host, uint16_t port,
                                         std::chrono::milliseconds timeout);

} // namespace hp

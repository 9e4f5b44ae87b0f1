// A TCP socket that only this machine can reach.

#pragma once

#include "runtime/io/File.h"

namespace hp {

struct LoopbackListener {
  /// With port 0, the kernel picks a free one, which nobody can take while the socket is open.
  explicit LoopbackListener(uint16_t wantedPort = 0);

  Descriptor socket;
  uint16_t port = 0;
};

} // namespace hp

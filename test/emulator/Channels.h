// Carries messages between the ranks of one stand-in communicator, over Unix sockets. Their names
// are abstract, so a killed process leaves nothing behind.

#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace hp::emulator {

struct Message {
  bool isOutgoing = false;
  int peer = 0;
  /// What this end believes that the two are doing. Both ends must use the same words.
  std::string purpose;
  std::span<std::byte> payload = {};
};

/// Thrown by whatever was waiting when the channels were closed.
struct Closed {};

/// There is a channel from each rank to each, itself included. The nth message that is sent on one
/// meets the nth that is received, and no payload moves until both ends have arrived.
class Channels {
public:
  Channels();
  Channels(const Channels &) = delete;
  Channels &operator=(const Channels &) = delete;

  /// Waits for all ranks to call it with the same name.
  void connect(const std::string &name, int rank, int size);
  /// Advances all messages together until they have ended. If a peer disagrees, it says how. A peer
  /// that has died is never noticed, as over NVLink.
  std::optional<std::string> exchange(std::span<const Message> messages) const;
  /// For any thread. The sockets stay open until the process ends.
  void close() const;
  [[noreturn]] void waitUntilClosed() const;

private:
  int alarm = -1;
  /// By their peers.
  std::vector<int> outgoing, incoming;
};

} // namespace hp::emulator

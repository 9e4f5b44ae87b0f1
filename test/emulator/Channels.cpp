#include "test/emulator/Channels.h"

#include "test/emulator/Settings.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

namespace hp::emulator {
namespace {

constexpr int kForever = -1;

template <typename Result>
Result checked(Result result, const char *call) {
  if (result < 0)
    fail(std::string(call) + " failed: " + std::strerror(errno));
  return result;
}

void await(std::vector<pollfd> sockets, int alarm, int milliseconds = kForever) {
  sockets.push_back({alarm, POLLIN});
  checked(TEMP_FAILURE_RETRY(::poll(sockets.data(), sockets.size(), milliseconds)), "poll");
  if (sockets.back().revents != 0)
    throw Closed();
}

int openSocket() { return checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"); }

/// For bind and connect.
int callWithAddress(int (*call)(int, const sockaddr *, socklen_t), int socket,
                    const std::string &name, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::string path = name + "/" + std::to_string(rank);
  if (path.size() >= sizeof address.sun_path)
    fail("the socket name " + path + " is too long");
  path.copy(address.sun_path + 1, path.size());
  return call(socket, reinterpret_cast<const sockaddr *>(&address), sizeof address);
}

/// One end of a message: it states its purpose, hears the other's, and then moves the payload.
class End {
public:
  End(const Message &message, int socket) : message(message), socket(socket) {
    message.purpose.copy(stated.data(), stated.size() - 1);
  }

  bool hasEnded() const { return phase == Phase::Ended; }
  /// Goes as far as it can without blocking, and gives what it then waits for.
  pollfd advance() {
    while (!hasEnded() && !disagrees()) {
      bool sends = phase == Phase::State || (phase == Phase::Move && message.isOutgoing);
      std::span<std::byte> rest = bytesOfPhase().subspan(done);
      if (rest.empty()) {
        phase = static_cast<Phase>(static_cast<int>(phase) + 1);
        done = 0;
        continue;
      }
      ssize_t moved = sends ? ::send(socket, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                            : ::recv(socket, rest.data(), rest.size(), MSG_DONTWAIT);
      if (moved < 0 && errno == EAGAIN)
        return {socket, static_cast<short>(sends ? POLLOUT : POLLIN)};
      if (moved <= 0)
        break;
      done += moved;
    }
    return {-1};
  }

  bool disagrees() const { return phase == Phase::Move && stated != heard; }
  std::string disagreement() const {
    return "this rank's " + message.purpose + " meets rank " + std::to_string(message.peer) +
           "'s " + heard.data();
  }

  const Message &message;
  const int socket;

private:
  enum class Phase : uint8_t { State, Hear, Move, Ended };

  std::span<std::byte> bytesOfPhase() {
    if (phase == Phase::Move)
      return message.payload;
    return std::as_writable_bytes(std::span<char>(phase == Phase::State ? stated : heard));
  }

  std::array<char, 96> stated{}, heard{};
  Phase phase = Phase::State;
  size_t done = 0;
};

} // namespace

Channels::Channels() : alarm(checked(::eventfd(0, EFD_CLOEXEC), "eventfd")) {}

void Channels::connect(const std::string &name, int rank, int size) {
  int listener = openSocket();
  checked(callWithAddress(::bind, listener, name, rank), "bind");
  checked(::listen(listener, size), "listen");
  for (int peer = 0; peer < size; ++peer) {
    int socket = outgoing.emplace_back(openSocket());
    while (callWithAddress(::connect, socket, name, peer) != 0)
      await({}, alarm, /*milliseconds=*/1);
    ::send(socket, &rank, sizeof rank, MSG_NOSIGNAL);
  }
  incoming.resize(size);
  for (int accepted = 0; accepted < size; ++accepted) {
    await({{listener, POLLIN}}, alarm);
    int socket = checked(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), "accept");
    await({{socket, POLLIN}}, alarm);
    int peer = 0;
    if (::recv(socket, &peer, sizeof peer, 0) != sizeof peer)
      waitUntilClosed();
    if (peer >= size)
      fail("rank " + std::to_string(peer) + " joins a communicator of " + std::to_string(size));
    incoming[peer] = socket;
  }
  ::close(listener);
}

std::optional<std::string> Channels::exchange(std::span<const Message> messages) const {
  std::vector<End> ends;
  ends.reserve(messages.size());
  for (const Message &message : messages)
    ends.emplace_back(message, (message.isOutgoing ? outgoing : incoming)[message.peer]);
  while (true) {
    std::vector<pollfd> awaited;
    std::vector<int> busy;
    for (End &end : ends) {
      if (std::ranges::count(busy, end.socket) != 0)
        continue;
      pollfd next = end.advance();
      if (!end.hasEnded()) {
        awaited.push_back(next);
        busy.push_back(end.socket);
      }
    }
    // Only now, so that all peers have heard this rank's side.
    if (auto end = std::ranges::find_if(ends, &End::disagrees); end != ends.end())
      return end->disagreement();
    if (busy.empty())
      return std::nullopt;
    await(std::move(awaited), alarm);
  }
}

void Channels::close() const { checked(::eventfd_write(alarm, 1), "eventfd_write"); }

void Channels::waitUntilClosed() const {
  while (true)
    await({}, alarm);
}

} // namespace hp::emulator

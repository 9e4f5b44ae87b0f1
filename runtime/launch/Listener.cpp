#include "runtime/launch/Listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <format>
#include <memory>
#include <thread>

namespace hp {
namespace {

std::optional<std::string> knock(const std::string &host, uint16_t port) {
  addrinfo wanted{.ai_socktype = SOCK_STREAM}, *first = nullptr;
  if (int status = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &first))
    return ::gai_strerror(status);
  std::unique_ptr<addrinfo, void (*)(addrinfo *)> owner(first, ::freeaddrinfo);
  int failure = 0;
  for (const addrinfo *address = first; address; address = address->ai_next) {
    Descriptor socket(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    // A firewall may drop the request without an answer.
    timeval limit{.tv_sec = 3, .tv_usec = 0};
    if (socket && ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) == 0 &&
        ::connect(socket.get(), address->ai_addr, address->ai_addrlen) == 0)
      return std::nullopt;
    failure = errno == EINPROGRESS ? ETIMEDOUT : errno;
  }
  return std::strerror(failure);
}

} // namespace

LoopbackListener::LoopbackListener(uint16_t wantedPort)
    : socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(wantedPort), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto *generic = reinterpret_cast<sockaddr *>(&address);
  socklen_t length = sizeof address;
  int reuse = 1;
  if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse) != 0 ||
      ::bind(socket.get(), generic, length) != 0 || ::listen(socket.get(), SOMAXCONN) != 0 ||
      ::getsockname(socket.get(), generic, &length) != 0)
    throwSystemError(std::format("listen on 127.0.0.1:{}", wantedPort));
  port = ntohs(address.sin_port);
}

std::optional<std::string> awaitListener(const std::string &host, uint16_t port,
                                         std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (true) {
    std::optional<std::string> obstacle = knock(host, port);
    if (!obstacle || std::chrono::steady_clock::now() >= deadline)
      return obstacle;
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }
}

} // namespace hp

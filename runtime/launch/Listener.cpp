#include "runtime/launch/Listener.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <format>

namespace hp {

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

} // namespace hp

#include "stretto/transports/tcp/socket.hpp"

#include <cerrno>

#include <fmt/format.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace stretto::detail {
namespace {

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Resolved resolve(const Endpoint& endpoint) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(endpoint.port);
  if (getaddrinfo(endpoint.address.c_str(), port.c_str(), &hints, &found) != 0) {
    throw UsageError(fmt::format("{:?} is not an IP address", endpoint.address));
  }
  return {found, freeaddrinfo};
}

// Accepted sockets inherit the options of their listener.
Descriptor open_socket(const addrinfo& place) {
  Descriptor opened(socket(place.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                    "open a socket");
  const int on = 1;
  setsockopt(opened.number(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return opened;
}

[[noreturn]] void refuse(const char* verb, const Endpoint& endpoint) {
  throw Error(fmt::format("cannot {} {} port {}: {}", verb, endpoint.address, endpoint.port,
                          last_system_error()));
}

}  // namespace

Descriptor listen_on(const Endpoint& endpoint) {
  const Resolved place = resolve(endpoint);
  Descriptor listener = open_socket(*place);
  if (bind(listener.number(), place->ai_addr, place->ai_addrlen) != 0 ||
      listen(listener.number(), SOMAXCONN) != 0) {
    refuse("listen on", endpoint);
  }
  return listener;
}

std::uint16_t port_of(int socket) {
  sockaddr_in6 name{};  // Both families keep the port in the same place.
  socklen_t size = sizeof name;
  getsockname(socket, reinterpret_cast<sockaddr*>(&name), &size);
  return ntohs(name.sin6_port);
}

Descriptor connect_to(const Endpoint& endpoint) {
  const Resolved place = resolve(endpoint);
  Descriptor opened = open_socket(*place);
  if (connect(opened.number(), place->ai_addr, place->ai_addrlen) != 0 && errno != EINPROGRESS) {
    refuse("connect to", endpoint);
  }
  return opened;
}

}  // namespace stretto::detail

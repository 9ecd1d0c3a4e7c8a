#include "stretto/transports/tcp/socket.hpp"

#include <cerrno>

#include <fmt/format.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "stretto/transports/tcp/interfaces.hpp"

namespace stretto::detail::inline transports {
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

std::string any_address() {
  return Descriptor(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)).number() >= 0 ? "::"
                                                                                   : "0.0.0.0";
}

Descriptor listen_on(const Endpoint& endpoint) {
  const Resolved place = resolve(endpoint);
  Descriptor listener = open_socket(*place);
  const int on = 1;
  const int off = 0;
  // A fixed port must serve the next job at once.
  if (endpoint.port != 0) setsockopt(listener.number(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(listener.number(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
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

std::uint16_t free_port() {
  const Resolved place = resolve({any_address()});
  const Descriptor probe = open_socket(*place);
  if (bind(probe.number(), place->ai_addr, place->ai_addrlen) != 0) {
    throw Error("cannot find a free port: " + last_system_error());
  }
  return port_of(probe.number());
}

Descriptor connect_to(const Endpoint& endpoint) {
  const Resolved place = resolve(endpoint);
  Descriptor opened = open_socket(*place);
  if (connect(opened.number(), place->ai_addr, place->ai_addrlen) != 0 && errno != EINPROGRESS) {
    refuse("connect to", endpoint);
  }
  return opened;
}

std::string address_towards(const std::string& address) {
  const Endpoint anywhere{address, 1};
  const Resolved place = resolve(anywhere);
  const Descriptor probe(socket(place->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket");
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  if (connect(probe.number(), place->ai_addr, place->ai_addrlen) != 0 ||
      getsockname(probe.number(), reinterpret_cast<sockaddr*>(&own), &size) != 0) {
    throw Error(fmt::format("cannot find a route to {}: {}", address, last_system_error()));
  }
  return numeric_address(reinterpret_cast<const sockaddr&>(own));
}

Duration unanswered_for(int socket) {
  tcp_info state{};
  socklen_t size = sizeof state;
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &state, &size);
  const bool waiting = state.tcpi_retransmits > 0 || state.tcpi_probes > 1;
  return std::chrono::milliseconds(waiting ? state.tcpi_last_ack_recv : 0);
}

}  // namespace stretto::detail::inline transports

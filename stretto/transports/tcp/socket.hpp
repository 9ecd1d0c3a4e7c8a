// TCP sockets by numeric address, IPv4 or IPv6. Programs that this process starts inherit none.
#pragma once

#include <cstdint>
#include <string>

#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline transports {

constexpr const char* loopback_address = "127.0.0.1";

struct Endpoint {
  std::string address;
  /// To listen on 0 is to take any free port.
  std::uint16_t port = 0;
};

/// To listen on it is to listen on all, IPv6 too if this host has that.
std::string any_address();

Descriptor listen_on(const Endpoint& endpoint);
std::uint16_t port_of(int socket);
/// One that was free on every address just now.
std::uint16_t free_port();

/// Does not wait: a failure shows when the socket is first used.
Descriptor connect_to(const Endpoint& endpoint);

/// This host's end of its route to that address. It sends nothing.
std::string address_towards(const std::string& address);

/// For how long the peer's host has left data unacknowledged. It answers even for a process that is
/// suspended, so this grows only if the host or the link is gone.
Duration unanswered_for(int socket);

}  // namespace stretto::detail::inline transports

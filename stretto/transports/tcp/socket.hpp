// TCP sockets by numeric address, IPv4 or IPv6. Programs that this process starts inherit none.
#pragma once

#include <cstdint>
#include <string>

#include "stretto/transports/tcp/descriptor.hpp"

namespace stretto::detail {

constexpr const char* loopback_address = "127.0.0.1";

struct Endpoint {
  std::string address;
  /// To listen on 0 is to take any free port.
  std::uint16_t port = 0;
};

Descriptor listen_on(const Endpoint& endpoint);
std::uint16_t port_of(int socket);

/// Does not wait: a failure shows when the socket is first used.
Descriptor connect_to(const Endpoint& endpoint);

}  // namespace stretto::detail

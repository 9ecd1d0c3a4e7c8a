// Addresses and listening sockets, IPv4 or IPv6. A program that this process starts inherits no
// socket.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline transports {

constexpr const char* loopback_address = "127.0.0.1";

struct Endpoint {
  std::string address;
  /// A listener on port 0 takes any free port.
  std::uint16_t port = 0;
};

/// Resolves a host's name or address. It may block, and throws if the host has no address.
std::vector<std::string> addresses_of(const std::string& host);

/// The wildcard address. It covers IPv6 too, if this host supports that.
std::string any_address();

Descriptor listen_on(const Endpoint& endpoint);
std::uint16_t port_of(int socket);
/// A port that was free on every address just now.
std::uint16_t free_port();

/// The local address from which this host would reach `address`. Nothing is sent.
std::string address_towards(const std::string& address);

}  // namespace stretto::detail::inline transports

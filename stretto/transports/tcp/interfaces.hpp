// This host's network interfaces.
#pragma once

#include <string>
#include <vector>

#include <sys/socket.h>

namespace stretto::detail::inline transports {

struct Interface {
  std::string address;
  std::string name;
};

/// An entry for each address of each interface that is up, IPv4 first. IPv6's link-local addresses
/// are left out, since they mean nothing without a zone.
std::vector<Interface> list_interfaces();

/// Those of a host's name or address. It may block, and throws if there is none.
std::vector<std::string> addresses_of(const std::string& host);

std::string numeric_address(const sockaddr& address);

}  // namespace stretto::detail::inline transports

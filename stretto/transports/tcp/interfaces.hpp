// This host's network interfaces.
#pragma once

#include <string>
#include <vector>

namespace stretto::detail::inline transports {

struct Interface {
  std::string address;
  std::string name;
};

/// Gives an entry for each address of each interface that is up, IPv4 first. IPv6's link-local
/// addresses are left out, since they mean nothing without a zone.
std::vector<Interface> list_interfaces();

}  // namespace stretto::detail::inline transports

#include "stretto/transports/tcp/interfaces.hpp"

#include <array>
#include <memory>

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

namespace stretto::detail::inline transports {

// Asio has no way to list interfaces.
std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};  // Some sandboxes forbid it, and one host needs none.
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> release(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const sa_family_t family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      std::array<char, NI_MAXHOST> text{};
      getnameinfo(entry->ifa_addr, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                  text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
      std::string address = text.data();
      if ((entry->ifa_flags & IFF_UP) == 0 || address.starts_with("fe80:")) continue;
      const std::string label = entry->ifa_name;  // "eth0:1" is a second address of eth0.
      interfaces.push_back({std::move(address), label.substr(0, label.find(':'))});
    }
  }
  return interfaces;
}

}  // namespace stretto::detail::inline transports

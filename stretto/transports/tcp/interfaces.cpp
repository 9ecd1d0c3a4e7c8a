#include "stretto/transports/tcp/interfaces.hpp"

#include <array>
#include <memory>

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline transports {

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};  // Some sandboxes forbid it, and one host needs none.
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> release(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const sa_family_t family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      std::string address = numeric_address(*entry->ifa_addr);
      if ((entry->ifa_flags & IFF_UP) == 0 || address.starts_with("fe80:")) continue;
      const std::string label = entry->ifa_name;  // "eth0:1" is a second address of eth0.
      interfaces.push_back({std::move(address), label.substr(0, label.find(':'))});
    }
  }
  return interfaces;
}

std::vector<std::string> addresses_of(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    throw Error(fmt::format("cannot resolve {:?}: {}", host, gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> release(first, freeaddrinfo);
  std::vector<std::string> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(numeric_address(*entry->ai_addr));
  }
  return addresses;
}

std::string numeric_address(const sockaddr& address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(&address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

}  // namespace stretto::detail::inline transports

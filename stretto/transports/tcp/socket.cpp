#include "stretto/transports/tcp/socket.hpp"

#include <boost/asio/ip/udp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <fmt/format.h>

#include "stretto/transports/tcp/asio_socket.hpp"

namespace stretto::detail::inline transports {
namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using boost::system::system_error;

tcp::endpoint to_asio(asio::io_context& context, const Endpoint& endpoint) {
  error_code error;
  const auto found =
      tcp::resolver(context).resolve(endpoint.address, "", tcp::resolver::numeric_host, error);
  if (error) throw UsageError(fmt::format("{:?} is not an IP address", endpoint.address));
  return {found.begin()->endpoint().address(), endpoint.port};
}

std::vector<std::string> addresses_of(const std::string& host) try {
  asio::io_context context;
  std::vector<std::string> addresses;
  for (const auto& entry : tcp::resolver(context).resolve(host, "")) {
    addresses.push_back(entry.endpoint().address().to_string());
  }
  return addresses;
} catch (const system_error& error) {
  throw Error(fmt::format("cannot resolve {:?}: {}", host, error.code().message()));
}

std::string any_address() {
  const Descriptor probe(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return probe.number() >= 0 ? "::" : "0.0.0.0";
}

Descriptor listen_on(const Endpoint& endpoint) try {
  asio::io_context context;
  const tcp::endpoint place = to_asio(context, endpoint);
  tcp::acceptor listener(context);
  open_close_on_exec(listener, place.protocol());
  // Accepted sockets inherit this option.
  listener.set_option(tcp::no_delay(true));
  // The next job must be able to use a fixed port at once.
  listener.set_option(tcp::acceptor::reuse_address(endpoint.port != 0));
  if (place.address().is_v6()) listener.set_option(asio::ip::v6_only(false));
  listener.bind(place);
  listener.listen();
  return Descriptor(listener.release());
} catch (const system_error& error) {
  throw Error(fmt::format("cannot listen on {} port {}: {}", endpoint.address, endpoint.port,
                          error.code().message()));
}

std::uint16_t port_of(int socket) {
  asio::io_context context;
  tcp::acceptor borrowed(context, tcp::v6(), socket);  // The family does not matter here.
  const std::uint16_t port = borrowed.local_endpoint().port();
  borrowed.release();
  return port;
}

std::uint16_t free_port() try {
  asio::io_context context;
  const tcp::endpoint place = to_asio(context, {any_address()});
  tcp::socket probe(context);
  open_close_on_exec(probe, place.protocol());
  probe.bind(place);
  return probe.local_endpoint().port();
} catch (const system_error& error) {
  throw Error("cannot find a free port: " + error.code().message());
}

std::string address_towards(const std::string& address) try {
  asio::io_context context;
  const asio::ip::udp::endpoint place(to_asio(context, {address}).address(), 1);
  asio::ip::udp::socket probe(context);
  open_close_on_exec(probe, place.protocol());
  probe.connect(place);
  return probe.local_endpoint().address().to_string();
} catch (const system_error& error) {
  throw Error(fmt::format("cannot find a route to {}: {}", address, error.code().message()));
}

}  // namespace stretto::detail::inline transports

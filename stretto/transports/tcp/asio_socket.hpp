// What socket.cpp and connection.cpp share. Asio's headers are slow to compile, so no header
// includes this one.
#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "stretto/transports/tcp/socket.hpp"

namespace stretto::detail::inline transports {

/// Throws UsageError unless the address is numeric.
boost::asio::ip::tcp::endpoint to_asio(boost::asio::io_context& context, const Endpoint& endpoint);

/// Asio's own open() does not set close-on-exec. Setting it afterwards would be too late in a
/// rank, where another thread may start a program at any moment.
template <class Socket>
void open_close_on_exec(Socket& socket, const typename Socket::protocol_type& protocol) {
  Descriptor opened(::socket(protocol.family(), protocol.type() | SOCK_CLOEXEC, 0),
                    "open a socket");
  socket.assign(protocol, opened.number());
  opened.release();
}

}  // namespace stretto::detail::inline transports

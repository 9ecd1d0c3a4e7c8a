#include "stretto/transports/tcp/connection.hpp"

#include <array>
#include <cstring>

#include <fmt/format.h>
#include <netinet/tcp.h>

#include "stretto/transports/tcp/asio_socket.hpp"

namespace stretto::detail::inline transports {
namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

struct Connection::Socket : tcp::socket {
  explicit Socket(AsioLoop& loop) : tcp::socket(loop.context()) {}

  Future<> ready(wait_type kind) {
    const Promise<> done;
    async_wait(kind, [done](const error_code&) { done.fulfil(); });
    return done.future();
  }
};

Connection::Connection(AsioLoop& loop, Descriptor socket)
    : socket_(std::make_unique<Socket>(loop)) {
  socket_->assign(tcp::v6(), socket.number());  // The family does not matter once it is connected.
  socket.release();
  socket_->non_blocking(true);
}

Connection::Connection(AsioLoop& loop, const Endpoint& peer)
    : socket_(std::make_unique<Socket>(loop)) {
  const tcp::endpoint place = to_asio(loop.context(), peer);
  open_close_on_exec(*socket_, place.protocol());
  socket_->set_option(tcp::no_delay(true));
  socket_->non_blocking(true);
  const Promise<> done;
  connected_ = done.future();
  socket_->async_connect(place, [done, peer](const error_code& error) {
    if (!error || error == asio::error::operation_aborted) return done.fulfil();
    done.fail(std::make_exception_ptr(Error(fmt::format(
        "cannot connect to {} port {}: {}", peer.address, peer.port, error.message()))));
  });
}

Connection::~Connection() = default;

Future<std::size_t> Connection::secure(TlsSession::Side side, std::vector<Secret> secrets) {
  tls_.emplace(side, std::move(secrets));
  std::optional<std::size_t> secret;
  try {
    co_await connected_;
    while (true) {
      secret = tls_->shake_hands();
      enqueue(tls_->take_output());
      if (secret) break;
      if (!feed_tls()) co_await socket_->ready(Socket::wait_read);
    }
  } catch (const Error& error) {
    enqueue(tls_->take_output());  // This is the TLS alert that tells the peer why.
    close(error.what());
    throw;
  }
  co_return *secret;
}

Future<std::string> Connection::receive(std::size_t limit_bytes) {
  std::uint32_t bytes = 0;
  const std::string head = co_await read(sizeof bytes);
  std::memcpy(&bytes, head.data(), sizeof bytes);
  if (bytes > limit_bytes) {
    close(fmt::format("it sent a frame of {} bytes, and the limit is {}", bytes, limit_bytes));
    throw Error(closed_because_);
  }
  co_return co_await read(bytes);
}

Future<std::string> Connection::read(std::size_t bytes) {
  std::string data(bytes, '\0');
  try {
    for (std::span<char> rest = data; !rest.empty();) {
      if (!closed_because_.empty()) throw Error(closed_because_);
      const std::size_t got = tls_ ? tls_->read(rest) : read_socket(rest);
      rest = rest.subspan(got);
      if (got == 0 && !(tls_ && feed_tls())) co_await socket_->ready(Socket::wait_read);
    }
  } catch (const Error& error) {
    close(error.what());
    throw;
  }
  co_return data;
}

std::size_t Connection::read_socket(std::span<char> into) {
  if (!closed_because_.empty()) throw Error(closed_because_);
  error_code error;
  const std::size_t got = socket_->read_some(asio::buffer(into.data(), into.size()), error);
  if (!error || error == asio::error::would_block) return got;
  const bool has_ended = error == asio::error::eof || error == asio::error::connection_reset;
  throw Error(has_ended ? "the connection closed" : error.message());
}

bool Connection::feed_tls() {
  std::array<char, std::size_t{16} << 10> piece;
  const std::size_t got = read_socket(piece);
  if (got > 0) tls_->feed({piece.data(), got});
  return got > 0;
}

void Connection::send(std::string frame) {
  if (!closed_because_.empty()) return;
  const auto bytes = static_cast<std::uint32_t>(frame.size());
  frame.insert(0, reinterpret_cast<const char*>(&bytes), sizeof bytes);
  if (!tls_) return enqueue(std::move(frame));
  tls_->write(frame);
  enqueue(tls_->take_output());
}

void Connection::enqueue(std::string bytes) {
  queue_.push_back(std::move(bytes));
  if (writing_.ready()) writing_ = write_queue();
}

// Unlike async_write, this sends frames that fit in the socket's buffer without waiting for a turn
// of the loop, so a process that dies next has still sent them. A failure does not close the
// connection, because the reader must still get what the peer sent before it went.
Future<> Connection::write_queue() {
  const auto alive = shared_from_this();
  for (; !queue_.empty(); queue_.pop_front()) {
    for (auto left = asio::buffer(queue_.front()); left.size() > 0 && closed_because_.empty();) {
      error_code error;
      left += socket_->write_some(left, error);
      if (error == asio::error::would_block) {
        co_await socket_->ready(Socket::wait_write);
      } else if (error) {
        // Nothing may follow half a frame.
        socket_->shutdown(Socket::shutdown_send, error);  // NOLINT(bugprone-unused-return-value)
        break;
      }
    }
  }
}

// Asio has no option for TCP_INFO.
Duration Connection::unanswered_for() const {
  tcp_info state{};
  socklen_t size = sizeof state;
  getsockopt(socket_->native_handle(), IPPROTO_TCP, TCP_INFO, &state, &size);
  const bool waiting = state.tcpi_retransmits > 0 || state.tcpi_probes > 1;
  return std::chrono::milliseconds(waiting ? state.tcpi_last_ack_recv : 0);
}

void Connection::close(const std::string& reason) {
  if (!closed_because_.empty()) return;
  closed_because_ = reason;
  socket_->close();
}

}  // namespace stretto::detail::inline transports

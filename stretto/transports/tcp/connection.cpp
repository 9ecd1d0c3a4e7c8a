#include "stretto/transports/tcp/connection.hpp"

#include <array>
#include <cerrno>
#include <cstring>

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

namespace stretto::detail::inline transports {

Future<std::size_t> Connection::secure(TlsSession::Side side, std::vector<Secret> secrets) {
  tls_.emplace(side, std::move(secrets));
  is_shaking_hands_ = true;
  std::optional<std::size_t> secret;
  try {
    while (true) {
      secret = tls_->shake_hands();
      enqueue(tls_->take_output());
      if (secret) break;
      if (!feed_tls()) co_await socket_.readable();
    }
  } catch (const Error& error) {
    enqueue(tls_->take_output());  // The alert, which tells the peer.
    close(error.what());
    throw;
  }
  is_shaking_hands_ = false;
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
      if (got == 0 && !(tls_ && feed_tls())) co_await socket_.readable();
    }
  } catch (const Error& error) {
    close(error.what());
    throw;
  }
  co_return data;
}

std::size_t Connection::read_socket(std::span<char> into) {
  if (!closed_because_.empty()) throw Error(closed_because_);
  const ssize_t got = TEMP_FAILURE_RETRY(recv(socket_.number(), into.data(), into.size(), 0));
  if (got > 0) return got;
  if (got == 0 || errno == ECONNRESET) throw Error("the connection closed");
  if (errno != EAGAIN) throw Error(last_system_error());
  return 0;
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

// A frame that cannot be written closes nothing: the reader still takes what the peer sent before
// it went.
Future<> Connection::write_queue() {
  const auto alive = shared_from_this();
  for (; !queue_.empty(); queue_.pop_front()) {
    for (std::string_view left = queue_.front(); !left.empty() && closed_because_.empty();) {
      const ssize_t sent = ::send(socket_.number(), left.data(), left.size(), MSG_NOSIGNAL);
      if (sent >= 0) {
        left.remove_prefix(sent);
      } else if (errno == EAGAIN) {
        co_await socket_.writable();
      } else if (errno != EINTR && is_shaking_hands_) {
        close(
            last_system_error());  // Only the first call on a socket learns why it did not connect.
      } else if (errno != EINTR) {
        shutdown(socket_.number(), SHUT_WR);  // Nothing may follow half a frame.
        break;
      }
    }
  }
}

void Connection::close(const std::string& reason) {
  if (!closed_because_.empty()) return;
  closed_because_ = reason;
  socket_.close();
}

}  // namespace stretto::detail::inline transports

#include "stretto/transports/tcp/connection.hpp"

#include <cerrno>
#include <cstring>

#include <fmt/format.h>
#include <sys/socket.h>

namespace stretto::detail {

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
  for (std::size_t filled = 0; filled < bytes;) {
    if (!closed_because_.empty()) throw Error(closed_because_);
    const ssize_t got = recv(socket_.number(), data.data() + filled, bytes - filled, 0);
    if (got > 0) {
      filled += got;
    } else if (got == 0 || errno == ECONNRESET) {
      close("the connection closed");
    } else if (errno == EAGAIN) {
      co_await socket_.readable();
    } else if (errno != EINTR) {
      close(last_system_error());
    }
  }
  co_return data;
}

void Connection::send(std::string frame) {
  const auto bytes = static_cast<std::uint32_t>(frame.size());
  frame.insert(0, reinterpret_cast<const char*>(&bytes), sizeof bytes);
  queue_.push_back(std::move(frame));
  if (writing_.ready()) writing_ = write_queue();
}

// A write that fails closes nothing: the reader still takes what the peer sent before it went.
Future<> Connection::write_queue() {
  const auto alive = shared_from_this();
  for (; !queue_.empty(); queue_.pop_front()) {
    for (std::string_view left = queue_.front(); !left.empty() && closed_because_.empty();) {
      const ssize_t sent = ::send(socket_.number(), left.data(), left.size(), MSG_NOSIGNAL);
      if (sent >= 0) {
        left.remove_prefix(sent);
      } else if (errno == EAGAIN) {
        co_await socket_.writable();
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

}  // namespace stretto::detail

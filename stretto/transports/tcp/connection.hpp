// Frames on a socket: a length in four bytes, then that many. The reader states how long a frame
// may be, so a peer never makes it allocate more than that. Once secured, they travel in TLS.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/transports/tcp/tls.hpp"

namespace stretto::detail::inline transports {

/// Hold it in a shared_ptr, and call it from a Scope.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(AsioLoop& loop, Descriptor socket) : socket_(loop, std::move(socket)) {}

  /// Call it first. Gives the index of the secret that both ends hold, and fails if there is none.
  Future<std::size_t> secure(TlsSession::Side side, std::vector<Secret> secrets);
  /// One at a time. Once the connection has ended, it fails with the reason.
  Future<std::string> receive(std::size_t limit_bytes);
  void send(std::string frame);
  /// Ready once all that was sent has left, or cannot.
  Future<> flushed() const { return writing_; }
  int socket() const { return socket_.number(); }
  /// Only the first reason counts.
  void close(const std::string& reason);

 private:
  Future<std::string> read(std::size_t bytes);
  /// These two take what has arrived, which may be nothing.
  std::size_t read_socket(std::span<char> into);
  bool feed_tls();
  void enqueue(std::string bytes);
  Future<> write_queue();

  Watched socket_;
  std::optional<TlsSession> tls_;
  bool is_shaking_hands_ = false;
  std::deque<std::string> queue_;
  Future<> writing_;
  std::string closed_because_;
};

}  // namespace stretto::detail::inline transports

// Frames on a TCP socket. A frame is a length in four bytes, then that many bytes. The reader sets
// a limit on the length, so a peer cannot make it allocate more. After secure(), frames travel in
// TLS.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "stretto/transports/tcp/socket.hpp"
#include "stretto/transports/tcp/tls.hpp"

namespace stretto::detail::inline transports {

/// Hold it in a shared_ptr, and call it from a Scope.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  /// Takes over an accepted socket.
  Connection(AsioLoop& loop, Descriptor socket);
  /// Starts to connect. If that fails, secure() reports it.
  Connection(AsioLoop& loop, const Endpoint& peer);
  ~Connection();

  /// Call it first. Gives the index of the secret that both ends hold, and fails if there is none.
  Future<std::size_t> secure(TlsSession::Side side, std::vector<Secret> secrets);
  /// Only one call may be pending. Once the connection has ended, it fails with the reason.
  Future<std::string> receive(std::size_t limit_bytes);
  void send(std::string frame);
  /// Ready once every frame has been written to the socket, or cannot be.
  Future<> flushed() const { return writing_; }
  /// How long the peer's host has left data unacknowledged. A host answers even for a suspended
  /// process, so this grows only if the host or the link is gone.
  Duration unanswered_for() const;
  /// Later calls fail with `reason`. If it is closed twice, the first reason stays.
  void close(const std::string& reason);

 private:
  struct Socket;

  Future<std::string> read(std::size_t bytes);
  /// These two never wait: they take what has arrived, which may be nothing.
  std::size_t read_socket(std::span<char> into);
  bool feed_tls();
  void enqueue(std::string bytes);
  Future<> write_queue();

  std::unique_ptr<Socket> socket_;
  Future<> connected_;
  std::optional<TlsSession> tls_;
  std::deque<std::string> queue_;
  Future<> writing_;
  std::string closed_because_;
};

}  // namespace stretto::detail::inline transports

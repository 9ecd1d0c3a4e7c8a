#include "stretto/transports/ucx/ucx_fabric.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <map>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "stretto/runtime/scope.hpp"
#include "stretto/transports/ucx/message_key.hpp"
#include "stretto/transports/ucx/worker.hpp"

namespace stretto::detail::inline transports {
namespace {

constexpr unsigned packet_message = 1;
constexpr std::size_t short_part_bytes = 1024;

/// Without a key, the Mac is left off.
struct SignedHeader {
  PartHeader header;
  Mac mac{};
};

/// What a rank publishes.
struct Contact {
  std::string address;
  std::optional<Secret> key;
};

/// Its bytes are in `text` if they are few, which is cheaper than a Buffer.
struct Part {
  PartHeader header;
  std::string text;
  Buffer buffer;
};

/// Folds the sender into the tag, of which every bit is the caller's.
ucp_tag_t tag_from(Rank sender, Fabric::Tag tag, const MessageKey* receiver) {
  return tag + (static_cast<std::uint64_t>(sender) * 0x9e3779b97f4a7c15U) +
         (receiver ? receiver->tag_offset() : 0);
}

std::size_t header_size(const MessageKey* receiver) {
  return receiver ? sizeof(SignedHeader) : sizeof(PartHeader);
}

Buffer as_buffer(std::string bytes) {
  auto owner = std::make_shared<std::string>(std::move(bytes));
  return {
      .data = reinterpret_cast<std::byte*>(owner->data()), .bytes = owner->size(), .owner = owner};
}

class UcxFabric final : public Fabric {
 public:
  UcxFabric(AsioLoop& loop, Directory& directory, const UcxOptions& options)
      : directory_(directory), options_(options), worker_(loop, options), scope_(loop) {
    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.id = packet_message;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG;
    handler.cb = &on_part;
    handler.arg = this;
    check_ucx(ucp_worker_set_am_recv_handler(worker_.handle(), &handler), "listen for messages");
    Contact contact{worker_.address()};
    if (may_open_port(options))
      key_ = std::make_unique<MessageKey>(contact.key.emplace(make_secret()));
    directory_.publish(wire::encode(contact).bytes);
  }

  ~UcxFabric() override {
    is_closing_ = true;
    for (auto& [rank, peer] : peers_) {
      if (peer.endpoint) worker_.close(peer.endpoint);
    }
    worker_.discard_unexpected();  // Only now, or their senders would be told of success.
  }

  void attach(Receiver* receiver) override { receiver_ = receiver; }

  void post(Rank to, Packet packet) override {
    scope_.loop().assert_on_loop();
    Peer& peer = peer_of(to);
    peer.needs_flush = true;
    if (packet.buffers.empty() && send_now(peer, packet.bytes)) return;
    ++posts_in_flight_;
    when_connected(peer, [this, &peer, packet = std::move(packet)]() mutable {
      if (!peer.lost) send_packet(peer, std::move(packet));
      end_post();
    });
  }

  Future<> flush() override {
    scope_.loop().assert_on_loop();
    const Promise<> flushed = flushes_.emplace_back();
    ++posts_in_flight_;
    for (auto& [rank, peer] : peers_) {
      if (!std::exchange(peer.needs_flush, false)) continue;
      ++posts_in_flight_;
      when_connected(peer, [this, &peer = peer] {
        if (peer.lost) return end_post();
        worker_.flush(peer.endpoint, [this](ucs_status_t /*status*/) { end_post(); });
      });
    }
    end_post();
    return flushed.future();
  }

  Future<> send(Rank to, Tag tag, Buffer buffer) override {
    scope_.loop().assert_on_loop();
    const Promise<> done;
    Peer& peer = peer_of(to);
    when_connected(peer, [this, &peer, tag, buffer = std::move(buffer), done] {
      if (peer.lost) return done.fail(error_of(peer));
      worker_.send(peer.endpoint, tag_from(options_.rank, tag, peer.key.get()), buffer,
                   settling(peer, done));
    });
    return done.future();
  }

  Future<> receive(Rank from, Tag tag, Buffer buffer) override {
    scope_.loop().assert_on_loop();
    const Promise<> done;
    Peer& peer = peer_of(from);
    // A peer that has left in good order may have sent the bytes before it went.
    worker_.receive(from, tag_from(from, tag, key_.get()), buffer, settling(peer, done));
    if (peer.lost) worker_.cancel_receives(from);
    when_connected(peer, [] {});  // Only an endpoint can tell that the sender has died.
    return done.future();
  }

  void forget(Rank rank) override {
    scope_.loop().assert_on_loop();
    Peer& peer = peer_of(rank);
    lose(peer, "it has ended");
    run_waiting(peer);  // Its address may never come.
  }

  Future<std::vector<std::string>> transports_to(Rank rank) {
    scope_.loop().assert_on_loop();
    const Promise<std::vector<std::string>> names;
    Peer& peer = peer_of(rank);
    when_connected(peer, [this, &peer, names] {
      if (peer.lost) return names.fail(error_of(peer));
      names.fulfil_with([&] { return transports_of(peer.endpoint); });
    });
    return names.future();
  }

 private:
  struct Peer {
    UcxFabric* fabric = nullptr;
    Rank rank = 0;
    ucp_ep_h endpoint = nullptr;
    std::unique_ptr<MessageKey> key;
    /// Set, to the reason, once the peer is lost.
    std::optional<std::string> lost;
    /// Not empty exactly while the address is being looked up.
    std::list<std::function<void()>> waiting;
    bool needs_flush = false;
    std::uint64_t parts_sent = 0;
    std::uint64_t parts_taken = 0;
    /// Whole parts that are ahead of their turn, by number.
    std::map<std::uint64_t, Part> early;
    std::optional<Packet> partial;
  };

  static std::vector<std::string> transports_of(ucp_ep_h endpoint) {
    std::array<ucp_transport_entry_t, 64> entries{};
    ucp_ep_attr_t attributes{};
    attributes.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
    attributes.transports = {entries.data(), entries.size(), sizeof(entries[0])};
    check_ucx(ucp_ep_query(endpoint, &attributes), "list an endpoint's transports");
    std::vector<std::string> names;
    for (const auto& entry : std::span(entries).first(attributes.transports.num_entries)) {
      if (std::ranges::count(names, entry.transport_name) == 0) {
        names.emplace_back(entry.transport_name);
      }
    }
    return names;
  }

  bool is_peer(Rank rank) const {
    return rank >= 0 && rank < options_.size && rank != options_.rank;
  }

  Peer& peer_of(Rank rank) {
    if (const auto known = peers_.find(rank); known != peers_.end()) return known->second;
    invariant(is_peer(rank), "a peer is another rank of the job");
    return peers_.try_emplace(rank, Peer{.fabric = this, .rank = rank}).first->second;
  }

  /// Runs `work`, in order of asking, once the peer has an endpoint or is lost.
  void when_connected(Peer& peer, std::function<void()> work) {
    if (peer.waiting.empty() && (peer.endpoint || peer.lost)) return work();
    peer.waiting.push_back(std::move(work));
    if (peer.waiting.size() > 1) return;
    const Future<std::string> address = directory_.lookup(peer.rank);
    address.on_ready(scope_.bind([this, &peer, address] {
      try {
        if (!peer.lost) connect(peer, address.get());
      } catch (const std::exception& error) {
        lose(peer, error.what());
      }
      run_waiting(peer);
    }));
  }

  static void run_waiting(Peer& peer) {
    for (; !peer.waiting.empty(); peer.waiting.pop_front()) peer.waiting.front()();
  }

  void connect(Peer& peer, std::string published) {
    const auto [address, key] = wire::decode<Contact>({.bytes = std::move(published)});
    if (key) peer.key = std::make_unique<MessageKey>(*key);
    ucp_ep_params_t parameters{};
    parameters.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    parameters.address = reinterpret_cast<const ucp_address_t*>(address.data());
    parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    parameters.err_handler.arg = &peer;
    parameters.err_handler.cb = [](void* argument, ucp_ep_h /*endpoint*/, ucs_status_t status) {
      auto& failed = *static_cast<Peer*>(argument);
      failed.fabric->worker_.defer([&failed, status] { failed.fabric->lose(failed, status); });
    };
    ucp_ep_h endpoint = nullptr;
    check_ucx(ucp_ep_create(worker_.handle(), &parameters, &endpoint), "connect to it");
    peer.endpoint = endpoint;
  }

  void lose(Peer& peer, ucs_status_t status) {
    lose(peer, fmt::format("its connection broke ({})", ucs_status_string(status)));
  }

  void lose(Peer& peer, const std::string& reason) {
    if (peer.lost) return;
    peer.lost = reason;
    peer.early.clear();
    worker_.cancel_receives(peer.rank);
    if (peer.endpoint) worker_.close(std::exchange(peer.endpoint, nullptr));
    if (receiver_) receiver_->lose(peer.rank, reason);
  }

  std::exception_ptr error_of(const Peer& peer) const {
    return std::make_exception_ptr(
        PeerError(fmt::format("rank {} lost rank {}: {}", options_.rank, peer.rank, *peer.lost)));
  }

  UcxWorker::Completion settling(Peer& peer, Promise<> done) {
    return [this, &peer, done = std::move(done)](ucs_status_t status) {
      if (status == UCS_OK) return done.fulfil();
      if (status == UCS_ERR_MESSAGE_TRUNCATED) {
        return done.fail(std::make_exception_ptr(Error(fmt::format(
            "ranks {} and {} gave one transfer different sizes", options_.rank, peer.rank))));
      }
      lose(peer, status);
      done.fail(error_of(peer));
    };
  }

  bool send_now(Peer& peer, std::string_view bytes) {
    if (!peer.endpoint || !peer.waiting.empty() || peer.key) return false;
    const PartHeader header{peer.parts_sent, options_.rank, 0};
    const bool is_sent = worker_.send_message_now(peer.endpoint, packet_message,
                                                  std::as_bytes(std::span(&header, 1)), bytes);
    if (is_sent) ++peer.parts_sent;
    return is_sent;
  }

  void send_packet(Peer& peer, Packet packet) {
    auto left = static_cast<std::uint32_t>(packet.buffers.size());
    const PartHeader first{peer.parts_sent++, options_.rank, left};
    if (peer.key) peer.key->encrypt(first, packet.bytes);
    send_part(peer, first, as_buffer(std::move(packet.bytes)));
    for (const Buffer& buffer : packet.buffers) {
      send_part(peer, {peer.parts_sent++, options_.rank, --left}, buffer);
    }
  }

  void send_part(Peer& peer, const PartHeader& header, const Buffer& part) {
    const SignedHeader whole{header, peer.key ? peer.key->sign(header, part.bytes) : Mac{}};
    const auto head = std::as_bytes(std::span(&whole, 1)).first(header_size(peer.key.get()));
    ++posts_in_flight_;
    worker_.send_message(peer.endpoint, packet_message, Buffer::copy_of(head), part,
                         [this, &peer](ucs_status_t status) {
                           if (status != UCS_OK) lose(peer, status);
                           end_post();
                         });
  }

  void end_post() {
    if (--posts_in_flight_ > 0) return;
    for (const Promise<>& flushed : std::exchange(flushes_, {})) flushed.fulfil();
  }

  static ucs_status_t on_part(void* argument, const void* header_data, std::size_t header_bytes,
                              void* data, std::size_t bytes, const ucp_am_recv_param_t* how) {
    auto& self = *static_cast<UcxFabric*>(argument);
    if (header_bytes != header_size(self.key_.get()) || self.is_closing_) return UCS_OK;
    SignedHeader whole;
    std::memcpy(static_cast<void*>(&whole), header_data, header_bytes);
    const PartHeader header = whole.header;
    if (!self.is_peer(header.from)) return UCS_OK;
    if (self.key_ && !self.key_->verify(header, bytes, whole.mac)) return UCS_OK;

    if (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
      const Buffer buffer = Buffer::allocate(bytes);
      self.worker_.fetch(data, buffer, [&self, header, buffer](ucs_status_t status) {
        if (status != UCS_OK) return self.lose(self.peer_of(header.from), status);
        self.take({.header = header, .buffer = buffer});
      });
      return UCS_INPROGRESS;
    }
    Part part{header};
    if (bytes <= short_part_bytes) {
      part.text.assign(static_cast<const char*>(data), bytes);
    } else {
      part.buffer = Buffer::copy_of({static_cast<const std::byte*>(data), bytes});
    }
    self.worker_.defer([&self, part = std::move(part)]() mutable { self.take(std::move(part)); });
    return UCS_OK;
  }

  void take(Part&& part) {
    Peer& peer = peer_of(part.header.from);
    // A part with an old number is a replay, and is dropped.
    if (peer.lost || part.header.number < peer.parts_taken) return;
    if (const std::uint64_t number = part.header.number; number != peer.parts_taken) {
      peer.early.emplace(number, std::move(part));
      return;
    }
    assemble(peer, part);
    while (const auto node = peer.early.extract(peer.parts_taken)) assemble(peer, node.mapped());
  }

  void assemble(Peer& peer, Part& part) {
    ++peer.parts_taken;
    auto& [header, text, buffer] = part;
    if (peer.partial) {
      peer.partial->buffers.push_back(
          buffer.owner ? buffer : Buffer::copy_of(std::as_bytes(std::span(text))));
    } else {
      if (buffer.owner) text.assign(buffer.as<const char>().data(), buffer.bytes);
      if (key_ && !key_->decrypt(header, text)) {
        return lose(peer, "a message from it was altered on the way");
      }
      peer.partial = Packet{.bytes = std::move(text)};
    }
    if (header.parts_to_follow > 0) return;
    Packet packet = std::move(*peer.partial);
    peer.partial.reset();
    if (receiver_) receiver_->receive(peer.rank, std::move(packet));
  }

  Directory& directory_;
  UcxOptions options_;
  /// Null if this rank opens no port.
  std::unique_ptr<MessageKey> key_;
  Receiver* receiver_ = nullptr;
  std::map<Rank, Peer> peers_;
  std::size_t posts_in_flight_ = 0;
  std::vector<Promise<>> flushes_;
  bool is_closing_ = false;
  /// Its last progress may still call back into the members above.
  UcxWorker worker_;
  Scope scope_;
};

}  // namespace

std::unique_ptr<Fabric> make_ucx_fabric(AsioLoop& loop, Directory& directory,
                                        const UcxOptions& options) {
  return std::make_unique<UcxFabric>(loop, directory, options);
}

Future<std::vector<std::string>> ucx_transports_to(Fabric& fabric, Rank peer) {
  return dynamic_cast<UcxFabric&>(fabric).transports_to(peer);
}

}  // namespace stretto::detail::inline transports

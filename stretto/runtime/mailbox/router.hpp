// What a rank's actors say to other ranks: envelopes, replies and returned mailbox room, as
// packets. It also keeps every open request, local ones too, so that each ends by its deadline.
// Loop thread only.
#pragma once

#include <map>
#include <unordered_map>

#include "stretto/runtime/actor_ref.hpp"
#include "stretto/runtime/loop.hpp"
#include "stretto/runtime/transport.hpp"

namespace stretto::detail::inline runtime {

class ActorCell;
class Registry;

class Router final : public Transport::Receiver {
 public:
  Router(Registry& registry, Transport* transport);
  ~Router() override;

  /// Returns the request's number, which is never 0.
  std::uint64_t track(const Address& to, const Envelope& request, TimePoint deadline);
  /// False, with the request failed, if the rank is lost.
  bool forward(const Address& to, Envelope&& envelope, std::uint64_t request);
  Future<> flush();
  void fail_requests(const std::exception_ptr& cause);

  void receive(Rank from, Packet packet) override;
  void lose(Rank peer, const std::string& reason) override;

 private:
  struct EnvelopeHeader;
  struct ReplyHead;
  struct RoomHead;
  struct OpenRequest {
    Rank to;
    Promise<Payload> reply;
    Timer deadline;
  };

  /// From one rank to one name here.
  struct Inlet {
    void return_room(std::size_t bytes);

    Router& router;
    Rank from;
    ActorCell& cell;
    std::size_t owed_bytes = 0;
  };

  template <class Head>
  void post(Rank to, Head head, Packet&& body);
  void accept(Rank from, const EnvelopeHeader& head, Packet&& body);
  void accept(Rank from, const ReplyHead& head, Packet&& body);
  void accept(Rank from, const RoomHead& head, Packet&& body);
  void answer(Rank to, std::uint64_t request, const Future<Payload>& reply);

  Registry& registry_;
  Transport* transport_;
  std::map<std::uint64_t, OpenRequest> requests_;
  std::uint64_t last_request_ = 0;
  // By the sender's rank and the receiver's name.
  std::map<Address, Inlet> inlets_;
  std::unordered_map<Rank, std::exception_ptr> lost_;
};

}  // namespace stretto::detail::inline runtime

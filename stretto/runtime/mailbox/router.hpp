// Turns what a rank's actors send to other ranks into packets and back: envelopes, replies and
// mailbox credit. It also keeps every open request, local ones too, so that each ends by its
// deadline. Use it on the loop only. It asserts that.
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

  /// Starts the request's deadline. Returns its number, which is never 0.
  std::uint64_t track(const Address& to, const Envelope& request, TimePoint deadline);
  /// Sends the envelope. If the rank is lost, it fails the request and returns false.
  bool forward(const Address& to, Envelope&& envelope, std::uint64_t request);
  Future<> flush();
  void fail_requests(const std::exception_ptr& cause);

  void receive(Rank from, Packet packet) override;
  void lose(Rank peer, const std::string& reason) override;
  void replace(Rank peer, const std::string& reason) override;

 private:
  struct EnvelopeHeader;
  struct ReplyHeader;
  struct CreditHeader;
  struct OpenRequest {
    Rank to;
    Promise<Payload> reply;
    Timer deadline;
  };

  /// The credit that one mailbox here owes to one sending rank.
  struct CreditAccount {
    void return_credit(std::size_t bytes, std::uint32_t process);

    Router& router;
    Rank from;
    ActorCell& cell;
    std::size_t owed_bytes = 0;
  };

  template <class Header>
  void post(Rank to, Header header, Packet&& body);
  void accept(Rank from, const EnvelopeHeader& header, Packet&& body);
  void accept(Rank from, const ReplyHeader& header, Packet&& body);
  void accept(Rank from, const CreditHeader& header, Packet&& body);
  /// Counts the processes that the rank has had before. What is owed to one ends with it.
  std::uint32_t process_of(Rank rank) const;
  std::exception_ptr loss_of(Rank peer, const std::string& reason) const;
  void report_loss(Rank peer, const std::string& reason);
  void answer(Rank to, std::uint64_t request, const Future<Payload>& reply);

  Registry& registry_;
  Transport* transport_;
  std::map<std::uint64_t, OpenRequest> requests_;
  std::uint64_t last_request_ = 0;
  // By the sender's rank and the receiver's name.
  std::map<Address, CreditAccount> accounts_;
  std::unordered_map<Rank, std::exception_ptr> lost_;
  std::unordered_map<Rank, std::uint32_t> replaced_;
};

}  // namespace stretto::detail::inline runtime

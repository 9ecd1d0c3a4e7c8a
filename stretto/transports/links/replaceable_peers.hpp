// A fabric whose peers can be replaced. The fabric below it knows processes, each with a number
// that no other has had. A rank's first process has the rank's own number.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "stretto/runtime/transport.hpp"

namespace stretto::detail::inline transports {

/// The end of a rank's process.
struct Succession {
  Rank rank = 0;
  /// The number of its next process. Without one, the rank stays lost.
  std::optional<Rank> process;
  /// Completes "it ...".
  std::string cause;
};

class ReplaceablePeers final : public Fabric, Transport::Receiver {
 public:
  /// `processes` has the ranks that are past their first.
  ReplaceablePeers(std::unique_ptr<Fabric> inner, int size, std::vector<Rank> replaceable,
                   std::map<Rank, Rank> processes);

  /// News that is no newer than what is known changes nothing.
  void hear(const Succession& succession);

  void attach(Transport::Receiver* receiver) override;
  void post(Rank to, Packet packet) override { inner_->post(process_of(to), std::move(packet)); }
  Future<> flush() override { return inner_->flush(); }
  Future<> send(Rank to, Tag tag, Buffer buffer) override;
  Future<> receive(Rank from, Tag tag, Buffer buffer) override;

 private:
  void receive(Rank process, Packet packet) override;
  void lose(Rank process, const std::string& reason) override;

  Rank process_of(Rank rank) const;
  /// Nothing unless it is a rank's present process.
  std::optional<Rank> rank_of(Rank process) const;

  std::unique_ptr<Fabric> inner_;
  int size_;
  std::vector<Rank> replaceable_;
  std::map<Rank, Rank> processes_;
  Transport::Receiver* receiver_ = nullptr;
  /// The ranks whose loss the receiver has been told of.
  std::set<Rank> lost_;
  std::set<Rank> replaced_processes_;
  /// What a process has sent ahead of the news of it. Mailboxes' credit bounds that.
  std::map<Rank, std::vector<Packet>> early_;
};

}  // namespace stretto::detail::inline transports

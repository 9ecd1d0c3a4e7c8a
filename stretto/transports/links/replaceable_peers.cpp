#include "stretto/transports/links/replaceable_peers.hpp"

#include <algorithm>

namespace stretto::detail::inline transports {

ReplaceablePeers::ReplaceablePeers(std::unique_ptr<Fabric> inner, int size,
                                   std::vector<Rank> replaceable, std::map<Rank, Rank> processes)
    : inner_(std::move(inner)),
      size_(size),
      replaceable_(std::move(replaceable)),
      processes_(std::move(processes)) {}

void ReplaceablePeers::attach(Transport::Receiver* receiver) {
  receiver_ = receiver;
  inner_->attach(receiver ? this : nullptr);
}

Rank ReplaceablePeers::process_of(Rank rank) const {
  const auto found = processes_.find(rank);
  return found == processes_.end() ? rank : found->second;
}

std::optional<Rank> ReplaceablePeers::rank_of(Rank process) const {
  if (process < size_) return processes_.contains(process) ? std::nullopt : std::optional(process);
  const auto found = std::ranges::find(processes_, process, [](auto& each) { return each.second; });
  return found == processes_.end() ? std::nullopt : std::optional(found->first);
}

void ReplaceablePeers::hear(const Succession& succession) {
  const auto& [rank, next, cause] = succession;
  const Rank old = process_of(rank);
  if (!receiver_ || (next && *next <= old)) return;
  inner_->forget(old);
  if (!next) {
    if (lost_.insert(rank).second) receiver_->lose(rank, "it " + cause);
    return;
  }
  replaced_processes_.insert(old);
  processes_[rank] = *next;
  receiver_->replace(rank, "it " + cause);
  if (const auto early = early_.extract(*next)) {
    for (Packet& packet : early.mapped()) receive(*next, std::move(packet));
  }
}

Future<> ReplaceablePeers::send(Rank to, Tag tag, Buffer buffer) {
  return inner_->send(process_of(to), tag, std::move(buffer));
}

Future<> ReplaceablePeers::receive(Rank from, Tag tag, Buffer buffer) {
  return inner_->receive(process_of(from), tag, std::move(buffer));
}

void ReplaceablePeers::receive(Rank process, Packet packet) {
  if (const std::optional<Rank> rank = rank_of(process)) {
    if (!lost_.contains(*rank)) receiver_->receive(*rank, std::move(packet));
  } else if (process >= size_ && !replaced_processes_.contains(process)) {
    early_[process].push_back(std::move(packet));
  }
}

// A replaceable rank counts as lost only with the news of its successor, so that whatever an actor
// sends once it has heard of the loss goes there.
void ReplaceablePeers::lose(Rank process, const std::string& reason) {
  const std::optional<Rank> rank = rank_of(process);
  if (rank && std::ranges::count(replaceable_, *rank) == 0 && lost_.insert(*rank).second)
    receiver_->lose(*rank, reason);
}

}  // namespace stretto::detail::inline transports

#include "stretto/actors/failover/candidate.hpp"

#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

using namespace control;

bool Candidate::is_voter(int agent, std::uint16_t standby_port) const {
  const Voter* const voter = newest_.find(agent);
  return voter && voter->standby.port == standby_port;
}

bool Candidate::is_majority(const Electorate& agents) const {
  const auto has_most_of = [&](const Electorate& all) {
    return 2 * std::ranges::count_if(all, [&](int each) { return agents.contains(each); }) >
           std::ssize(all);
  };
  return !newest_.electorates.empty() && std::ranges::all_of(newest_.electorates, has_most_of);
}

ReplicaVersion Candidate::handle(Hail /*hail*/) {
  if (!deadline_) deadline_ = after(election_timeout, [this] { outcome_.fulfil(std::nullopt); });
  return seen_;
}

Future<std::int64_t> Candidate::handle(Enlist enlist) {
  const int agent = RankMap::agent_at(sender());
  seen_ = std::max(seen_, enlist.replica.version);
  if (!epoch_.future().ready()) {
    if (enlist.replica.version > newest_.version) newest_ = std::move(enlist.replica);
    promised_ = std::max(promised_, enlist.promised);
    enlisted_[agent] = enlist.standby_port;
    Electorate present;
    for (const auto& [each, port] : enlisted_) {
      if (is_voter(each, port)) present.insert(each);
    }
    if (is_majority(present)) epoch_.fulfil(promised_ + 1);
  }
  const std::int64_t epoch = co_await epoch_.future();
  if (!is_voter(agent, enlist.standby_port))
    throw Refusal("the job has gone on without this agent");
  co_return epoch;
}

// The vote of an agent that came late does not count, since its replica was not looked at.
void Candidate::handle(Vote /*vote*/) {
  const int agent = RankMap::agent_at(sender());
  if (enlisted_.contains(agent)) votes_.insert(agent);
  if (outcome_.future().ready() || !is_majority(votes_)) return;
  Replica mandate = newest_;
  mandate.version = {.epoch = promised_ + 1};
  outcome_.fulfil(std::move(mandate));
}

void Candidate::on_peer_lost(Rank node, const std::string& /*reason*/) {
  if (!epoch_.future().ready()) enlisted_.erase(RankMap::agent_at(node));
}

}  // namespace stretto::detail::inline actors

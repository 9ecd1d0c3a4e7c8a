#include "stretto/actors/failover/replicator.hpp"

#include <algorithm>

#include "stretto/actors/heartbeat.hpp"
#include "stretto/actors/rank_map.hpp"

namespace stretto::detail::inline actors {

using namespace control;
using namespace std::chrono_literals;

namespace {

/// The state also changes in ways that need no commit, as its goodput does. Those travel once a
/// second, or to ten agents a second.
constexpr Duration refresh_per_voter = 100ms;
constexpr Duration shortest_refresh = 1s;
constexpr Duration farewell_timeout = 1s;

}  // namespace

Replicator::Replicator(Duration heartbeat_timeout, Replica first, Source source)
    : lease_(lease_time(heartbeat_timeout)),
      interval_(beat_interval(heartbeat_timeout)),
      replica_(std::move(first)),
      source_(std::move(source)) {}

// A successor has one lease's time to get its first promises.
void Replicator::on_start() {
  publish();
  tick();
  expiry_ = after(lease_, [this] { watch_lease(); });
}

// Leases.

template <class T, class Value>
T Replicator::of_half(T most, Value value) const {
  T least = most;
  for (const Electorate& electorate : replica_.electorates) {
    std::vector<T> values;
    for (const int agent : electorate) {
      const auto found = tenants_.find(agent);
      values.push_back(found == tenants_.end() ? value(Tenant{})
                       : found->second.is_gone ? most
                                               : value(found->second));
    }
    if (values.empty()) continue;
    const auto middle = values.begin() + (std::ssize(values) / 2);
    std::ranges::nth_element(values, middle);
    least = std::min(least, *middle);
  }
  return least;
}

// A coordinator that has been held up finds promises in its mailbox, though the leases that it gave
// may have run out. It would count those agents as lost, with their snapshots. A successor has all.
bool Replicator::holds_lease() {
  if (is_overdue()) return false;
  bound_until_ = of_half(now() + lease_, [](const Tenant& each) { return each.bound_until; });
  return !is_deposed_ && now() < bound_until_;
}

void Replicator::watch_lease() {
  if (final_status_) return;
  if (holds_lease()) {
    expiry_ = after(std::min(bound_until_, renew_by_) - now(), [this] { watch_lease(); });
    return;
  }
  is_deposed_ = true;
  std::vector<std::string> silent;
  for (const Voter& voter : replica_.voters) {
    if (tenants_[voter.agent].bound_until < now() + (2 * interval_))
      silent.push_back(voter.host.name);
  }
  source_.depose(std::move(silent));
}

Future<Lease> Replicator::handle(Renew renew) {
  const int agent = RankMap::agent_at(sender());
  Tenant& tenant = tenants_[agent];
  const bool is_new = tenant.bound_until == TimePoint::min();
  if (tenant.answered_at) tenant.bound_until = *tenant.answered_at + lease_;
  tenant.held = renew.held;
  tenant.asked_at = now();
  const Future<Lease> reply = tenant.reply.emplace().future();
  // An old request is worth no lease, so the agent is to make another at once.
  const bool is_fresh = tenant.answered_at && now() - *tenant.answered_at < interval_;
  if (!is_fresh || tenant.held != replica_.version || final_status_) answer(tenant);
  if (is_new) publish_soon();
  settle();
  return reply;
}

void Replicator::answer(Tenant& tenant) {
  if (!tenant.reply || is_deposed_ || is_overdue()) return;
  Lease lease{.valid_for = std::max(bound_until_, tenant.asked_at) - tenant.asked_at,
              .final_status = final_status_};
  if (tenant.held != replica_.version) lease.replica = replica_;
  tenant.answered_at = now();
  std::exchange(tenant.reply, std::nullopt).value().fulfil(std::move(lease));
}

void Replicator::answer_all() {
  // A lease may be two beats old, and it takes one more to renew it after a pause.
  if (holds_lease()) renew_by_ = now() + lease_ - (interval_ * 7 / 2);
  for (auto& [agent, tenant] : tenants_) answer(tenant);
}

void Replicator::tick() {
  const Duration refresh =
      std::max<Duration>(refresh_per_voter * std::ssize(replica_.voters), shortest_refresh);
  now() - published_at_ >= refresh ? publish() : answer_all();
  tick_ = after(interval_, [this] { tick(); });
}

void Replicator::on_peer_lost(Rank node, const std::string& /*reason*/) {
  const auto found = tenants_.find(RankMap::agent_at(node));
  if (found == tenants_.end()) return;
  found->second.is_connected = false;
  answer(found->second);
  if (final_status_ && is_deserted()) deserted_.fulfil();
}

bool Replicator::is_deserted() const {
  return std::ranges::none_of(tenants_, [](const auto& each) {
    return each.second.is_connected && each.second.answered_at;
  });
}

void Replicator::handle(Gone gone) {
  if (replica_.find(gone.agent)) tenants_[gone.agent].is_gone = true;
  settle();
}

// Replicas.

void Replicator::publish_soon() {
  if (!publication_) publication_ = after({}, [this] { publish(); });
}

void Replicator::publish() {
  publication_.reset();
  published_at_ = now();
  ++replica_.version.serial;
  std::map<int, Voter> earlier;
  for (Voter& voter : std::exchange(replica_.voters, {})) earlier[voter.agent] = std::move(voter);
  source_.describe(replica_);
  // An agent that has not yet promised anything would count against this coordinator.
  std::erase_if(replica_.voters, [&](const Voter& voter) {
    return !earlier.contains(voter.agent) && tenants_[voter.agent].bound_until <= now();
  });
  Electorate wanted;
  for (const Voter& voter : replica_.voters) wanted.insert(voter.agent);
  if (replica_.electorates.empty() ? !wanted.empty() : wanted != replica_.electorates.back()) {
    replica_.electorates.push_back(wanted);
    electorates_since_ = replica_.version.serial;
  }
  for (const Electorate& electorate : replica_.electorates) {
    for (const int agent : electorate) {
      if (wanted.insert(agent).second) replica_.voters.push_back(earlier.at(agent));
    }
  }
  std::erase_if(tenants_, [&](const auto& each) {
    return !wanted.contains(each.first) && !each.second.is_connected && !each.second.reply;
  });
  answer_all();
  settle();
}

// An agent may be sent away only once no electorate has it, so commits wait for a single one.
void Replicator::settle() {
  std::vector<Electorate>& electorates = replica_.electorates;
  if ((commits_.empty() && electorates.size() <= 1) || !holds_lease()) return;
  const ReplicaVersion held =
      of_half(replica_.version, [](const Tenant& each) { return each.held; });
  if (held < ReplicaVersion{replica_.version.epoch, electorates_since_}) return;
  if (electorates.size() > 1) {
    electorates.erase(electorates.begin(), electorates.end() - 1);
    electorates_since_ = replica_.version.serial + 1;
    return publish();
  }
  for (; !commits_.empty() && commits_.front().first <= held.serial; commits_.pop_front()) {
    commits_.front().second();
  }
}

void Replicator::handle(Commit commit) {
  commits_.emplace_back(replica_.version.serial + 1, std::move(commit.then));
  publish_soon();
}

Future<> Replicator::handle(Conclude conclude) {
  const Promise<> committed;
  handle(Commit{[committed] { committed.fulfil(); }});
  co_await committed.future();
  final_status_ = conclude.status;
  answer_all();
  const Timer late = after(is_deserted() ? 0s : farewell_timeout, [this] { deserted_.fulfil(); });
  co_await deserted_.future();
}

}  // namespace stretto::detail::inline actors

#include "stretto/actors/failover/follower.hpp"

#include "stretto/actors/heartbeat.hpp"

namespace stretto::detail::inline actors {

using namespace control;
using namespace std::chrono_literals;

namespace {

/// How long an agent that has lost its coordinator looks for another, in heartbeat timeouts.
constexpr int search_timeouts = 12;
constexpr Duration between_attempts = 100ms;
/// Beyond the heartbeat timeout, which is longer than a lease: the time for killed ranks to go.
constexpr Duration promise_margin = 1s;

}  // namespace

std::optional<Endpoint> Allegiance::next_standby(Parting parting, TimePoint now) {
  const Duration patience = std::max(search_timeouts * heartbeat_timeout, 3 * election_timeout);
  if (parting == Parting::evicted || !replica || replica->voters.empty() ||
      now - renewed_at > patience) {
    return std::nullopt;
  }
  if (tried >= replica->voters.size()) begin_round();
  return replica->voters[tried++].standby;
}

Future<> Follower::follow() {
  Parting parting = Parting::orphaned;
  try {
    if (!allegiance_.replica || co_await vote()) {
      co_await renew();
      parting = Parting::evicted;
    }
  } catch (const Refusal&) {
    parting = Parting::evicted;
  } catch (const PeerError&) {     // NOLINT(bugprone-empty-catch): it is orphaned.
  } catch (const TimeoutError&) {  // NOLINT(bugprone-empty-catch)
  }
  parted_.fulfil(parting);
}

Future<bool> Follower::vote() {
  const TimePoint free = allegiance_.renewed_at + allegiance_.heartbeat_timeout + promise_margin;
  co_await sleep(std::max(free - now(), between_attempts));
  const auto candidate = find<Messages<Hail, Enlist, Vote>>(coordinator_node, candidate_name);
  const ReplicaVersion seen = co_await candidate.request(Hail{}, hail_timeout);
  // Agents come together at the first standby that answers. But those with a newer replica may have
  // another first, so the rest of a round goes to looking for them.
  if (allegiance_.has_enlisted && seen <= allegiance_.replica.value().version) co_return false;
  const bool had_enlisted = std::exchange(allegiance_.has_enlisted, true);
  Enlist enlist{allegiance_.replica.value(), allegiance_.promised, allegiance_.standby_port};
  enlist.replica.uptime += now() - allegiance_.replicated_at;
  const std::int64_t epoch =
      co_await candidate.request(std::move(enlist), election_timeout + hail_timeout);
  if (epoch <= allegiance_.promised) {
    allegiance_.has_enlisted = had_enlisted;
    co_return false;
  }
  allegiance_.promised = epoch;
  allegiance_.begin_round();
  candidate.send(Vote{});
  co_return true;
}

void Follower::expire_after(Duration delay) {
  expiry_ = after(delay, [this] { parted_.fulfil(Parting::orphaned); });
}

Future<> Follower::renew() {
  const Duration timeout = allegiance_.heartbeat_timeout;
  expire_after(lease_time(timeout));
  spawn<Agent>(agent_name, std::ref(machine_), beat_interval(timeout), parted_);
  const auto replicator = find<Messages<Renew>>(coordinator_node, replicator_name);
  std::optional<Replica>& own = allegiance_.replica;
  for (TimePoint leased_until; !allegiance_.final_status;) {
    const TimePoint asked = now();
    const Renew request{own ? own->version : ReplicaVersion{}};
    Lease lease = co_await replicator.request(request, while_job_lasts);
    allegiance_.renewed_at = now();
    allegiance_.final_status = lease.final_status;
    // A request that was long on its way gives a shorter lease than the last, which still holds.
    if (lease.valid_for > Duration::zero()) {
      leased_until = std::max(leased_until, asked + lease.valid_for);
      expire_after(leased_until - now());
    }
    if (!lease.replica) continue;
    const bool is_news =
        !own || own->electorates != lease.replica->electorates || own->seat != lease.replica->seat;
    own = std::move(lease.replica);
    allegiance_.replicated_at = now();
    allegiance_.promised = std::max(allegiance_.promised, own.value().version.epoch);
    if (is_news && allegiance_.on_voters) allegiance_.on_voters(own.value());
  }
}

}  // namespace stretto::detail::inline actors

// The part of ManagedCoordinator for elastic jobs. A resize is a planned restart: rank 0 is asked,
// all ranks save after their next step, and are then ended as after a failure. Hosts are started
// ahead, so the pause is only that of the ranks.
#include <algorithm>
#include <csignal>

#include <fmt/format.h>

#include "stretto/actors/coordinator/managed_coordinator.hpp"

namespace stretto::detail::inline actors {
using namespace control;
namespace {

constexpr const char* stale_request = "the job has gone on without this request";

}  // namespace

ManagedCoordinator::ResizeWaits::~ResizeWaits() {
  const auto refusal = std::make_exception_ptr(Refusal(stale_request));
  asked.fail(refusal);
  ready.fail(refusal);
}

void ManagedCoordinator::handle(const OfferHosts& offer) {
  if (const int slots = count_ranks(offer.hosts); slots < state_.host_pool.needed()) {
    printer_.send(Printer::Notice{fmt::format(
        "the hostfile has {} slot{}, and the job needs {}, so nothing changes; see --min-ranks",
        slots, slots == 1 ? "" : "s", state_.host_pool.needed())});
    return;
  }
  state_.roster.offer(offer.hosts);
  state_.declined.reset();
  follow_hosts();
}

void ManagedCoordinator::try_agent(int number) try {
  start_agent(number);
} catch (const Error& error) {
  lose_agent(number, fmt::format("did not start: {}", error.what()));
}

void ManagedCoordinator::follow_hosts() {
  if (!job_.is_elastic() || !state_.has_run || state_.is_ending()) return;
  using Entry = HostRoster::Entry;
  for (Entry& each : state_.roster.entries) {
    if (each.agent && !each.is_usable && state_.agents.is_registered(*each.agent)) {
      each.is_usable = true;
      each.time = uptime();
      if (each.failures > 0) printer_.send(Printer::Notice{each.host.name + " answers again"});
    }
    const bool is_due = each.is_offered && !each.agent && uptime() >= each.time;
    if (!is_due || state_.agents.size() == job_.most_agents) continue;
    state_.agents.add(each.host.name);
    try_agent(each.agent.emplace(state_.host_pool.add(each.host)));
  }
  // Hosts that were added together go in together, so that their order is the file's.
  if (!state_.roster.is_growing()) state_.roster.fill(state_.host_pool);

  const auto is_among = [](const std::optional<HostAssignment>& hosts, int number) {
    return hosts && hosts->has(number);
  };
  const std::optional<HostAssignment> next = state_.host_pool.assignment();
  std::erase_if(state_.roster.entries, [&](const Entry& each) {
    if (each.is_offered || !each.agent) return !each.is_offered;
    const int number = *each.agent;
    if (std::ranges::count(rank_map().agents(), number) > 0 || is_among(next, number) ||
        is_among(generation().resize, number) || is_fallback(number)) {
      return false;
    }
    if (state_.agents.is_registered(number)) {
      tell(number, Standby{});  // Or it would rescue a snapshot that is of no more use.
      tell(number, Evict{});
    }
    state_.agents.lose(number);
    state_.host_pool.lose(number);
    return true;
  });
  consider_resize();
}

bool ManagedCoordinator::is_fallback(int number) const {
  return state_.fallback && state_.fallback->hosts.has(number);
}

void ManagedCoordinator::consider_resize() {
  if (!resize_waits_ || generation().resize || state_.phase != JobPhase::running ||
      state_.interruption || root_cause().is_suspected() || state_.roster.is_growing()) {
    return;
  }
  const std::optional<HostAssignment> next = state_.host_pool.assignment();
  if (!next || *next == rank_map().assignment()) return;
  if (state_.declined && uptime() < state_.declined->until && *next == state_.declined->hosts)
    return;
  for (const int number : next->agents) try_agent(number);
  if (!state_.agents.are_registered(next->agents)) return;
  generation().resize = next;
  resize_waits_->asked.fulfil(!outlasts(rank_map().agents(), next->agents));
}

Future<> ManagedCoordinator::handle(Settle /*request*/) {
  sending_rank();
  if (state_.is_ending()) throw Refusal(stale_request);
  state_.can_resize = true;
  if (const auto before = std::exchange(state_.fallback, std::nullopt)) {
    const HostAssignment present = rank_map().assignment();
    for (const int number : before->hosts.agents) {
      if (state_.agents.is_registered(number) && !present.has(number)) tell(number, Standby{});
    }
  }
  const Promise<> settled;
  once_committed([settled] { settled.fulfil(); });
  return settled.future();
}

Future<bool> ManagedCoordinator::handle(AwaitResize request) {
  sending_rank();
  // A checkpointer may also have ended before it heard of the resize.
  const std::optional<HostAssignment> asked = std::exchange(generation().resize, std::nullopt);
  if (request.has_declined && asked) state_.decline(*asked, uptime());
  const Future<bool> reply = resize_waits_.emplace().asked.future();
  follow_hosts();
  return reply;
}

Future<> ManagedCoordinator::handle(ReadyToResize ready) {
  sending_rank();
  // Stopping the ranks may begin the next generation at once.
  const Future<> never = resize_waits_.value().ready.future();
  if (!state_.is_ending() && !root_cause().is_suspected()) {
    generation().resized_after = ready.step;
    stop_ranks({SIGKILL, {}});
  }
  return never;
}

}  // namespace stretto::detail::inline actors

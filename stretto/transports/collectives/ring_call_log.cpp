#include "stretto/transports/collectives/ring_call_log.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "stretto/transports/collectives/call.hpp"

namespace stretto::detail::inline transports {
namespace {

constexpr const char* log_actor_name = "stretto.call_log";

LogEntry departure_of(Rank rank) { return {.kind = LogEntry::Kind::departure, .origin = rank}; }

}  // namespace

class RingCallLog::CallLogActor final : public Actor {
 public:
  using Accepts = Messages<Batch>;

  explicit CallLogActor(std::weak_ptr<RingCallLog*> call_log) : call_log_(std::move(call_log)) {}

  void handle(Batch batch) {
    if (const auto call_log = call_log_.lock()) (*call_log)->on_batch(std::move(batch));
  }

 protected:
  void on_peer_lost(Rank peer, const std::string& reason) override {
    if (const auto call_log = call_log_.lock()) (*call_log)->on_peer_lost(peer, reason);
  }

 private:
  std::weak_ptr<RingCallLog*> call_log_;
};

RingCallLog::RingCallLog(const CollectivesParts& parts, Watchdog& watchdog)
    : parts_(parts), watchdog_(watchdog), scope_(parts.loop) {
  parts.system.spawn<CallLogActor>(log_actor_name, self_);
}

void RingCallLog::set_describer(Describer describer) {
  parts_.loop.assert_on_loop();
  describe_strategy_ = std::move(describer);
}

void RingCallLog::record(const std::vector<Rank>& members, LogEntry entry) {
  append({members}, std::move(entry));
}

std::uint64_t RingCallLog::position(const std::vector<Rank>& members) {
  parts_.loop.assert_on_loop();
  return ring_of({members}).recorded;
}

Future<LogEntry> RingCallLog::peek(const std::vector<Rank>& members) {
  parts_.loop.assert_on_loop();
  Ring& ring = ring_of({members});
  if (!ring.theirs.empty() && !cause_) return make_ready_future(ring.theirs.front());
  Future<LogEntry> entry = ring.peeks[ring.recorded].future();
  settle_hopeless_peeks(ring);
  return entry;
}

Future<> RingCallLog::verified() {
  parts_.loop.assert_on_loop();
  const Promise<> all;
  all.fulfil_with([this] { return scope_.run([this] { return await_matches(); }); });
  return all.future();
}

Future<> RingCallLog::await_matches() {
  if (has_failed_) co_await parts_.system.ended();
  std::vector<Future<>> matches;
  for (const auto& [name, ring] : rings_) {
    if (ring.mine.empty() || name.is_of_actors) continue;
    matches.push_back(ring.mine.back().matched.future());
  }
  if (matches.empty()) co_return;
  const Watchdog::Watch watch(watchdog_, [this] {
    for (const auto& [name, ring] : rings_) {
      if (ring.mine.empty() || name.is_of_actors) continue;
      return fmt::format("for rank {} after it {}; {}", ring.previous,
                         describe_entry(ring.mine.front().entry), describe_neighbour(name));
    }
    return std::string("for its peers to do as it did");
  });
  co_await when_all(matches);
}

Future<> RingCallLog::append(const RingName& name, LogEntry entry) {
  parts_.loop.assert_on_loop();
  if (has_left(name)) {
    throw UsageError(
        fmt::format("rank {} {} after it left the job", parts_.rank, describe_entry(entry)));
  }
  Ring& ring = ring_of(name);
  ++ring.recorded;
  const Promise<> matched;
  if (cause_) {
    matched.fail(cause_);
  } else if (ring.next == parts_.rank) {
    ring.peeks.clear();
    matched.fulfil();
  } else {
    batch_for(ring).entries.push_back(entry);
    ring.last_recorded = entry;
    ring.mine.push_back({std::move(entry), matched});
    compare(ring);
  }
  return matched.future();
}

std::string RingCallLog::describe_neighbour(const RingName& name) {
  parts_.loop.assert_on_loop();
  const Ring& ring = ring_of(name);
  if (ring.received == 0) return fmt::format("rank {} has not done anything there", ring.previous);
  return fmt::format("rank {} {}last {}", ring.previous,
                     ring.received < ring.recorded ? "is behind, and " : "",
                     describe_entry(ring.last_received));
}

void RingCallLog::leave() {
  parts_.loop.assert_on_loop();
  has_left_ = true;
  announce_departure();
}

void RingCallLog::leave_all_but(std::vector<std::vector<Rank>> groups) {
  parts_.loop.assert_on_loop();
  stays_in_ = std::move(groups);
  announce_departure();
}

bool RingCallLog::has_left(const RingName& name) const {
  if (name.is_of_actors) return false;
  if (has_left_ || !stays_in_) return has_left_;
  return name.topic == 0 && name.members.size() > 1 &&
         std::ranges::find(*stays_in_, name.members) == stays_in_->end();
}

void RingCallLog::announce_departure() {
  std::vector<Rank> everyone(parts_.size);
  std::iota(everyone.begin(), everyone.end(), 0);
  std::erase_if(everyone, [this](Rank rank) { return parts_.independent.contains(rank); });
  if (!parts_.independent.contains(parts_.rank)) ring_of({std::move(everyone)});
  for (auto& [name, ring] : rings_) {
    if (has_left(name)) note_departure(ring, {parts_.rank, ring.recorded});
  }
  send_batches();
}

void RingCallLog::end(const std::exception_ptr& cause) {
  parts_.loop.assert_on_loop();
  cause_ = cause;
  has_failed_ = true;
  scope_.cancel(cause);
  for (auto& [name, ring] : rings_) {
    for (const Unmatched& own : std::exchange(ring.mine, {})) own.matched.fail(cause);
    settle_hopeless_peeks(ring);
  }
}

RingCallLog::Ring& RingCallLog::ring_of(const RingName& name) {
  if (const auto found = rings_.find(name); found != rings_.end()) return found->second;
  const std::vector<Rank>& members = name.members;
  check_members(members, parts_.rank, parts_.size);
  const std::size_t index = index_of(members, parts_.rank);
  auto& [key, ring] = *rings_.try_emplace(name).first;
  ring.name = &key;
  ring.previous = members[(index + members.size() - 1) % members.size()];
  ring.next = members[(index + 1) % members.size()];
  if (has_left(name)) note_departure(ring, {parts_.rank, 0});
  return ring;
}

RingCallLog::Batch& RingCallLog::batch_for(const Ring& ring) {
  if (batches_.empty()) scope_.post([this] { send_batches(); });
  return batches_[*ring.name];
}

void RingCallLog::send_batches() {
  try {
    for (auto& [name, batch] : std::exchange(batches_, {})) {
      batch.name = name;
      const Future<> sent = parts_.system.find<CallLogActor>(rings_.at(name).next, log_actor_name)
                                .send(std::move(batch));
      if (sent.ready()) continue;
      sent.on_ready(scope_.bind([this, sent] {
        if (sent.error()) fail(sent.error());
      }));
    }
  } catch (...) {
    fail(std::current_exception());
  }
}

void RingCallLog::on_batch(Batch batch) {
  Ring& ring = ring_of(batch.name);
  if (!batch.entries.empty()) ring.last_received = batch.entries.back();
  std::vector<std::pair<Promise<LogEntry>, LogEntry>> answers;
  for (LogEntry& entry : batch.entries) {
    if (const auto peek = ring.peeks.extract(ring.received++)) {
      answers.emplace_back(peek.mapped(), entry);
    }
    ring.theirs.push_back(std::move(entry));
  }
  compare(ring);
  for (const auto& [peek, entry] : answers) peek.fulfil(entry);
  if (batch.departure) note_departure(ring, *batch.departure);
}

void RingCallLog::note_departure(Ring& ring, Departure departure) {
  if (ring.next == parts_.rank) return;
  if (ring.departure && ring.departure->position <= departure.position) return;
  ring.departure = departure;
  batch_for(ring).departure = departure;
  compare(ring);
  settle_hopeless_peeks(ring);
}

void RingCallLog::on_peer_lost(Rank peer, const std::string& reason) {
  lost_.emplace(peer, reason);
  for (auto& [name, ring] : rings_) {
    compare(ring);
    settle_hopeless_peeks(ring);
  }
}

void RingCallLog::compare(Ring& ring) {
  while (!has_failed_ && !ring.mine.empty() && !ring.theirs.empty()) {
    if (!ring.mine.front().entry.matches(ring.theirs.front())) {
      return report_mismatch(ring.mine.front().entry, ring.theirs.front());
    }
    const Promise<> matched = ring.mine.front().matched;
    ring.mine.pop_front();
    ring.theirs.pop_front();
    matched.fulfil();
  }
  if (has_failed_) return;
  if (ring.departure && ring.departure->position < ring.recorded) {
    const std::uint64_t beyond = ring.recorded - ring.departure->position;
    report_mismatch(beyond <= ring.mine.size() ? ring.mine[ring.mine.size() - beyond].entry
                                               : ring.last_recorded,
                    departure_of(ring.departure->rank));
  } else if (!ring.mine.empty() && lost_.contains(ring.previous)) {
    fail(loss_of(ring.previous));
  } else if (ring.mine.size() + ring.theirs.size() > max_unmatched) {
    fail(std::make_exception_ptr(
        Error(fmt::format("ranks diverged: ranks {} and {} are more than {} calls apart",
                          parts_.rank, ring.previous, max_unmatched))));
  }
}

// Settles the peeks that no entry will ever answer, because a member has left or failed.
void RingCallLog::settle_hopeless_peeks(Ring& ring) {
  if (cause_ || (!ring.departure && lost_.contains(ring.previous))) {
    const std::exception_ptr error = cause_ ? cause_ : loss_of(ring.previous);
    for (const auto& [position, peek] : std::exchange(ring.peeks, {})) peek.fail(error);
  } else if (ring.departure) {
    if (const auto peek = ring.peeks.extract(ring.departure->position)) {
      peek.mapped().fulfil(departure_of(ring.departure->rank));
    }
  }
}

std::string RingCallLog::describe_entry(const LogEntry& entry) const {
  if (entry.kind == LogEntry::Kind::collective) return "called " + describe_signature(entry.value);
  if (entry.kind == LogEntry::Kind::departure) return "left the job";
  if (describe_strategy_) return describe_strategy_(entry.value);
  return entry.fallback_description.empty() ? "used an engine" : entry.fallback_description;
}

void RingCallLog::report_mismatch(const LogEntry& one, const LogEntry& other) {
  // Both ranks may find the difference, and should tell it in the same words.
  const auto& [lower, higher] = std::minmax(
      other, one,
      [](const LogEntry& left, const LogEntry& right) { return left.origin < right.origin; });
  fail(std::make_exception_ptr(
      Error(fmt::format("ranks diverged: rank {} {} where rank {} {}", higher.origin,
                        describe_entry(higher), lower.origin, describe_entry(lower)))));
}

void RingCallLog::fail(std::exception_ptr cause) {
  if (std::exchange(has_failed_, true)) return;
  send_batches();  // So that the next member can see the cause for itself.
  parts_.system.fail(std::move(cause));
}

std::exception_ptr RingCallLog::loss_of(Rank peer) const {
  return std::make_exception_ptr(
      PeerError(fmt::format("rank {} lost rank {}: {}", parts_.rank, peer, lost_.at(peer))));
}

}  // namespace stretto::detail::inline transports

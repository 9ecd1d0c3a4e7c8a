#include "stretto/strategies/ordering/uneven_join.hpp"

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>

namespace stretto::detail::inline strategies {
namespace {

constexpr int fingerprint_bits = 40;
constexpr int urgency_shift = 60;
constexpr std::int64_t fingerprint_mask = (std::int64_t{1} << fingerprint_bits) - 1;
constexpr std::int64_t last_place = (std::int64_t{1} << (urgency_shift - fingerprint_bits)) - 1;
// The last rank may evaluate or save for hours. If it is lost, that is noticed all the same.
constexpr Duration longest_wait_to_leave = std::chrono::days(365);

bool is_joined(const LogEntry& entry) {
  return entry.kind == LogEntry::Kind::strategy && entry.value == encode_logged(checks::Joined{});
}

// One rank's part in one join: the all-reduce that finds the position P at which the last rank
// arrives. It lives on the loop. The header has the argument for why this is right.
class JoinRound {
 public:
  struct Outcome {
    std::int64_t position;
    /// The urgency, the rank's place backwards, and the fingerprint. So the greatest is the
    /// leader's.
    std::int64_t claim;
    /// The urgency and the fingerprint, and the same negated, which gives the least.
    std::int64_t wish;
    std::int64_t negated_wish;
    std::int64_t has_unsettled;
  };

  JoinRound(Collectives& collectives, std::vector<Rank> members, Outcome own, Urgency urgency)
      : call_log_(collectives.call_log()), members_(std::move(members)) {
    const Buffer buffer = Buffer::allocate(sizeof(Outcome));
    own.position = position();
    buffer.as<Outcome>()[0] = own;
    CallOptions options{.label = "waiting for the ranks that work"};
    if (urgency == Urgency::leave) options.timeout = longest_wait_to_leave;
    result_ = collectives.all_reduce({members_, Lane::uneven_join}, buffer, DType::int64,
                                     Reduction::max, options);
    result_.on_ready([wake = wake_] { Promise<>(*wake).fulfil(); });
  }

  /// The entry to follow next, or nothing once this rank has reached P.
  Future<std::optional<LogEntry>> next() {
    // Wait for whichever comes first: the neighbour's entry at this position, or P. Neither alone
    // will do. P cannot come while a peer needs this rank in a collective call, and at P no entry
    // comes until some rank has left.
    const Future<LogEntry> ahead = call_log_.peek(members_);
    if (!result_.ready()) {
      *wake_ = {};
      ahead.on_ready([wake = *wake_] { wake.fulfil(); });
      co_await wake_->future();
    }
    // The entry at P is Joined, so any other lies below P, whether or not P is known yet.
    if (ahead.ready() && !is_joined(ahead.get())) co_return ahead.get();
    // Either P has come, or the neighbour has left. It knew P then, so this wait needs no more ops.
    co_await result_;
    if (position() >= outcome().position) co_return std::nullopt;
    // All ranks have arrived, but the entries below P are still on their way round the ring.
    co_return co_await ahead;
  }

  Outcome outcome() const { return result_.get().as<Outcome>()[0]; }

 private:
  std::int64_t position() { return static_cast<std::int64_t>(call_log_.position(members_)); }

  CallLog& call_log_;
  const std::vector<Rank> members_;
  Future<Buffer> result_ = make_ready_future(Buffer{});
  // Each wait in next() has a promise of its own, and the all-reduce fulfils the current one.
  std::shared_ptr<Promise<>> wake_ = std::make_shared<Promise<>>();
};

// Wakes a thread that waits for the first of several futures.
class Alarm {
 public:
  Future<> set() {
    const std::scoped_lock lock(mutex_);
    return (rung_ = {}).future();
  }
  void ring() {
    const std::scoped_lock lock(mutex_);
    rung_.fulfil();
  }

 private:
  std::mutex mutex_;
  Promise<> rung_;
};

}  // namespace

// One rank's wait for its turn, which may take several joins.
class UnevenJoin::Wait {
 public:
  Wait(UnevenJoin& join, Urgency urgency, std::uint64_t fingerprint)
      : join_(join),
        urgency_(urgency),
        wish_((static_cast<std::int64_t>(urgency) << urgency_shift) |
              static_cast<std::int64_t>(fingerprint & fingerprint_mask)) {}

  /// The entry to follow next, or nothing when it is time for leave(). What was logged before is
  /// submitted first, so the loop sees the new position.
  Future<std::optional<LogEntry>> next() {
    const std::vector<Rank>& members = join_.members_;
    if (!round_) {
      const std::int64_t place =
          std::ranges::find(members, join_.rank_context_.runtime().position().rank) -
          members.begin();
      own_ = {0, wish_ | ((last_place - place) << fingerprint_bits), wish_, -wish_,
              join_.has_unsettled() ? 1 : 0};
      round_ = std::make_shared<std::optional<JoinRound>>();
    }
    return join_.rank_context_.submit(
        [members, round = round_, own = own_, urgency = urgency_](Collectives& collectives) {
          if (!*round) round->emplace(collectives, members, own, urgency);
          return (*round)->next();
        });
  }

  /// Ends one join. Nothing if it is another rank's turn.
  std::optional<Turn> leave() {
    join_.log(checks::Joined{});
    const JoinRound::Outcome all = std::exchange(round_, nullptr)->value().outcome();
    const std::int64_t chosen = all.claim & ~(last_place << fingerprint_bits);
    // Writers that differ all leave, so that the call log can name them.
    if (urgency_ == Urgency::read ? chosen != wish_
                                  : chosen >> urgency_shift != wish_ >> urgency_shift) {
      return std::nullopt;
    }
    return Turn{static_cast<int>(last_place - ((all.claim >> fingerprint_bits) & last_place)),
                all.wish == -all.negated_wish, all.has_unsettled != 0};
  }

 private:
  UnevenJoin& join_;
  const Urgency urgency_;
  const std::int64_t wish_;
  JoinRound::Outcome own_{};
  std::shared_ptr<std::optional<JoinRound>> round_;
};

UnevenJoin& UnevenJoin::of(const World& world) {
  RankContext& rank_context = *WorldAccess::rank_context(world);
  const std::vector<Rank>& members = WorldAccess::members(world);
  std::shared_ptr<void>& shared = rank_context.attachment(members);
  if (!shared) shared = std::make_shared<UnevenJoin>(rank_context, members);
  return *static_cast<UnevenJoin*>(shared.get());
}

std::uint64_t UnevenJoin::add_engine(Member engine) {
  groups_.insert(members_);
  groups_.insert(engine.groups.begin(), engine.groups.end());
  engines_.emplace(engines_added_, std::move(engine));
  return engines_added_++;
}

void UnevenJoin::log(const LoggedValue& value) {
  if (is_alone()) return;
  LogEntry entry{.value = encode_logged(value), .origin = rank_context_.runtime().position().rank};
  if (!std::exchange(has_logged_, true)) {
    rank_context_.submit(
        [](Collectives& collectives) { collectives.call_log().set_describer(describe_logged); });
    // A peer that has made no engine has no describer. Its log differs at this entry at the latest.
    entry.fallback_description = describe_logged(entry.value);
  }
  record(std::move(entry));
}

void UnevenJoin::record(LogEntry entry) {
  rank_context_.submit([members = members_, entry = std::move(entry)](Collectives& collectives) {
    collectives.call_log().record(members, entry);
  });
}

void UnevenJoin::verify() {
  if (is_alone()) return;
  rank_context_.wait(rank_context_.submit(
      [](Collectives& collectives) { return collectives.call_log().verified(); }));
}

bool UnevenJoin::has_unsettled() const {
  return std::ranges::any_of(engines_, [](auto& each) { return each.second.has_unsettled(); });
}

Turn UnevenJoin::join(const std::string& method, Urgency urgency, std::uint64_t fingerprint) {
  if (is_alone()) return Turn{.has_unsettled = has_unsettled()};
  Wait wait(*this, urgency, fingerprint);
  while (true) {
    while (auto entry = rank_context_.wait(wait.next())) {
      if (follow(std::move(*entry))) continue;
      // The call log reports both ranks.
      log(checks::CannotFollow{method});
      verify();
      invariant(false, "the call log reports entries that differ");
    }
    if (const std::optional<Turn> turn = wait.leave()) return *turn;
  }
}

void UnevenJoin::join_to_leave(const std::vector<UnevenJoin*>& joins, bool follows) {
  struct Open {
    UnevenJoin& join;
    Wait wait{join, Urgency::leave, 0};
    Future<std::optional<LogEntry>> entry = wait.next();
  };
  const auto alarm = std::make_shared<Alarm>();
  const auto ring = [alarm] { alarm->ring(); };
  std::list<Open> open;
  std::vector<std::vector<Rank>> groups;
  for (UnevenJoin* join : joins) {
    if (join->is_alone()) continue;
    open.push_back({*join});
    open.back().entry.on_ready(ring);
    groups.insert(groups.end(), join->groups_.begin(), join->groups_.end());
  }
  if (open.empty()) return;
  RankContext& rank_context = joins.front()->rank_context_;
  rank_context.submit([groups](Collectives& collectives) { collectives.leave_all_but(groups); });
  while (!open.empty()) {
    const Future<> rung = alarm->set();
    const auto first = std::ranges::find_if(open, [](Open& each) { return each.entry.ready(); });
    if (first == open.end()) {
      rank_context.wait(rung);
      continue;
    }
    if (const std::optional<LogEntry> entry = first->entry.get()) {
      if (!follows || !first->join.follow(*entry)) return;
    } else if (first->wait.leave()) {
      open.erase(first);
      continue;
    }
    (first->entry = first->wait.next()).on_ready(ring);
    open.splice(open.end(), open, first);
  }
}

bool UnevenJoin::follow(LogEntry entry) {
  if (entry.kind != LogEntry::Kind::strategy) return false;
  const LoggedValue value = decode_logged(entry.value);
  const auto* logged = std::get_if<LoggedOp>(&value);
  if (!logged || !engines_.contains(logged->engine)) return false;
  record(std::move(entry));
  engines_.at(logged->engine).apply(logged->op);
  return true;
}

}  // namespace stretto::detail::inline strategies

#include "stretto/strategies/ordering/uneven_join.hpp"

#include <algorithm>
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

}  // namespace

UnevenJoin& UnevenJoin::of(const World& world) {
  RankContext& rank_context = *WorldAccess::rank_context(world);
  const std::vector<Rank>& members = WorldAccess::members(world);
  std::shared_ptr<void>& shared = rank_context.attachment(members);
  if (!shared) shared = std::make_shared<UnevenJoin>(rank_context, members);
  return *static_cast<UnevenJoin*>(shared.get());
}

std::uint64_t UnevenJoin::add_engine(Member engine) {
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

Turn UnevenJoin::join(const std::string& method, Urgency urgency, std::uint64_t fingerprint) {
  const auto follow_or_fail = [&](LogEntry entry) {
    if (follow(std::move(entry))) return true;
    // The call log reports both ranks.
    log(checks::CannotFollow{method});
    verify();
    return false;
  };
  const std::optional<Turn> turn = take_turn(urgency, fingerprint, follow_or_fail);
  invariant(turn.has_value(), "the call log reports entries that differ");
  return turn.value();
}

void UnevenJoin::join_to_leave(bool follows) {
  take_turn(Urgency::leave, 0, [&](LogEntry entry) { return follows && follow(std::move(entry)); });
}

std::optional<Turn> UnevenJoin::take_turn(Urgency urgency, std::uint64_t fingerprint,
                                          const std::function<bool(LogEntry)>& on_entry) {
  const auto has_unsettled = [this] {
    return std::ranges::any_of(engines_, [](auto& each) { return each.second.has_unsettled(); });
  };
  if (is_alone()) return Turn{.has_unsettled = has_unsettled()};
  const std::int64_t place =
      std::ranges::find(members_, rank_context_.runtime().position().rank) - members_.begin();
  const std::int64_t wish = (static_cast<std::int64_t>(urgency) << urgency_shift) |
                            static_cast<std::int64_t>(fingerprint & fingerprint_mask);
  while (true) {
    const JoinRound::Outcome own{0, wish | ((last_place - place) << fingerprint_bits), wish, -wish,
                                 has_unsettled() ? 1 : 0};
    const auto round = std::make_shared<std::optional<JoinRound>>();
    const auto next = [=, members = members_](Collectives& collectives) {
      if (!*round) round->emplace(collectives, members, own, urgency);
      return (*round)->next();
    };
    // What follow() logs is submitted before the next request, so the loop sees the new position.
    while (auto entry = rank_context_.wait(rank_context_.submit(next))) {
      if (!on_entry(std::move(*entry))) return std::nullopt;
    }
    log(checks::Joined{});
    const JoinRound::Outcome all = (*round)->outcome();
    const std::int64_t chosen = all.claim & ~(last_place << fingerprint_bits);
    // Writers that differ all leave, so that the call log can name them.
    if (urgency == Urgency::read ? chosen == wish
                                 : chosen >> urgency_shift == wish >> urgency_shift) {
      return Turn{static_cast<int>(last_place - ((all.claim >> fingerprint_bits) & last_place)),
                  all.wish == -all.negated_wish, all.has_unsettled != 0};
    }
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

#include "stretto/strategies/ordering/uneven_join.hpp"

#include <fmt/format.h>

namespace stretto::detail::inline strategies {
namespace {

// Every rank records this as it leaves a join, so that one that has not yet heard of the
// join's end never follows a peer beyond it.
constexpr std::string_view joined = "went on after all ranks had met";

// One all-reduce, which a rank joins when it runs out of work. So it completes when the last one
// does, and its maximum is the position at which that rank stopped. Loop thread only.
class JoinRound {
 public:
  struct Outcome {
    std::int64_t position;
    std::int64_t has_more_work;
  };

  JoinRound(Collectives& collectives, std::vector<Rank> members, bool has_more_work)
      : call_log_(collectives.call_log()), members_(std::move(members)) {
    const Buffer buffer = Buffer::allocate(sizeof(Outcome));
    buffer.as<Outcome>()[0] = {position(), has_more_work ? 1 : 0};
    result_ = collectives.all_reduce({members_, Lane::uneven_join}, buffer, DType::int64,
                                     Reduction::max, {.label = "waiting for the ranks that work"});
    result_.on_ready([wake = wake_] { Promise<>(*wake).fulfil(); });
  }

  /// What to follow next, or nothing once this rank has caught up with the join.
  Future<std::optional<Entry>> next() {
    const Future<Entry> ahead = call_log_.peek(members_);
    if (!result_.ready()) {
      *wake_ = {};
      ahead.on_ready([wake = *wake_] { wake.fulfil(); });
      co_await wake_->future();
    }
    if (ahead.ready() && ahead.get().what != joined) co_return ahead.get();
    co_await result_;
    if (position() >= outcome().position) co_return std::nullopt;
    co_return co_await ahead;
  }

  Outcome outcome() const { return result_.get().as<Outcome>()[0]; }

 private:
  std::int64_t position() { return static_cast<std::int64_t>(call_log_.position(members_)); }

  CallLog& call_log_;
  const std::vector<Rank> members_;
  Future<Buffer> result_ = make_ready_future(Buffer{});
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

std::uint64_t UnevenJoin::enrol(std::function<void(const Op&)> follow) {
  engines_.emplace(enrolled_, std::move(follow));
  return enrolled_++;
}

void UnevenJoin::record(Entry entry) {
  if (is_alone()) return;
  rank_context_.submit([members = members_, entry = std::move(entry)](Collectives& collectives) {
    collectives.call_log().record(members, entry);
  });
}

void UnevenJoin::announce(const Op& op, std::string what) {
  if (op.engine != 0) what += fmt::format(" in engine {}", op.engine + 1);
  record({std::move(what), wire::encode(op).bytes, rank_context_.runtime().position().rank});
}

void UnevenJoin::announce(std::string what) {
  record({std::move(what), "", rank_context_.runtime().position().rank});
}

void UnevenJoin::verify() {
  if (is_alone()) return;
  rank_context_.wait(rank_context_.submit(
      [](Collectives& collectives) { return collectives.call_log().verified(); }));
}

void UnevenJoin::finish() {
  while (join_and_follow("Engine::finish", false)) {
  }
}

bool UnevenJoin::join_and_follow(const std::string& where, bool has_more_work) {
  if (is_alone()) return has_more_work;
  auto join = std::make_shared<std::optional<JoinRound>>();
  auto next = [=, members = members_](Collectives& collectives) {
    if (!*join) join->emplace(collectives, members, has_more_work);
    return (*join)->next();
  };
  while (auto entry = rank_context_.wait(rank_context_.submit(next)))
    follow(std::move(*entry), where);
  announce(std::string(joined));
  return (*join)->outcome().has_more_work != 0;
}

void UnevenJoin::follow(Entry entry, const std::string& where) {
  if (!entry.replay.empty()) {
    const auto op = wire::decode<Op>({.bytes = entry.replay});
    if (const auto engine = engines_.find(op.engine); engine != engines_.end()) {
      record(std::move(entry));
      return engine->second(op);
    }
  }
  // The peer's program does what this rank's does not. The CallLog reports it, naming both.
  announce(fmt::format("was out of work and waiting in {}", where));
  verify();
  invariant(false, "the Journal reports entries that differ");
}

}  // namespace stretto::detail::inline strategies

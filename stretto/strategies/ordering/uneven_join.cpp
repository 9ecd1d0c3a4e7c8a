#include "stretto/strategies/ordering/uneven_join.hpp"

#include <fmt/format.h>

namespace stretto::detail {
namespace {

// Every rank records this as it leaves a meeting, so that one that has not yet heard of the
// meeting's end never follows a peer beyond it.
constexpr std::string_view met = "went on after all ranks had met";

// One all-reduce, which a rank joins when it runs out of work. So it completes when the last one
// does, and its maximum is the position at which that rank stopped. Loop thread only.
class Meeting {
 public:
  struct Agenda {
    std::int64_t position;
    std::int64_t has_more_work;
  };

  Meeting(Collectives& collectives, std::vector<Rank> members, bool has_more_work)
      : journal_(collectives.journal()), members_(std::move(members)) {
    const Buffer buffer = Buffer::allocate(sizeof(Agenda));
    buffer.as<Agenda>()[0] = {position(), has_more_work ? 1 : 0};
    outcome_ = collectives.all_reduce({members_, Lane::meeting}, buffer, DType::int64,
                                      Reduction::max, {.label = "waiting for the ranks that work"});
    outcome_.on_ready([wake = wake_] { Promise<>(*wake).fulfil(); });
  }

  /// What to follow next, or nothing once this rank has caught up with the meeting.
  Future<std::optional<Entry>> next() {
    const Future<Entry> ahead = journal_.peek(members_);
    if (!outcome_.ready()) {
      *wake_ = {};
      ahead.on_ready([wake = *wake_] { wake.fulfil(); });
      co_await wake_->future();
    }
    if (ahead.ready() && ahead.get().what != met) co_return ahead.get();
    co_await outcome_;
    if (position() >= agenda().position) co_return std::nullopt;
    co_return co_await ahead;
  }

  Agenda agenda() const { return outcome_.get().as<Agenda>()[0]; }

 private:
  std::int64_t position() { return static_cast<std::int64_t>(journal_.position(members_)); }

  Journal& journal_;
  const std::vector<Rank> members_;
  Future<Buffer> outcome_ = make_ready_future(Buffer{});
  std::shared_ptr<Promise<>> wake_ = std::make_shared<Promise<>>();
};

}  // namespace

Lockstep& Lockstep::of(const World& world) {
  Site& site = *WorldAccess::site(world);
  const std::vector<Rank>& members = WorldAccess::members(world);
  std::shared_ptr<void>& shared = site.attachment(members);
  if (!shared) shared = std::make_shared<Lockstep>(site, members);
  return *static_cast<Lockstep*>(shared.get());
}

std::uint64_t Lockstep::enrol(std::function<void(const Move&)> follow) {
  engines_.emplace(enrolled_, std::move(follow));
  return enrolled_++;
}

void Lockstep::record(Entry entry) {
  if (is_alone()) return;
  site_.submit([members = members_, entry = std::move(entry)](Collectives& collectives) {
    collectives.journal().record(members, entry);
  });
}

void Lockstep::announce(const Move& move, std::string what) {
  if (move.engine != 0) what += fmt::format(" in engine {}", move.engine + 1);
  record({std::move(what), wire::encode(move).bytes, site_.node().placement().rank});
}

void Lockstep::announce(std::string what) {
  record({std::move(what), "", site_.node().placement().rank});
}

void Lockstep::verify() {
  if (is_alone()) return;
  site_.wait(
      site_.submit([](Collectives& collectives) { return collectives.journal().verified(); }));
}

void Lockstep::finish() {
  while (hold_meeting("Engine::finish", false)) {
  }
}

bool Lockstep::hold_meeting(const std::string& where, bool has_more_work) {
  if (is_alone()) return has_more_work;
  auto meeting = std::make_shared<std::optional<Meeting>>();
  auto next = [=, members = members_](Collectives& collectives) {
    if (!*meeting) meeting->emplace(collectives, members, has_more_work);
    return (*meeting)->next();
  };
  while (auto entry = site_.wait(site_.submit(next))) follow(std::move(*entry), where);
  announce(std::string(met));
  return (*meeting)->agenda().has_more_work != 0;
}

void Lockstep::follow(Entry entry, const std::string& where) {
  if (!entry.replay.empty()) {
    const auto move = wire::decode<Move>({.bytes = entry.replay});
    if (const auto engine = engines_.find(move.engine); engine != engines_.end()) {
      record(std::move(entry));
      return engine->second(move);
    }
  }
  // The peer's program does what this rank's does not. The Journal reports it, naming both.
  announce(fmt::format("was out of work and waiting in {}", where));
  verify();
  invariant(false, "the Journal reports entries that differ");
}

}  // namespace stretto::detail

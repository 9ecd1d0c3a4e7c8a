// Two actors pass messages back and forth: in one process, or between two ranks of `stretto run`.
#include <string>

#include "bench/native/timing.hpp"
#include "stretto/actors/rank/rank_runtime.hpp"

namespace stretto::detail {
namespace {

constexpr Duration patience = std::chrono::minutes(1);

struct Ball {
  std::int64_t hits_left = 0;
};
/// Answered when each ball has been hit so often, which is an even number of times.
struct Serve {
  int balls = 0;
  std::int64_t hits = 0;
  using Reply = void;
};

class Player : public Actor {
 public:
  using Accepts = Messages<Ball, Serve>;

  explicit Player(ActorRef<Messages<Ball>> other) : other_(std::move(other)) {}

  Future<> handle(Serve serve) {
    in_play_ = serve.balls;
    over_ = {};
    for (int ball = 0; ball < serve.balls; ++ball) other_.send(Ball{serve.hits - 1});
    return over_.future();
  }

  void handle(Ball ball) {
    if (ball.hits_left > 0) {
      other_.send(Ball{ball.hits_left - 1});
    } else if (--in_play_ == 0) {
      over_.fulfil();
    }
  }

 private:
  ActorRef<Messages<Ball>> other_;
  int in_play_ = 0;
  Promise<> over_;
};

void within_a_rank(System& system) {
  const auto first = system.spawn<Player>("first", system.find<Messages<Ball>>(0, "second"));
  system.spawn<Player>("second", system.find<Messages<Ball>>(0, "first"));
  bench::time_volleys([&](int balls) {
    first.request(Serve{balls, bench::local_messages / balls}, patience).get();
  });
}

void between_ranks(System& system) {
  constexpr std::int64_t round_trips = 50'000;
  const auto player =
      system.spawn<Player>("player", system.find<Messages<Ball>>(1 - system.rank(), "player"));
  if (system.rank() != 0) return;
  const auto rally = [&] { player.request(Serve{1, 2 * round_trips}, patience).get(); };
  rally();
  std::printf("round-trip %g\n", 1e6 * bench::seconds_of(rally) / round_trips);
}

}  // namespace
}  // namespace stretto::detail

int main() {
  using namespace stretto::detail;
  RankRuntime node(stretto::DeviceChoice::cpu);
  node.position().size == 1 ? within_a_rank(node.system()) : between_ranks(node.system());
  node.leave();
}

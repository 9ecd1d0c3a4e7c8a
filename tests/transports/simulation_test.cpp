// What is particular to the simulator.
#include "tests/transports/cluster.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(Simulation, TheSeedDecidesTheHistory) {
  const auto history = [](std::uint64_t seed) {
    std::vector<std::pair<Rank, TimePoint>> events;
    Cluster(Network::simulated, 5, {.seed = seed}).run([&](Member& self) -> Future<> {
      for (int round = 0; round < 4; ++round) {
        co_await self.collectives->barrier(self.everyone(), {});
        events.emplace_back(self.rank, self.loop.now());
      }
    });
    return events;
  };
  EXPECT_EQ(history(1), history(1));
  EXPECT_NE(history(1), history(2));
}

TEST(Simulation, TimersRunInVirtualTimeUnlessDropped) {
  Simulation simulation(1, 1);
  std::vector<int> fired;
  const Timer late = simulation.loop(0).call_at(TimePoint(2h), [&] { fired.push_back(2); });
  const Timer early = simulation.loop(0).call_at(TimePoint(1h), [&] { fired.push_back(1); });
  Timer dropped = simulation.loop(0).call_at(TimePoint(1s), [&] { fired.push_back(0); });
  dropped = {};
  simulation.run_for(3h);
  EXPECT_THAT(fired, ElementsAre(1, 2));
  EXPECT_EQ(simulation.now(), TimePoint(3h));
}

TEST(Simulation, WithoutBufferingASendWaitsForItsReceive) {
  Simulation simulation(1, 2, {.buffer_sends = false});
  const Future<> sent = simulation.fabric(0).send(1, 0, pattern(1, 0));
  EXPECT_THAT([&] { simulation.run_until(sent); },
              testing::ThrowsMessage<Error>(HasSubstr("seed 1 is stuck")));
  simulation.fabric(1).receive(0, 0, Buffer::allocate(1));
  EXPECT_NO_THROW(simulation.run_until(sent));
}

class Faults : public testing::Test {
 protected:
  Faults() {
    simulation.fabric(1).attach(&inbox);
    simulation.fabric(0).post(1, {"last words"});
  }

  Inbox inbox;
  Simulation simulation{1, 2};
};

TEST_F(Faults, AKilledRankIsLostAfterItsLastPacket) {
  simulation.kill(0);
  simulation.loop(0).post([] { ADD_FAILURE() << "a dead rank ran"; });
  EXPECT_EQ(simulation.run_until(inbox.lost.future()), 0);
  EXPECT_EQ(inbox.packets.size(), 1);
}

TEST_F(Faults, AFrozenRankCatchesUpWhenThawed) {
  simulation.freeze(1);
  simulation.run_for(1h);
  EXPECT_TRUE(inbox.packets.empty());
  simulation.thaw(1);
  simulation.run_for(1ms);
  EXPECT_EQ(inbox.packets.size(), 1);
}

TEST_F(Faults, ACutLinkIsSilent) {
  simulation.cut(1, 0);
  simulation.run_for(1h);
  EXPECT_TRUE(inbox.packets.empty());
  EXPECT_FALSE(inbox.lost.future().ready());
}

}  // namespace
}  // namespace stretto::detail

#include "tests/runtime/cluster.hpp"

namespace stretto::testing {
namespace {

constexpr std::size_t message_bytes = 1000;
constexpr detail::SystemOptions ten_messages{.mailbox_bytes = 10 * message_bytes,
                                             .send_timeout = 1min};

struct Bulky {
  int number;
  Buffer contents = Buffer::allocate(message_bytes);
};
struct Go {};

class Sink : public Actor {
 public:
  using Accepts = Messages<Bulky>;
  explicit Sink(std::vector<int>& seen) : seen_(seen) {}
  void handle(Bulky message) { seen_.push_back(message.number); }

 private:
  std::vector<int>& seen_;
};

// Sends one message for each Go, and never awaits.
class Source : public Actor {
 public:
  using Accepts = Messages<Go>;
  Source(Rank to, int& sent) : to_(to), sent_(sent) {}
  void handle(Go) { find<Sink>(to_, "sink").send(Bulky{sent_++}); }

 private:
  Rank to_;
  int& sent_;
};

class Mailbox : public ::testing::TestWithParam<Rank> {
 protected:
  Mailbox() {
    const auto source = cluster[0].spawn<Source>("source", GetParam(), sent);
    for (int count = 0; count < 50; ++count) source.send(Go{});
    cluster.simulation.run_for(1s);
  }

  int sent = 0;
  std::vector<int> seen;
  Cluster cluster{2, ten_messages};
};
INSTANTIATE_TEST_SUITE_P(HereAndThere, Mailbox, ::testing::Values(0, 1));

TEST_P(Mailbox, AFullOneHoldsItsSenderAndLosesNothing) {
  EXPECT_THAT(sent, ::testing::AllOf(::testing::Gt(5), ::testing::Le(11)));
  cluster[GetParam()].spawn<Sink>("sink", seen);
  cluster.simulation.run_for(1s);
  EXPECT_EQ(seen.size(), 50);
  EXPECT_TRUE(std::ranges::is_sorted(seen));
}

TEST_P(Mailbox, TheWaitForRoomEnds) {
  EXPECT_THAT(cluster.waiting_for(cluster[0].ended()),
              ThrowsMessage<TimeoutError>(HasSubstr("room in the mailbox of \"sink\"")));
}

TEST_P(Mailbox, AMessageLargerThanTheMailboxPassesAlone) {
  cluster[GetParam()].spawn<Sink>("sink", seen);
  cluster.simulation.run_for(1s);
  const auto sink = cluster[0].find<Sink>(GetParam(), "sink");
  for (const int number : {100, 101}) sink.send(Bulky{number, Buffer::allocate(1 << 20)});
  cluster.simulation.run_for(1s);
  EXPECT_EQ(seen.back(), 101);
}

}  // namespace
}  // namespace stretto::testing

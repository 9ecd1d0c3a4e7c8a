#include <numeric>

#include "tests/runtime/cluster.hpp"

namespace stretto::testing {
namespace {

struct Note {
  int number;
};
struct Notes {
  using Reply = std::vector<int>;
};
struct Echo {
  using Reply = Buffer;
  Buffer buffer;
};
struct Nap {
  using Reply = Rank;
  Duration length;
};
struct Decline {
  using Reply = void;
};
struct Private {
  static constexpr bool local_only = true;
  std::function<void()> call;
};
struct Unknown {};

class Clerk : public Actor {
 public:
  using Accepts = Messages<Note, Notes, Echo, Nap, Decline, Private>;

  void handle(Note note) { notes_.push_back(note.number); }
  std::vector<int> handle(Notes) { return notes_; }
  Buffer handle(Echo echo) { return echo.buffer; }
  Future<Rank> handle(Nap nap) {
    const Rank from = sender();
    co_await sleep(nap.length);
    co_return from;
  }
  void handle(Decline) { throw Refusal("not today"); }
  void handle(Private message) { message.call(); }

 private:
  std::vector<int> notes_;
};

template <class M>
concept Sendable = requires(ActorRef<Clerk> clerk) { clerk.send(M{}); };
static_assert(Sendable<Note> && !Sendable<Unknown>, "a wrong send does not compile");

// The parameter is the rank that the clerk is on. Rank 0 talks to it.
class Addressing : public ::testing::TestWithParam<Rank> {
 protected:
  Cluster cluster{2};
  ActorRef<Clerk> clerk = cluster[0].find<Clerk>(GetParam(), "clerk");
  void hire() { cluster[GetParam()].spawn<Clerk>("clerk"); }
};
INSTANTIATE_TEST_SUITE_P(HereAndThere, Addressing, ::testing::Values(0, 1));

TEST_P(Addressing, MessagesWaitForTheActorAndKeepTheirOrder) {
  std::vector<int> sent(500);
  std::iota(sent.begin(), sent.end(), 0);
  for (const int number : sent) clerk.send(Note{number});
  cluster.simulation.run_for(1s);
  hire();
  EXPECT_EQ(cluster.wait(clerk.request(Notes{}, 1s)), sent);
}

TEST_P(Addressing, BuffersArriveWholeAndAreNotCopiedOnOneRank) {
  hire();
  const Buffer sent = Buffer::allocate(400'000);
  std::iota(sent.as<int>().begin(), sent.as<int>().end(), 7);
  const Buffer back = cluster.wait(clerk.request(Echo{sent}, 1s));
  EXPECT_TRUE(std::ranges::equal(back.as<int>(), sent.as<int>()));
  if (GetParam() == 0) EXPECT_EQ(back.data, sent.data);
}

TEST_P(Addressing, ARequestEndsAtItsDeadline) {
  hire();
  const TimePoint start = cluster.simulation.now();
  EXPECT_THAT(cluster.waiting_for(clerk.request(Nap{1h}, 2s)),
              ThrowsMessage<TimeoutError>(HasSubstr("waited 2 s for a reply from \"clerk\"")));
  EXPECT_NEAR(detail::to_seconds(cluster.simulation.now() - start), 2, 0.01);
}

TEST_P(Addressing, AHandlerThatAwaitsLetsTheNextStart) {
  hire();
  const Future<Rank> slow = clerk.request(Nap{10s}, 1min);
  EXPECT_EQ(cluster.wait(clerk.request(Nap{1s}, 1min)), 0);
  EXPECT_FALSE(slow.ready());
  EXPECT_EQ(cluster.wait(slow), 0);
}

TEST_P(Addressing, ARefusalFailsOnlyItsRequest) {
  hire();
  EXPECT_THAT(cluster.waiting_for(clerk.request(Decline{}, 1s)),
              ThrowsMessage<Refusal>("not today"));
  EXPECT_TRUE(cluster.wait(clerk.request(Notes{}, 1s)).empty());
}

TEST_P(Addressing, AStoppedActorRefusesRequests) {
  hire();
  cluster.wait(cluster[GetParam()].stop("clerk"));
  EXPECT_THAT(cluster.waiting_for(clerk.request(Notes{}, 1h)),
              ThrowsMessage<Refusal>(HasSubstr("has stopped")));
}

TEST_P(Addressing, AMessageThatTheActorDoesNotAcceptIsReported) {
  hire();
  cluster[0].find<Messages<Unknown>>(GetParam(), "clerk").send(Unknown{});
  EXPECT_THAT(cluster.waiting_for(cluster[GetParam()].ended()),
              ThrowsMessage<UsageError>(HasSubstr("a message that it does not accept")));
}

TEST(Messages, LocalOnlyOnesCannotLeaveTheirRank) {
  Cluster cluster(2);
  const Promise<> called;
  cluster[0].spawn<Clerk>("clerk").send(Private{[&] { called.fulfil(); }});
  cluster.wait(called.future());
  EXPECT_THAT([&] { cluster[1].find<Clerk>(0, "clerk").send(Private{}); },
              ThrowsMessage<UsageError>(HasSubstr("Private is local_only")));
}

TEST(Messages, ALostRankFailsItsRequestsAtOnce) {
  Cluster cluster(2);
  cluster[1].spawn<Clerk>("clerk");
  const auto clerk = cluster[0].find<Clerk>(1, "clerk");
  const Future<Rank> open = clerk.request(Nap{1h}, 2h);
  cluster.simulation.run_for(1s);
  cluster.simulation.kill(1);
  EXPECT_THROW(cluster.wait(open), PeerError);
  EXPECT_THROW(cluster.wait(clerk.request(Notes{}, 2h)), PeerError);
}

TEST(Messages, BadAddressesAreRefused) {
  Cluster cluster(2);
  cluster[0].spawn<Clerk>("clerk");
  EXPECT_THROW(cluster[0].spawn<Clerk>("clerk"), UsageError);
  EXPECT_THROW(cluster[0].find<Clerk>(2, "clerk"), UsageError);
  EXPECT_THROW(ActorRef<Clerk>().send(Note{}), UsageError);
}

}  // namespace
}  // namespace stretto::testing

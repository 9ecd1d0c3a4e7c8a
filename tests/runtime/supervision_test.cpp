#include "tests/runtime/cluster.hpp"

namespace stretto::testing {
namespace {

using Log = std::vector<std::string>;

struct Work {
  using Reply = int;
};
struct Crash {
  enum How { handler, timer, task } how = handler;
};
struct Hang {
  using Reply = void;
};

class Worker : public Actor {
 public:
  using Accepts = Messages<Work, Crash, Hang>;
  explicit Worker(Log& log) : log_(log) {}

  int handle(Work) { return ++done_; }
  void handle(Crash crash) {
    if (crash.how == Crash::handler) throw std::runtime_error("boom");
    if (crash.how == Crash::task) return supervise(crash_later());
    timer_ = after(1s, [] { throw std::runtime_error("boom"); });
  }
  Future<> handle(Hang) {
    const std::shared_ptr<void> on_unwind(nullptr, [this](void*) { log_.emplace_back("unwound"); });
    co_await sleep(100h);
  }

 protected:
  Future<> on_stop() override {
    co_await sleep(1s);
    log_.push_back(address().name + " did " + std::to_string(done_));
  }

  Log& log_;

 private:
  Future<> crash_later() {
    co_await sleep(1s);
    throw std::runtime_error("boom");
  }

  int done_ = 0;
  Timer timer_;
};

class Boss : public Worker {
 public:
  Boss(Log& log, int restarts) : Worker(log), restarts_(restarts) {}

 protected:
  void on_start() override { spawn<Worker>("worker", log_); }
  bool on_failure(const Failure& failure) override {
    log_.push_back(failure.actor.name + " failed");
    if (restarts_-- == 0) return false;
    spawn<Worker>("worker", log_);
    return true;
  }
  void on_peer_lost(Rank peer, const std::string& /*reason*/) override {
    log_.push_back("lost " + std::to_string(peer));
  }

 private:
  int restarts_;
};

class Supervision : public ::testing::Test {
 protected:
  Log log;
  Cluster cluster{2};
  ActorRef<Worker> worker = cluster[0].find<Worker>(0, "worker");
};

TEST_F(Supervision, ARestartedActorStartsAfreshOnTheSameMailbox) {
  cluster[0].spawn<Boss>("boss", log, 1);
  EXPECT_EQ(cluster.wait(worker.request(Work{}, 1s)), 1);
  worker.send(Crash{});
  EXPECT_EQ(cluster.wait(worker.request(Work{}, 1s)), 1);
  EXPECT_THAT(log, ElementsAre("worker failed"));
  EXPECT_FALSE(cluster[0].ended().ready());
}

TEST_F(Supervision, TheReportNamesTheActorThatFailedFirst) {
  for (const auto how : {Crash::handler, Crash::timer, Crash::task}) {
    Cluster own(1);
    own[0].spawn<Boss>("boss", log, 0);
    own[0].find<Worker>(0, "worker").send(Crash{how});
    EXPECT_THAT(own.waiting_for(own[0].ended()),
                ThrowsMessage<Error>("actor \"worker\" failed: boom"));
  }
}

TEST_F(Supervision, AFailureEndsEveryWaitWithTheFirstCause) {
  cluster[0].spawn<Worker>("worker", log);
  const Future<> local = worker.request(Hang{}, 200h);
  const Future<> remote = cluster[0].find<Worker>(1, "absent").request(Hang{}, 200h);
  cluster[0].fail(std::make_exception_ptr(Error("first")));
  cluster[0].fail(std::make_exception_ptr(Error("second")));
  EXPECT_THAT(cluster.waiting_for(local), ThrowsMessage<Error>("first"));
  EXPECT_THAT(cluster.waiting_for(remote), ThrowsMessage<Error>("first"));
  EXPECT_THAT([&] { worker.send(Work{}); }, ThrowsMessage<Error>("first"));
  EXPECT_THAT(log, ElementsAre("unwound"));
}

TEST_F(Supervision, ShutdownDrainsMailboxesAndStopsTheNewestAndChildrenFirst) {
  cluster[0].spawn<Boss>("boss", log, 0);
  const auto newest = cluster[0].spawn<Worker>("newest", log);
  for (int count = 0; count < 3; ++count) worker.send(Work{});
  newest.send(Work{});
  cluster.wait(detail::shut_down(cluster[0], 1min));
  EXPECT_THAT(log, ElementsAre("newest did 1", "worker did 3", "boss did 0"));
}

TEST_F(Supervision, ShutdownHasADeadline) {
  cluster[0].spawn<Worker>("worker", log);
  EXPECT_THAT(cluster.waiting_for(detail::shut_down(cluster[0], 500ms)),
              ThrowsMessage<TimeoutError>(HasSubstr("waited 0.5 s for \"worker\" to stop")));
}

TEST_F(Supervision, ShutdownReportsMessagesThatNoActorTook) {
  cluster[1].find<Worker>(0, "wroker").send(Work{});
  cluster.simulation.run_for(1s);
  EXPECT_THAT(cluster.waiting_for(detail::shut_down(cluster[0], 1min)),
              ThrowsMessage<UsageError>(HasSubstr("\"wroker\", which rank 0 never spawned")));
}

TEST_F(Supervision, ActorsHearOfALostRank) {
  cluster[0].spawn<Boss>("boss", log, 0);
  cluster.wait(cluster[1].find<Worker>(0, "worker").request(Work{}, 1s));
  cluster.simulation.kill(1);
  cluster.simulation.run_for(1s);
  EXPECT_THAT(log, ElementsAre("lost 1"));
}

}  // namespace
}  // namespace stretto::testing

#include "stretto/runtime/loop/asio_loop.hpp"

#include <thread>

#include "stretto/runtime/loop/inline_progress.hpp"
#include "tests/runtime/cluster.hpp"

namespace stretto::testing {
namespace {

struct Count {
  int thread;
  int number;
};
struct Total {
  using Reply = int;
};
struct Compute {
  using Reply = bool;
};
struct Race {
  using Reply = int;
};

class Tally : public Actor {
 public:
  using Accepts = Messages<Count, Total, Compute, Race>;

  void handle(Count count) {
    EXPECT_EQ(count.number, next_[count.thread]++);
    ++total_;
  }
  int handle(Total) { return total_; }
  Future<bool> handle(Compute) {
    const auto worker = co_await offload([] { return std::this_thread::get_id(); });
    co_return worker != std::this_thread::get_id();
  }
  // Both timers are due at once, and each drops the other.
  Future<int> handle(Race) {
    int fired = 0;
    std::array<Timer, 2> timers;
    for (Timer& timer : timers) {
      timer = after(0s, [&] {
        ++fired;
        timers = {};
      });
    }
    co_await sleep(1ms);
    co_return fired;
  }

 private:
  std::map<int, int> next_;
  int total_ = 0;
};

class RealLoop : public ::testing::Test {
 protected:
  RealLoop() { loop.start("test"); }
  ~RealLoop() override { loop.stop(); }

  detail::AsioLoop loop;
  System system{loop, nullptr, 0, 1, {.mailbox_bytes = 4096}};
};

TEST_F(RealLoop, ThreadsBlockOnAFullMailboxAndKeepTheirOrder) {
  const auto tally = system.spawn<Tally>("tally");
  {
    std::vector<std::jthread> threads(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (int number = 0; number < 2000; ++number)
          EXPECT_TRUE(tally.send(Count{thread, number}).ready());
      });
    }
  }
  EXPECT_EQ(tally.request(Total{}, 1min).get(), 8000);
  detail::shut_down(system, 1min).get();
}

TEST_F(RealLoop, AFailureFreesABlockedSender) {
  const auto absent = system.find<Tally>(0, "absent");
  const Promise<> started;
  std::jthread sender([&] {
    started.fulfil();
    auto flood = [&] {
      for (int number = 0; number < 1000; ++number) absent.send(Count{});
    };
    EXPECT_THAT(flood, ThrowsMessage<Error>("cause"));
  });
  started.future().get();
  system.fail(std::make_exception_ptr(Error("cause")));
}

TEST_F(RealLoop, LongWorkRunsOnAnotherThread) {
  EXPECT_TRUE(system.spawn<Tally>("tally").request(Compute{}, 1min).get());
}

struct StopFromAWorker {
  using Reply = void;
};

class Careless : public Actor {
 public:
  using Accepts = Messages<StopFromAWorker>;

  Future<> handle(StopFromAWorker) {
    return offload([this] { stop(); });
  }
};

constexpr const char* wrong_thread = "only the thread that runs a loop touches its state";

TEST(LoopOwnershipDeathTest, AnActorsStateAbortsOnAnotherThread) {
  const auto misuse = [] {
    detail::AsioLoop loop;
    System system(loop, nullptr, 0, 1);
    loop.start("test");
    system.spawn<Careless>("careless").request(StopFromAWorker{}, 1min).get();
    loop.stop();
  };
  EXPECT_DEATH(misuse(), std::string("actor_cell.cpp.*") + wrong_thread);
}

TEST(LoopOwnershipDeathTest, AnyThreadOwnsTheStateOfALoopThatDoesNotRun) {
  detail::AsioLoop loop;
  loop.assert_on_loop();
  EXPECT_DEATH((loop.start("test"), loop.assert_on_loop()), wrong_thread);
  loop.start("test");
  loop.stop();
  loop.assert_on_loop();
}

TEST_F(RealLoop, ADroppedTimerNeverFiresEvenIfDue) {
  EXPECT_EQ(system.spawn<Tally>("tally").request(Race{}, 1min).get(), 1);
}

TEST_F(RealLoop, AWaitingThreadRunsTheLoopOnlyIfThatIsAllowed) {
  const detail::Scope scope(loop);
  const auto runs_here = [&] {
    const detail::InlineProgress inline_progress(loop);
    return scope.submit([] { return std::this_thread::get_id(); }).get() ==
           std::this_thread::get_id();
  };
  EXPECT_FALSE(runs_here());
  loop.allow_inline_progress(true);
  // The loop's own thread may take the work for as long as it is still awake.
  while (!runs_here()) std::this_thread::sleep_for(1ms);
  loop.allow_inline_progress(false);
  EXPECT_FALSE(runs_here());
  loop.stop();
}

TEST_F(RealLoop, InlineRunsNeverOverlapAndLeaveNoWorkBehind) {
  loop.allow_inline_progress(true);
  const auto tally = system.spawn<Tally>("tally");
  {
    std::vector<std::jthread> threads(3);
    for (int thread = 0; thread < 3; ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (int number = 0; number < 1000; ++number) {
          const detail::InlineProgress inline_progress(loop);
          tally.send(Count{thread, number});
          if (number % 3 == 0) EXPECT_GT(tally.request(Total{}, 1min).get(), number);
          // It takes longer than a thread runs an idle loop inline.
          if (number % 100 == 0) EXPECT_EQ(tally.request(Race{}, 1min).get(), 1);
        }
      });
    }
  }
  EXPECT_EQ(tally.request(Total{}, 1min).get(), 3000);
  const Promise<> run;
  {
    const detail::InlineProgress inline_progress(loop);
    loop.post([run] { run.fulfil(); });
  }
  run.future().get();
}

}  // namespace
}  // namespace stretto::testing

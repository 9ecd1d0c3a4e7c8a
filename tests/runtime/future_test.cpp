#include "tests/runtime/cluster.hpp"

namespace stretto::testing {
namespace {

TEST(Future, OnlyTheFirstOutcomeCounts) {
  const Promise<int> promise;
  promise.fulfil(1);
  promise.fail(std::make_exception_ptr(Error("late")));
  EXPECT_EQ(promise.future().then([](int value) { return value + 1; }).get(), 2);
}

TEST(Future, ADroppedPromiseLeavesNoWaiterBehind) {
  const Future<int> future = Promise<int>().future();
  EXPECT_THROW(future.get(), Error);
}

TEST(Future, WhenAllWaitsForAllOrTheFirstError) {
  const Promise<> first;
  const Promise<> second;
  const Promise<> third;
  const Future<> both = when_all({first.future(), second.future()});
  const Future<> failing = when_all({second.future(), third.future()});
  first.fulfil();
  third.fail(std::make_exception_ptr(Error("third")));
  EXPECT_FALSE(both.ready());
  EXPECT_THROW(failing.get(), Error);
  second.fulfil();
  EXPECT_TRUE(both.ready());
}

TEST(Scope, CancellingFailsItsCoroutinesAndLaterWork) {
  detail::Simulation simulation(1, 1);
  detail::Scope scope(simulation.loop(0));
  const Future<> sleeping = scope.submit([&] { return scope.sleep(1h); });
  simulation.run_for(1s);
  scope.cancel(std::make_exception_ptr(Error("cause")));
  EXPECT_THAT([&] { sleeping.get(); }, ThrowsMessage<Error>("cause"));
  EXPECT_THAT([&] { scope.submit([] {}).get(); }, ThrowsMessage<Error>("cause"));
}

TEST(Scope, BlockingTheLoopIsAnErrorAndNoDeadlock) {
  detail::Simulation simulation(1, 1);
  const detail::Scope scope(simulation.loop(0));
  const Promise<> never;
  EXPECT_THROW(simulation.run_until(scope.submit([&] { never.future().get(); })), UsageError);
}

}  // namespace
}  // namespace stretto::testing

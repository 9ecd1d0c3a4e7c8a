// Runs your trainer under faults from a GoogleTest test. Link stretto::testing.
//
//   TEST(Trainer, SurvivesAKill) {
//     const auto report = stretto::testing::launch(
//         {.ranks = 2, .faults = {"kill:rank=1,step=7"}, .max_restarts = 1}, train);
//     EXPECT_EQ(report.status, 0) << report.output;
//   }
//
// Call these from the test's own thread. A fault that never fires fails the test.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "stretto/runtime/device.hpp"
#include "stretto/runtime/system.hpp"

namespace stretto {
class World;
}

namespace stretto::testing {

/// Each field is as the flag of `stretto run` is.
struct Job {
  int ranks = 2;
  /// The ranks are divided among this many hosts: localhost, or else host0, host1 and so on. Each
  /// is an agent on this machine, so that it can be lost or cut off.
  int hosts = 1;
  std::vector<std::string> faults = {};
  int max_restarts = 0;
  /// 0 is all of them.
  int min_ranks = 0;
  Duration heartbeat_timeout = std::chrono::seconds(10);
  /// For the World that a function gets.
  DeviceChoice device = DeviceChoice::cpu;
  /// Further words for `stretto run`. A simulation takes none.
  std::vector<std::string> flags = {};
  std::vector<Rank> independent = {};
  Duration stall_timeout = std::chrono::minutes(10);
};

struct Report {
  /// The exit status of `stretto run`.
  int status = 0;
  /// Of the first failure, even if the job recovered. Empty if there was none.
  std::string cause;
  int restarts = 0;
  /// Those that fired, in that order.
  std::vector<std::string> faults;
  /// All that the launcher and the ranks printed.
  std::string output;
  /// Of independent ranks, which `restarts` leaves out.
  int restarts_alone = 0;
};

/// Runs a program, given with its arguments, as the job's ranks.
Report launch(const Job& job, const std::vector<std::string>& command);

/// Runs `body` on each rank, where a failed expectation fails this test. Each rank is this program,
/// which runs this test again up to this call, so what comes before it must be repeatable. There,
/// earlier calls of launch() start nothing and return what they did here.
Report launch(const Job& job, const std::function<void(World&)>& body);

/// A folder that starts empty, is the same in the test and its ranks, and goes when the test ends.
std::filesystem::path folder();

/// Calls `body` with the seeds from 0 to `count` - 1, until one fails the test. A failure names its
/// seed. With STRETTO_SEED set, only that seed is run.
void for_each_seed(std::uint64_t count, const std::function<void(std::uint64_t seed)>& body);

/// What a rank has in place of a World, if it is a coroutine among its own actors.
class SimulatedRank {
 public:
  virtual ~SimulatedRank() = default;

  virtual Rank rank() const = 0;
  virtual int size() const = 0;
  virtual int restarts() const = 0;
  virtual System& actors() = 0;
  /// Fires the faults of that step.
  virtual Future<> step(std::int64_t number) = 0;
  /// In simulated time.
  virtual Future<> sleep(Duration delay) = 0;
};

/// Runs `body` as each rank, with its engines, actors and checkpointer, under the real coordinator
/// and agents. All are in this process, and take turns in simulated time, so the same seed gives
/// the same history. A rank may wait only through Stretto. One that is killed is unwound by an
/// Error.
Report simulate(const Job& job, std::uint64_t seed, const std::function<void(World&)>& body);
/// The same, for a coroutine. A rank's actors live until every rank's `body` has returned.
Report simulate(const Job& job, std::uint64_t seed,
                const std::function<Future<>(SimulatedRank&)>& body);

/// For a rank's own thread, in a real job or a simulated one.
void sleep_for(Duration delay);

}  // namespace stretto::testing

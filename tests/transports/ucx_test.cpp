// What is particular to UCX.
#include <csignal>
#include <filesystem>

#include <sys/socket.h>

#include "stretto/transports/ucx/ucx_fabric.hpp"
#include "tests/transports/cluster.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;
using testing::AnyOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

int listening_ports() {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    const auto option = [number = std::stoi(file.path().filename())](int name) {
      int value = 0;
      socklen_t bytes = sizeof value;
      return getsockopt(number, SOL_SOCKET, name, &value, &bytes) == 0 ? value : 0;
    };
    count += option(SO_ACCEPTCONN) != 0 && option(SO_DOMAIN) != AF_UNIX ? 1 : 0;
  }
  return count;
}

TEST(Ucx, RanksOnOneHostUseSharedMemoryAndOpenNoPort) {
  Cluster cluster(Network::shared_memory, 2);
  cluster.run([](Member& self) -> Future<> {
    co_await self.collectives->barrier(self.everyone(), {});
    const auto names = co_await ucx_transports_to(*self.fabric, 1 - self.rank);
    EXPECT_THAT(names, Contains(AnyOf("sysv", "posix")));
    EXPECT_THAT(names, Not(Contains("tcp")));
  });
  EXPECT_EQ(listening_ports(), 0);
}

TEST(Ucx, TheUsersVariableForcesTcp) {
  Cluster cluster(Network::tcp, 2);
  cluster.run([](Member& self) -> Future<> {
    co_await self.collectives->barrier(self.everyone(), {});
    EXPECT_THAT(co_await ucx_transports_to(*self.fabric, 1 - self.rank), ElementsAre("tcp"));
  });
  EXPECT_EQ(listening_ports(), 2);
}

TEST(Ucx, LeavesSignalsAlone) {
  const Cluster cluster(Network::shared_memory, 1);
  for (const int signal : {SIGHUP, SIGILL}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    EXPECT_THAT(action.sa_handler, AnyOf(SIG_DFL, SIG_IGN));
  }
}

TEST(Ucx, AnIdleRankUsesUnderOnePercentOfACore) {
  const auto thread_time = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
  };
  Cluster(Network::shared_memory, 2).run([&](Member& self) -> Future<> {
    co_await self.collectives->barrier(self.everyone(), {});
    self.fabric->receive(1 - self.rank, 1, Buffer::allocate(8));
    const Duration before = thread_time();
    co_await self.scope.sleep(2s);
    EXPECT_LT(thread_time() - before, 20ms);
  });
}

TEST(Ucx, APeerWithoutAnAddressIsLost) {
  struct Empty : Directory {
    void publish(std::string /*address*/) override {}
    Future<std::string> lookup(Rank /*rank*/) override {
      const Promise<std::string> address;
      address.fail(std::make_exception_ptr(TimeoutError("it never joined")));
      return address.future();
    }
  } directory;
  AsioLoop loop;
  const auto fabric = make_ucx_fabric(loop, directory, {.rank = 0, .size = 2});
  const Future<> received = fabric->receive(1, 0, {});
  received.on_ready([&] { loop.stop(); });
  loop.run();
  EXPECT_THAT([&] { received.get(); },
              testing::ThrowsMessage<PeerError>(HasSubstr("lost rank 1: it never joined")));
}

}  // namespace
}  // namespace stretto::detail

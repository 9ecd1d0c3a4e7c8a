// What is particular to UCX.
#include <csignal>
#include <filesystem>

#include <sys/socket.h>

#include "stretto/transports/ucx/message_key.hpp"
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

// What a rank publishes.
struct Contact {
  std::string address;
  std::optional<Secret> key;
};

struct OneEntry : Directory {
  void publish(std::string address) override { own = std::move(address); }
  Future<std::string> lookup(Rank /*rank*/) override { return make_ready_future(other); }

  std::string own;
  std::string other;
};

TEST(Ucx, WhoeverHasARanksAddressButNotItsKeyDeliversNothing) {
  setenv("UCX_TLS", "tcp", 1);  // NOLINT(concurrency-mt-unsafe): no other thread runs yet.
  // Rank 0, and three that call themselves rank 1: with no key, with another, and with the right.
  std::array<OneEntry, 4> directories;
  std::array<AsioLoop, 4> loops;
  Inbox inbox;
  std::deque<Member> members;
  for (int index = 0; index < 4; ++index) {
    Member& member = members.emplace_back(loops.at(index), std::min(index, 1), 2);
    member.own_fabric = make_ucx_fabric(loops.at(index), directories.at(index), {member.rank, 2});
  }
  members[0].own_fabric->attach(&inbox);
  const auto real = wire::decode<Contact>({.bytes = directories[0].own});
  directories[1].other = wire::encode(Contact{real.address}).bytes;
  directories[2].other = wire::encode(Contact{real.address, make_secret()}).bytes;
  directories[3].other = directories[0].own;
  for (AsioLoop& loop : loops) loop.start("test-rank");
  for (int index = 1; index < 4; ++index) {
    Fabric& fabric = *members[index].own_fabric;
    members[index]
        .scope
        .submit([&] {
          fabric.post(0, {std::to_string(index)});
          fabric.post(0, {std::to_string(index), {pattern(3'000'000, index)}});
          return fabric.flush();
        })
        .get();
  }
  members[0].scope.submit([&] { return inbox.holds(2); }).get();
  for (AsioLoop& loop : loops) loop.stop();
  ASSERT_EQ(inbox.packets.size(), 2);
  for (const auto& [from, packet] : inbox.packets) EXPECT_EQ(packet.bytes, "3");
  EXPECT_TRUE(same_bytes(inbox.packets[1].second.buffers.at(0), pattern(3'000'000, 3)));
}

TEST(MessageKey, HidesATextAndNoticesEveryChange) {
  const Secret secret = make_secret();
  MessageKey sender(secret);
  MessageKey receiver(secret);
  const PartHeader header{7, 1, 2};
  std::string sealed = "a message";
  sender.encrypt(header, sealed);
  const Mac mac = sender.sign(header, 9);
  EXPECT_THAT(sealed, Not(HasSubstr("message")));
  const auto opens = [&](const PartHeader& claimed, std::string text) {
    return receiver.decrypt(claimed, text);
  };
  for (std::size_t at = 0; at < sealed.size(); ++at) {
    std::string changed = sealed;
    changed[at] ^= 1;
    EXPECT_FALSE(opens(header, changed)) << at;
    EXPECT_FALSE(opens(header, sealed.substr(0, at))) << at;
  }
  for (const PartHeader other : {PartHeader{8, 1, 2}, PartHeader{7, 0, 2}, PartHeader{7, 1, 0}}) {
    EXPECT_FALSE(opens(other, sealed));
    EXPECT_FALSE(receiver.verify(other, 9, mac));
  }
  EXPECT_FALSE(receiver.verify(header, 10, mac));
  EXPECT_TRUE(receiver.verify(header, 9, mac));
  EXPECT_TRUE(receiver.decrypt(header, sealed));
  EXPECT_EQ(sealed, "a message");
}

}  // namespace
}  // namespace stretto::detail

#include "stretto/transports/tcp/star.hpp"

#include <array>
#include <thread>

#include <fcntl.h>
#include <gmock/gmock.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "stretto/runtime/scope.hpp"
#include "stretto/transports/tcp/find_hub.hpp"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

struct Arrival {
  Rank from = 0;
  Packet packet;
  /// Set instead of the packet if the peer was lost.
  std::string loss;
};

// A transport with a record of what arrives, which the test's thread can wait on.
class End : public Transport::Receiver {
 public:
  explicit End(const std::function<std::unique_ptr<Transport>(AsioLoop&)>& make)
      : transport_(make(loop_)) {
    transport_->attach(this);
    loop_.start("end");
  }
  ~End() override { loop_.stop(); }

  void post(Rank to, Packet packet) {
    scope_.post([=, this] { transport_->post(to, packet); });
  }
  void flush() {
    scope_.submit([this] { return transport_->flush(); }).get();
  }
  Arrival next() {
    return scope_.submit([this] { return arrivals_[taken_++].future(); }).get();
  }

 private:
  void receive(Rank from, Packet packet) override {
    arrivals_[arrived_++].fulfil({from, std::move(packet)});
  }
  void lose(Rank peer, const std::string& reason) override {
    arrivals_[arrived_++].fulfil({peer, {}, reason});
  }

  AsioLoop loop_;
  std::unique_ptr<Transport> transport_;
  std::map<int, Promise<Arrival>> arrivals_;
  int arrived_ = 0;
  int taken_ = 0;
  Scope scope_{loop_};
};

Descriptor connect_to(const Endpoint& on_loopback) {
  Descriptor caller(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket");
  const sockaddr_in place{AF_INET, htons(on_loopback.port), {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(connect(caller.number(), reinterpret_cast<const sockaddr*>(&place), sizeof place), 0);
  return caller;
}

// The network between one caller and the hub. It ends when either of them hangs up.
class Relay {
 public:
  /// It flips a bit in the caller's byte of that number.
  explicit Relay(const Star& real, std::size_t damaged_byte = std::string::npos)
      : star(real), thread_([=, this] { run(real.hub, damaged_byte); }) {
    star.hub.port = port_of(listener_.number());
  }
  /// What the caller sent, and what the hub did.
  std::array<std::string, 2> recording() {
    thread_.join();
    return seen_;
  }

  Star star;

 private:
  void run(const Endpoint& hub, std::size_t damaged_byte) {
    constexpr int patience_ms = 120'000;
    pollfd call{.fd = listener_.number(), .events = POLLIN};
    poll(&call, 1, patience_ms);
    const Descriptor caller(accept(listener_.number(), nullptr, nullptr));
    const Descriptor callee = connect_to(hub);
    std::array<pollfd, 2> ends{{{caller.number(), POLLIN}, {callee.number(), POLLIN}}};
    std::array<char, 4096> piece{};
    while (poll(ends.data(), ends.size(), patience_ms) > 0) {
      const std::size_t from = ends[0].revents != 0 ? 0 : 1;
      const ssize_t got = read(ends[from].fd, piece.data(), piece.size());
      if (got <= 0) return;
      const std::size_t offset = damaged_byte - seen_[from].size();
      if (from == 0 && std::cmp_less(offset, got)) piece[offset] ^= 1;
      seen_[from].append(piece.data(), got);
      send(ends[1 - from].fd, piece.data(), got, MSG_NOSIGNAL);
    }
  }

  Descriptor listener_ = listen_on({loopback_address});
  std::array<std::string, 2> seen_;
  std::jthread thread_;
};

class StarTest : public testing::Test {
 protected:
  void open_hub(const std::optional<MissingSecretReport>& missing_secret_report = {}) {
    hub.emplace([&](AsioLoop& loop) {
      return make_hub(loop, star, std::move(listener), missing_secret_report);
    });
  }
  static End spoke(const Star& star, Rank node) {
    return End([&](AsioLoop& loop) { return make_spoke(loop, star, node); });
  }
  static std::string refusal(const Star& star, Rank node) {
    End caller = spoke(star, node);
    caller.post(hub_node, {"let me in"});
    return caller.next().loss;
  }
  // Also shows that nothing else has reached the hub.
  void expect_node_gets_in(Rank node) {
    End member = spoke(star, node);
    member.post(hub_node, {"hello"});
    const Arrival arrival = hub->next();
    EXPECT_EQ(arrival.from, node);
    EXPECT_EQ(arrival.packet.bytes, "hello");
  }
  // Returns once the hub has hung up.
  void say_to_hub(const std::string& bytes) const {
    const Descriptor stranger = connect_to(star.hub);
    pollfd ready{.fd = stranger.number(), .events = POLLOUT};
    poll(&ready, 1, -1);
    send(stranger.number(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    ready.events = POLLRDHUP;
    poll(&ready, 1, -1);
  }

  Descriptor listener = listen_on({loopback_address});
  Star star{{loopback_address, port_of(listener.number())}, make_secret(), 3, 10min};
  std::optional<End> hub;
};

TEST_F(StarTest, CarriesPacketsOfAnySizeInOrderBothWays) {
  open_hub();
  const std::array<std::size_t, 5> sizes{0, 1, 5'000'000, 70'000, 3};
  for (const std::size_t size : sizes) hub->post(1, {std::string(size, 'h')});  // Before it calls.
  End member = spoke(star, 1);
  for (const std::size_t size : sizes) member.post(hub_node, {std::string(size, 's')});
  for (const std::size_t size : sizes) {
    EXPECT_TRUE(member.next().packet.bytes == std::string(size, 'h')) << size;
    EXPECT_TRUE(hub->next().packet.bytes == std::string(size, 's')) << size;
  }
}

TEST_F(StarTest, AProgramThatStartsInheritsNoSocket) {
  const auto count_inheritable = [] {
    int count = 0;
    for (int number = 0; number < 1024; ++number) count += fcntl(number, F_GETFD) == 0 ? 1 : 0;
    return count;
  };
  EXPECT_EQ(fcntl(listener.number(), F_GETFD), FD_CLOEXEC);
  const int before = count_inheritable();
  open_hub();
  End member = spoke(star, 1);
  member.post(hub_node, {"hello"});
  hub->next();
  EXPECT_EQ(count_inheritable(), before);
}

TEST_F(StarTest, CarriesBuffers) {
  open_hub();
  End member = spoke(star, 2);
  const std::array values{1, 2, 3};
  member.post(hub_node, {"head", {Buffer::copy_of(std::as_bytes(std::span(values))), Buffer{}}});
  const Packet packet = hub->next().packet;
  ASSERT_EQ(packet.buffers.size(), 2);
  EXPECT_THAT(packet.buffers[0].as<int>(), testing::ElementsAre(1, 2, 3));
  EXPECT_EQ(packet.buffers[1].bytes, 0);
}

TEST_F(StarTest, ALossComesAfterAllThatWasFlushed) {
  open_hub();
  {
    End member = spoke(star, 1);
    member.post(hub_node, {std::string(8'000'000, 'x')});
    member.flush();
  }
  EXPECT_EQ(hub->next().packet.bytes.size(), 8'000'000);
  EXPECT_EQ(hub->next().loss, "the connection closed");
}

TEST_F(StarTest, AWrongSecretIsRefusedAndTakesNoPlace) {
  open_hub();
  Star other_job = star;
  other_job.secret = make_secret();
  EXPECT_EQ(refusal(other_job, 1), "it does not hold this job's secret");
  expect_node_gets_in(1);
}

TEST_F(StarTest, TheNetworkSeesNoMessageAndARecordingOpensNoOtherHub) {
  open_hub();
  Relay relay(star);
  {
    End member = spoke(relay.star, 1);
    member.post(hub_node, {"the loss is falling"});
    EXPECT_EQ(hub->next().packet.bytes, "the loss is falling");
    hub->post(1, {"HF_TOKEN=open sesame"});
    EXPECT_EQ(member.next().packet.bytes, "HF_TOKEN=open sesame");
  }
  const auto [said, answered] = relay.recording();
  EXPECT_THAT(said,
              testing::AllOf(testing::StartsWith("\x16\3"), testing::Not(HasSubstr("falling"))));
  EXPECT_THAT(answered, testing::Not(HasSubstr("sesame")));

  listener = listen_on({loopback_address});
  star.hub.port = port_of(listener.number());
  open_hub();
  say_to_hub(said);
  expect_node_gets_in(1);
}

TEST_F(StarTest, AnAlteredMessageIsNotDelivered) {
  open_hub();
  const Relay relay(star, 10'000);
  End member = spoke(relay.star, 1);
  member.post(hub_node, {std::string(12'000, 'x')});
  EXPECT_EQ(hub->next().loss, "a message was altered on the way");
}

TEST_F(StarTest, AMissingSecretReportLetsNobodyInAndGivesUpOnlyANodeThatStaysAway) {
  Star outside = star;
  outside.secret = derive_secret("the job's name");
  open_hub(MissingSecretReport{outside.secret, 10ms, "it has no key"});
  End member = spoke(star, 1);
  member.post(hub_node, {"hello"});
  EXPECT_EQ(hub->next().packet.bytes, "hello");
  EXPECT_EQ(find_hub(outside, {loopback_address}, 1), loopback_address);
  EXPECT_THAT(refusal(outside, 2), HasSubstr("taken"));
  const Arrival arrival = hub->next();
  EXPECT_EQ(arrival.from, 2);
  EXPECT_EQ(arrival.loss, "it has no key");
}

TEST_F(StarTest, EachPlaceIsTakenOnce) {
  open_hub();
  expect_node_gets_in(1);
  EXPECT_EQ(hub->next().loss, "the connection closed");
  for (const Rank node : {1, hub_node, -1, star.nodes}) {
    EXPECT_THAT(refusal(star, node), HasSubstr("taken")) << node;
  }
  expect_node_gets_in(2);
}

TEST_F(StarTest, GarbageChangesNothing) {
  open_hub();
  say_to_hub("GET / HTTP/1.1\r\n\r\n");
  say_to_hub(std::string(5, '\xff'));
  say_to_hub(std::string(5, '\0'));
  say_to_hub(std::string("\x16\3\1\0\x44\1\0\0\x40", 9) + std::string(64, 'x'));  // A ClientHello.
  expect_node_gets_in(1);
}

TEST_F(StarTest, SilentCallersCannotCrowdOutANode) {
  open_hub();
  std::vector<Descriptor> crowd(100);
  for (Descriptor& caller : crowd) caller = connect_to(star.hub);
  pollfd oldest{.fd = crowd.front().number(), .events = POLLRDHUP};
  EXPECT_EQ(poll(&oldest, 1, -1), 1);
  expect_node_gets_in(1);
}

TEST_F(StarTest, AHandshakeHasADeadline) {
  star.handshake_timeout = 20ms;
  EXPECT_EQ(refusal(star, 1), "no answer in 0.02 s");
  open_hub();
  say_to_hub("");
}

TEST_F(StarTest, APacketOverTheLimitLosesTheConnection) {
  open_hub();
  End member = spoke(star, 1);
  member.post(hub_node, {std::string(max_frame_bytes, 'x')});
  EXPECT_THAT(member.next().loss, HasSubstr("over the limit"));
  EXPECT_EQ(hub->next().loss, "the connection closed");
}

TEST_F(StarTest, ASpokeSaysWhyItCannotConnect) {
  // Bound, so that the port stays this test's, but not listening.
  const Descriptor deaf(socket(AF_INET, SOCK_STREAM, 0), "open a socket");
  const sockaddr_in place{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  ASSERT_EQ(bind(deaf.number(), reinterpret_cast<const sockaddr*>(&place), sizeof place), 0);
  star.hub.port = port_of(deaf.number());
  End member = spoke(star, 1);
  member.post(hub_node, {"hello"});
  EXPECT_THAT(member.next().loss, HasSubstr("refused"));
  member.flush();
}

}  // namespace
}  // namespace stretto::detail

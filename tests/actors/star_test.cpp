#include "stretto/transports/tcp/star.hpp"

#include <array>

#include <gmock/gmock.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "stretto/runtime/scope.hpp"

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

class StarTest : public testing::Test {
 protected:
  void open_hub() {
    hub.emplace([&](AsioLoop& loop) { return make_hub(loop, star, std::move(listener)); });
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
  EXPECT_EQ(refusal(other_job, 1), "the connection closed");
  expect_node_gets_in(1);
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
  say_to_hub(std::string(4, '\xff'));
  say_to_hub(std::string(4, '\0'));
  say_to_hub(std::string("\x44\0\0\0\1\0\0\0", 8) + std::string(64, 'x'));  // Well formed.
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

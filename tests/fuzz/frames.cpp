// Bytes from a socket, through framing, the router and a message's decoding, to an actor.
#include <sys/socket.h>

#include "stretto/runtime/scope.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/runtime/transport.hpp"
#include "stretto/transports/tcp/connection.hpp"
#include "tests/fuzz/targets.hpp"

namespace stretto::detail {
namespace {

constexpr std::size_t most_bytes = 1 << 16;

struct Mixed {
  using Reply = std::string;
  bool flag = true;
  std::map<std::string, std::vector<std::optional<std::int32_t>>> table{{"key", {1, {}}}};
  std::vector<std::variant<double, std::string, Duration>> list{0.5, "text", Duration(3)};
};

class Listener : public Actor {
 public:
  using Accepts = Messages<Mixed>;
  explicit Listener(int* heard) : heard_(heard) {}
  std::string handle(const Mixed& /*message*/) const { return std::to_string(++*heard_); }

 private:
  int* heard_;
};

struct Tap : Transport {
  void attach(Receiver* given) override { receiver = given; }
  void post(Rank /*to*/, Packet packet) override {
    const auto length = static_cast<std::uint32_t>(packet.bytes.size());
    frames.append(reinterpret_cast<const char*>(&length), sizeof length).append(packet.bytes);
  }
  Future<> flush() override { return {}; }

  Receiver* receiver = nullptr;
  std::string frames;
};

void run_for_a_few_turns_after(AsioLoop& loop, const std::function<Future<>()>& work) {
  Scope scope(loop);
  const Future<> done = scope.submit([&]() -> Future<> {
    co_await work();
    for (int turn = 0; turn < 8; ++turn) co_await scope.sleep({});
  });
  done.on_ready([&] { loop.stop(); });
  loop.run();
  done.get();
}

void frames(std::string_view input) {
  std::array<int, 2> ends{};
  invariant(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "there are sockets");
  write_all(Descriptor(ends[0]).number(), input.substr(0, most_bytes));
  AsioLoop loop;
  Tap tap;
  int heard = 0;
  System system(loop, &tap, 0, 2);
  system.spawn<Listener>("listener", &heard);
  const auto connection = std::make_shared<Connection>(loop, Descriptor(ends[1]));
  std::string ending;
  run_for_a_few_turns_after(loop, [&]() -> Future<> {
    try {
      while (true) tap.receiver->receive(1, {.bytes = co_await connection->receive(most_bytes)});
    } catch (const Error& error) {
      ending = error.what();
    }
  });
  if (heard == 0) throw Error("no message came before " + ending);
}

std::string some_frames() {
  AsioLoop loop;
  Tap tap;
  System system(loop, &tap, 1, 2);
  run_for_a_few_turns_after(loop, [&] {
    for (const bool flag : {true, false})
      system.find<Listener>(0, "listener").request(Mixed{flag}, std::chrono::hours(1));
    return Future<>();
  });
  return tap.frames;
}

}  // namespace

FuzzTarget frames_target() { return {frames, {some_frames()}}; }

}  // namespace stretto::detail

#include "stretto/strategies/pipeline/stage_actor.hpp"

namespace stretto::detail::inline strategies {

Future<std::vector<Buffer>> StageActor::transfer(Rank from, Rank to,
                                                 const std::vector<Buffer>& buffers,
                                                 const std::string& label) {
  if (buffers.empty()) return make_ready_future(buffers);
  const bool sends = from == address().rank;
  std::vector<Transfer> outgoing;
  std::vector<Transfer> incoming;
  for (const Buffer& buffer : buffers) {
    (sends ? outgoing : incoming).push_back({sends ? to : from, buffer});
  }
  return collectives_.exchange({{from, to}, Lane::pipeline}, outgoing, incoming, {.label = label})
      .then([](const Exchanged& done) { return done.received; });
}

Future<> StageActor::handle(SendTensors message) {
  const Rank self = address().rank;
  const auto header = transfer(self, message.peer, {message.header}, "shapes for " + message.label);
  return when_all(
      {header.done(), transfer(self, message.peer, message.contents, message.label).done()});
}

Future<std::vector<Buffer>> StageActor::handle(ReceiveTensors message) {
  const Rank self = address().rank;
  const Promise<> placed;
  const Future<> turn = std::exchange(turns_[message.peer], placed.future());
  co_await turn;
  const std::vector header{Buffer::allocate(message_header_bytes)};
  co_await transfer(message.peer, self, header, "shapes for " + message.label);
  const auto contents =
      transfer(message.peer, self, message.allocate(header.front()), message.label);
  placed.fulfil();
  co_return co_await contents;
}

}  // namespace stretto::detail::inline strategies

#include "stretto/strategies/pipeline/stage_actor.hpp"

namespace stretto::detail {

Future<std::vector<Buffer>> StageActor::move(Rank from, Rank to, const std::vector<Buffer>& buffers,
                                             const std::string& label) {
  if (buffers.empty()) return make_ready_future(buffers);
  const bool sends = from == address().rank;
  std::vector<Transfer> outgoing;
  std::vector<Transfer> incoming;
  for (const Buffer& buffer : buffers) {
    (sends ? outgoing : incoming).push_back({sends ? to : from, buffer});
  }
  return collectives_.exchange({{from, to}, Lane::pipeline}, outgoing, incoming, {.label = label});
}

Future<> StageActor::handle(SendParcel parcel) {
  const Rank self = address().rank;
  const auto header = move(self, parcel.peer, {parcel.header}, "shapes for " + parcel.label);
  return when_all({header.done(), move(self, parcel.peer, parcel.contents, parcel.label).done()});
}

Future<std::vector<Buffer>> StageActor::handle(ReceiveParcel parcel) {
  const Rank self = address().rank;
  const Promise<> placed;
  const Future<> turn = std::exchange(turns_[parcel.peer], placed.future());
  co_await turn;
  const std::vector header{Buffer::allocate(parcel_header_bytes)};
  co_await move(parcel.peer, self, header, "shapes for " + parcel.label);
  const auto contents = move(parcel.peer, self, parcel.allocate(header.front()), parcel.label);
  placed.fulfil();
  co_return co_await contents;
}

}  // namespace stretto::detail

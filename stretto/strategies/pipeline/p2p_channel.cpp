#include "stretto/strategies/pipeline/p2p_channel.hpp"

#include <cstring>

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {
namespace {

// Bounds what a rank that only runs forward piles up for a slower one.
constexpr std::size_t most_sends_under_way = 4;

struct Description {
  at::ScalarType type = at::kFloat;
  std::vector<std::int64_t> shape;
  bool requires_grad = false;
};

using Header = std::vector<std::optional<Description>>;
using HeaderLength = std::uint32_t;

Buffer write_header(const Header& header, const std::string& label) {
  const std::string bytes = wire::encode(header).bytes;
  const auto length = static_cast<HeaderLength>(bytes.size());
  if (sizeof length + bytes.size() > message_header_bytes) {
    throw UsageError(
        fmt::format("the shapes of the {} tensors for {} take over {} bytes: stack some",
                    header.size(), label, message_header_bytes));
  }
  Buffer buffer = Buffer::allocate(message_header_bytes);
  std::memset(buffer.data, 0, buffer.bytes);
  std::memcpy(buffer.data, &length, sizeof length);
  std::memcpy(buffer.data + sizeof length, bytes.data(), length);
  return buffer;
}

Header read_header(const Buffer& buffer) {
  const Buffer text = buffer.slice(sizeof(HeaderLength), buffer.as<HeaderLength>()[0]);
  return wire::decode<Header>({.bytes = std::string(text.as<char>().data(), text.bytes)});
}

}  // namespace

P2pChannel::P2pChannel(const EngineContext& context, const std::string& name)
    : context_(context),
      members_(WorldAccess::members(context.mesh.pipeline)),
      waits_(!context.options.overlap || !context.rank_context.device().is_cpu()),
      actor_(context.rank_context.runtime().system().spawn<StageActor>(
          name, context.rank_context.runtime().collectives())) {}

P2pChannel::~P2pChannel() { context_.rank_context.runtime().system().stop(actor_.address().name); }

void P2pChannel::send(Rank peer, const std::string& label, const Tensors& tensors) {
  Header header;
  std::vector<Buffer> contents;
  for (const at::Tensor& tensor : tensors) {
    header.emplace_back();
    if (!tensor.defined()) continue;
    header.back() = {tensor.scalar_type(), tensor.sizes().vec(), tensor.requires_grad()};
    if (tensor.numel() == 0) continue;
    const at::Tensor dense =
        tensor.detach().to_dense().to(context_.rank_context.device()).contiguous();
    contents.push_back(context_.rank_context.to_buffer(dense));
  }
  sending_.push_back(actor_.request(
      SendTensors{members_[peer], label, write_header(header, label), std::move(contents)},
      Duration::max()));
  drain(waits_ ? 0 : most_sends_under_way);
}

void P2pChannel::drain(std::size_t left) {
  for (; sending_.size() > left; sending_.pop_front()) context_.rank_context.wait(sending_.front());
}

P2pChannel::Arrival P2pChannel::receive(Rank peer, const std::string& label) {
  RankContext& rank_context = context_.rank_context;
  const auto tensors = std::make_shared<Tensors>();
  // A device's allocator reuses memory in the order of the stream that it was taken on.
  const c10::Stream stream = current_stream_on(rank_context.device());
  auto allocate = [&rank_context, tensors, stream](const Buffer& header) {
    const c10::StreamGuard on_users_stream(stream);
    // A user's thread may be running the loop inline, in any mode.
    const c10::InferenceMode ordinary(false);
    std::vector<Buffer> contents;
    for (const auto& description : read_header(header)) {
      at::Tensor& tensor = tensors->emplace_back();
      if (!description) continue;
      tensor =
          at::empty(description->shape, at::device(rank_context.device()).dtype(description->type));
      if (tensor.numel() > 0) contents.push_back(rank_context.to_buffer(tensor));
      tensor.set_requires_grad(description->requires_grad);
    }
    return contents;
  };
  const auto arrival =
      actor_.request(ReceiveTensors{members_[peer], label, std::move(allocate)}, Duration::max());
  if (waits_) rank_context.wait(arrival);
  return [&rank_context, tensors, arrival] {
    for (const Buffer& buffer : rank_context.wait(arrival))
      rank_context.wait_on_stream(make_ready_future(buffer));
    return std::move(*tensors);
  };
}

}  // namespace stretto::detail::inline strategies

#include "stretto/strategies/pipeline/p2p_channel.hpp"

#include <cstring>

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline strategies {
namespace {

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
      actor_(context.rank_context.runtime().system().spawn<StageActor>(
          name, context.rank_context.runtime().collectives(),
          StageSetting{WorldAccess::members(context.mesh.pipeline), context.mesh.data.size(),
                       context.mesh.data.rank(),
                       !context.options.overlap || !context.rank_context.device().is_cpu()})) {}

P2pChannel::~P2pChannel() { context_.rank_context.runtime().system().stop(actor_.address().name); }

StageMessage P2pChannel::pack(const Tensors& tensors, const std::string& label) const {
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
  return {write_header(header, label), std::move(contents)};
}

MakeRoom P2pChannel::room_maker() const {
  RankContext& rank_context = context_.rank_context;
  // A device's allocator reuses memory in the order of the stream that it was taken on.
  return [&rank_context, stream = current_stream_on(rank_context.device())](const Buffer& header) {
    const c10::StreamGuard on_users_stream(stream);
    // A user's thread may be running the loop inline, in any mode.
    const c10::InferenceMode ordinary(false);
    const auto tensors = std::make_shared<Tensors>();
    StageMessage message{.tensors = tensors};
    for (const auto& description : read_header(header)) {
      at::Tensor& tensor = tensors->emplace_back();
      if (!description) continue;
      tensor =
          at::empty(description->shape, at::device(rank_context.device()).dtype(description->type));
      if (tensor.numel() > 0) message.contents.push_back(rank_context.to_buffer(tensor));
      tensor.set_requires_grad(description->requires_grad);
    }
    return message;
  };
}

Tensors P2pChannel::unpack(const StageMessage& message) const {
  for (const Buffer& buffer : message.contents) {
    context_.rank_context.wait_on_stream(make_ready_future(buffer));
  }
  return std::move(*static_cast<Tensors*>(message.tensors.get()));
}

void P2pChannel::begin(std::shared_ptr<const StagePlan> plan, std::int64_t microbatches) {
  actor_.send(BeginSchedule{std::move(plan), microbatches, room_maker()});
}

std::pair<Assignment, Tensors> P2pChannel::next(const Output& output) {
  NextAssignment request;
  if (output) request.output = {output->first, pack(output->second, describe(output->first))};
  RankContext& rank_context = context_.rank_context;
  const InlineProgress inline_progress(rank_context.runtime().scope().loop());
  Assignment assignment = rank_context.wait(actor_.request(std::move(request), Duration::max()));
  const std::optional<StageMessage> input = std::exchange(assignment.input, std::nullopt);
  return {assignment, input ? unpack(*input) : Tensors()};
}

Future<> P2pChannel::send(Rank peer, const std::string& label, const Tensors& tensors) {
  return actor_.request(SendTensors{peer, label, pack(tensors, label)}, Duration::max());
}

Tensors P2pChannel::receive(Rank peer, const std::string& label) {
  return unpack(context_.rank_context.wait(
      actor_.request(ReceiveTensors{peer, label, room_maker()}, Duration::max())));
}

}  // namespace stretto::detail::inline strategies

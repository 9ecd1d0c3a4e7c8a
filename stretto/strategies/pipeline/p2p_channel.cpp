#include "stretto/strategies/pipeline/p2p_channel.hpp"

#include <cstring>

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

namespace stretto::detail {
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
  if (sizeof length + bytes.size() > parcel_header_bytes) {
    throw UsageError(
        fmt::format("the shapes of the {} tensors for {} take over {} bytes: stack some",
                    header.size(), label, parcel_header_bytes));
  }
  Buffer buffer = Buffer::allocate(parcel_header_bytes);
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

Courier::Courier(const Context& context, const std::string& name)
    : context_(context),
      members_(WorldAccess::members(context.mesh.pipeline)),
      waits_(!context.options.overlap || !context.site.device().is_cpu()),
      actor_(context.site.node().system().spawn<StageActor>(name,
                                                            context.site.node().collectives())) {}

Courier::~Courier() { context_.site.node().system().stop(actor_.address().name); }

void Courier::send(Rank peer, const std::string& label, const Tensors& tensors) {
  Header header;
  std::vector<Buffer> contents;
  for (const at::Tensor& tensor : tensors) {
    header.emplace_back();
    if (!tensor.defined()) continue;
    header.back() = {tensor.scalar_type(), tensor.sizes().vec(), tensor.requires_grad()};
    if (tensor.numel() == 0) continue;
    const at::Tensor dense = tensor.detach().to_dense().to(context_.site.device()).contiguous();
    contents.push_back(context_.site.lend(dense));
  }
  sending_.push_back(actor_.request(
      SendParcel{members_[peer], label, write_header(header, label), std::move(contents)},
      Duration::max()));
  drain(waits_ ? 0 : most_sends_under_way);
}

void Courier::drain(std::size_t left) {
  for (; sending_.size() > left; sending_.pop_front()) context_.site.wait(sending_.front());
}

Courier::Arrival Courier::receive(Rank peer, const std::string& label) {
  Site& site = context_.site;
  const auto tensors = std::make_shared<Tensors>();
  // A device's allocator reuses memory in the order of the stream that it was taken on.
  const c10::Stream stream =
      c10::impl::VirtualGuardImpl(site.device().type()).getStream(site.device());
  auto allocate = [&site, tensors, stream](const Buffer& header) {
    const c10::StreamGuard on_users_stream(stream);
    // A thread that stands in for the loop may be in any mode.
    const c10::InferenceMode ordinary(false);
    std::vector<Buffer> contents;
    for (const auto& description : read_header(header)) {
      at::Tensor& tensor = tensors->emplace_back();
      if (!description) continue;
      tensor = at::empty(description->shape, at::device(site.device()).dtype(description->type));
      if (tensor.numel() > 0) contents.push_back(site.lend(tensor));
      tensor.set_requires_grad(description->requires_grad);
    }
    return contents;
  };
  const auto arrival =
      actor_.request(ReceiveParcel{members_[peer], label, std::move(allocate)}, Duration::max());
  if (waits_) site.wait(arrival);
  return [&site, tensors, arrival] {
    for (const Buffer& buffer : site.wait(arrival)) site.receive(make_ready_future(buffer));
    return std::move(*tensors);
  };
}

}  // namespace stretto::detail

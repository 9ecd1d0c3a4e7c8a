#include "stretto/training/publisher.hpp"

#include <mutex>

#include <fmt/format.h>

#include "stretto/strategies/engine/state.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/training/publishing/version_server.hpp"

namespace stretto {
namespace {

/// Keeps one buffer that no version uses any more, since new memory costs more than the copy does.
class SpareBuffer : public std::enable_shared_from_this<SpareBuffer> {
 public:
  Buffer take(std::size_t bytes) {
    Buffer buffer;
    {
      const std::scoped_lock lock(mutex_);
      std::swap(buffer, spare_);
    }
    if (!buffer.owner || buffer.bytes != bytes) buffer = Buffer::allocate(bytes);
    Buffer lent = buffer;
    lent.owner = std::shared_ptr<void>(buffer.data, [self = shared_from_this(), buffer](void*) {
      const std::scoped_lock lock(self->mutex_);
      self->spare_ = buffer;
    });
    return lent;
  }

 private:
  std::mutex mutex_;
  Buffer spare_;
};

}  // namespace

struct Publisher::Parts {
  detail::EngineState engine;
  std::optional<at::ScalarType> dtype;
  ActorRef<detail::VersionServer> server;
  std::shared_ptr<SpareBuffer> spare = std::make_shared<SpareBuffer>();
  std::int64_t last_version = -1;
};

Publisher::Publisher(Engine& engine, const std::string& name, std::optional<at::ScalarType> dtype) {
  const detail::EngineState state(engine);
  System& system = detail::WorldAccess::rank_context(state.world())->runtime().system();
  parts_ = std::make_unique<Parts>(Parts{state, dtype, system.spawn<detail::VersionServer>(name)});
}

Publisher::~Publisher() = default;
Publisher::Publisher(Publisher&&) noexcept = default;

void Publisher::publish(std::int64_t version) {
  if (version <= parts_->last_version) {
    throw UsageError(fmt::format("cannot publish version {}: the next must be {} or more", version,
                                 parts_->last_version + 1));
  }
  const at::NoGradGuard no_grad;
  const auto published = std::make_shared<detail::PublishedVersion>();
  detail::VersionIndex& index = published->index;
  index = {version, detail::WorldAccess::members(parts_->engine.world())};
  constexpr std::size_t alignment = 16;
  std::size_t bytes = 0;
  std::vector<at::Tensor> sources;
  for (const detail::StateTensor& tensor : parts_->engine.weights()) {
    if (!tensor.saved) continue;
    const at::Tensor& source = sources.emplace_back(tensor.saved->of(tensor.values));
    const at::ScalarType own = source.scalar_type();
    const at::ScalarType type = source.is_floating_point() ? parts_->dtype.value_or(own) : own;
    index.pieces.push_back({tensor.name, tensor.shape, type,
                            tensor.slice.part(tensor.saved->begin, tensor.saved->count), bytes});
    bytes += (source.numel() * c10::elementSize(type) + alignment - 1) / alignment * alignment;
  }
  published->bytes = parts_->spare->take(bytes);
  for (std::size_t place = 0; place < sources.size(); ++place) {
    const detail::PublishedPiece& piece = index.pieces[place];
    const std::size_t length = piece.slice.count * c10::elementSize(piece.type);
    detail::as_tensor(published->bytes.slice(piece.offset_bytes, length), piece.type)
        .copy_(sources[place]);
  }
  parts_->server.send(detail::VersionServer::Publish{published});
  parts_->last_version = version;
}

}  // namespace stretto

#include "stretto/transports/host/team.hpp"

#include <cstring>

namespace stretto::detail::inline transports {

ScratchChunk::ScratchChunk(HostResources& resources) : resources_(resources) {
  if (resources.spare_chunks.empty()) {
    chunk_ = Buffer::allocate(chunk_bytes);
  } else {
    chunk_ = std::move(resources.spare_chunks.back());
    resources.spare_chunks.pop_back();
  }
}

ScratchChunk::~ScratchChunk() {
  constexpr std::size_t max_spare_chunks = 16;
  if (resources_.spare_chunks.size() < max_spare_chunks) {
    resources_.spare_chunks.push_back(std::move(chunk_));
  }
}

Team::Team(HostResources& resources, const Call& call)
    : resources(resources),
      call(call),
      size(call.group.members.size()),
      self(index_of(call.group.members, resources.parts.rank)),
      combine(kernel_for(call.dtype, call.reduction)) {}

Future<> Team::send(std::size_t to, std::uint64_t step, const Buffer& buffer) const {
  resources.sent_bytes += buffer.bytes;
  return resources.parts.fabric.send(call.group.members[to % size], call.tag + step, buffer);
}

Future<> Team::receive(std::size_t from, std::uint64_t step, const Buffer& buffer) const {
  return resources.parts.fabric.receive(call.group.members[from % size], call.tag + step, buffer);
}

Future<> Team::yield() const {
  const Promise<> resumed;
  resources.parts.loop.post([resumed] { resumed.fulfil(); });
  return resumed.future();
}

void copy(const Buffer& from, const Buffer& to) {
  if (from.data != to.data && from.bytes > 0) std::memcpy(to.data, from.data, from.bytes);
}

}  // namespace stretto::detail::inline transports

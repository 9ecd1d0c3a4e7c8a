#include "stretto/training/publishing/version_server.hpp"

#include <algorithm>

namespace stretto::detail::inline training {
namespace {

/// The learners are within a step of each other, so they nearly always share one of these.
constexpr std::size_t kept_versions = 2;

/// It copies only if the elements do not lie together.
Buffer shared_elements(const PublishedVersion& version, const PublishedPiece& piece,
                       const Slice& wanted) {
  const std::size_t size = c10::elementSize(piece.type);
  std::vector<Buffer> stretches;
  std::size_t bytes = 0;
  for_each_overlap(piece.slice, wanted, [&](std::int64_t at, std::int64_t, std::int64_t count) {
    const Buffer next = version.bytes.slice(piece.offset_bytes + (at * size), count * size);
    bytes += next.bytes;
    if (!stretches.empty() && stretches.back().data + stretches.back().bytes == next.data) {
      stretches.back().bytes += next.bytes;
    } else {
      stretches.push_back(next);
    }
  });
  if (stretches.size() == 1) return stretches.front();
  Buffer joined = Buffer::allocate(bytes);
  std::byte* end = joined.data;
  for (const Buffer& each : stretches) end = std::copy_n(each.data, each.bytes, end);
  return joined;
}

}  // namespace

void VersionServer::handle(Publish message) {
  kept_.push_back(std::move(message.version));
  if (kept_.size() > kept_versions) kept_.pop_front();
  std::exchange(news_, {}).fulfil();
}

Future<VersionIndex> VersionServer::handle(Hold request) {
  const std::pair key(sender(), request.reader);
  const std::uint64_t number = ++requests_;
  readers_[key] = {number};
  std::exchange(news_, {}).fulfil();  // An earlier request of this reader's waits no more.
  while (true) {
    const auto reader = readers_.find(key);
    if (reader == readers_.end() || reader->second.request != number) {
      throw Refusal("the reader has given up");
    }
    if (!kept_.empty() && kept_.back()->index.version >= request.at_least) {
      const bool is_oldest =
          request.prefers_least && kept_.front()->index.version == request.at_least;
      reader->second.held = is_oldest ? kept_.front() : kept_.back();
      co_return reader->second.held->index;
    }
    co_await news_.future();
  }
}

Future<std::vector<Buffer>> VersionServer::handle(Read request) {
  const auto reader = readers_.extract({sender(), request.reader});
  const auto version = reader ? reader.mapped().held : nullptr;
  if (!version || version->index.version != request.version)
    throw Refusal("that version is not held");
  return offload([version, wanted = std::move(request.wanted)] {
    std::vector<Buffer> parts;
    parts.reserve(wanted.size());
    for (const auto& [piece, slice] : wanted) {
      parts.push_back(shared_elements(*version, version->index.pieces.at(piece), slice));
    }
    return parts;
  });
}

void VersionServer::on_peer_lost(Rank peer, const std::string& /*reason*/) {
  std::erase_if(readers_, [peer](const auto& each) { return each.first.first == peer; });
  std::exchange(news_, {}).fulfil();
}

}  // namespace stretto::detail::inline training

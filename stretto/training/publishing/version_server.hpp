// The actor that serves one learner's part of the published versions.
//
// A reader first has every learner hold the same version, and only then reads, so it never gets a
// mix of two. A learner keeps its newest two versions, and those that readers hold: one for each
// reader at most, until that lets go or is lost. Publishing never waits for a reader.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <c10/core/ScalarType.h>

#include "stretto/runtime/actor.hpp"
#include "stretto/strategies/model/slice.hpp"

namespace stretto::detail::inline training {

/// A learner's part of one tensor.
struct PublishedPiece {
  std::string name;
  std::vector<std::int64_t> shape;
  c10::ScalarType type = c10::kFloat;
  Slice slice;
  std::uint64_t offset_bytes = 0;
};

struct VersionIndex {
  std::int64_t version = 0;
  std::vector<Rank> learners;
  std::vector<PublishedPiece> pieces;
};

struct PublishedVersion {
  VersionIndex index;
  Buffer bytes;
};

class VersionServer final : public Actor {
 public:
  struct Publish {
    static constexpr bool local_only = true;
    std::shared_ptr<const PublishedVersion> version;
  };
  /// Waits for a version of `at_least` or more, and holds it in place of the reader's last. That is
  /// the newest, or with `prefers_least`, `at_least` itself if it is still here.
  struct Hold {
    using Reply = VersionIndex;
    /// Tells the readers of one rank apart.
    std::uint64_t reader = 0;
    std::int64_t at_least = 0;
    bool prefers_least = false;
  };
  /// Gives the elements of the held version that each piece shares with each slice, and lets go.
  struct Read {
    using Reply = std::vector<Buffer>;
    std::uint64_t reader = 0;
    std::int64_t version = 0;
    std::vector<std::pair<std::uint64_t, Slice>> wanted;
  };
  struct Release {
    std::uint64_t reader = 0;
  };
  using Accepts = Messages<Publish, Hold, Read, Release>;

  void handle(Publish message);
  Future<VersionIndex> handle(Hold request);
  Future<std::vector<Buffer>> handle(Read request);
  void handle(Release message) { readers_.erase({sender(), message.reader}); }

 private:
  struct Reader {
    /// The number of its latest Hold.
    std::uint64_t request = 0;
    std::shared_ptr<const PublishedVersion> held;
  };

  void on_peer_lost(Rank peer, const std::string& reason) override;

  /// Oldest first.
  std::deque<std::shared_ptr<const PublishedVersion>> kept_;
  std::map<std::pair<Rank, std::uint64_t>, Reader> readers_;
  std::uint64_t requests_ = 0;
  Promise<> news_;
};

}  // namespace stretto::detail::inline training

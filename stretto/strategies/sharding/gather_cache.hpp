// The buffers that whole units are gathered into: one for each unit in use, and one to prefetch
// into. A released unit stays until its buffer is needed. Every choice here depends only on the
// order of the calls, so all ranks start the same gathers in the same order.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "stretto/runtime/device.hpp"
#include "stretto/transports/collectives.hpp"

namespace stretto::detail::inline strategies {

enum class Phase { inference, forward, backward };

/// How one unit is put together from the shards.
struct GatherPlan {
  struct Part {
    std::string label;
    Buffer shard;
    std::size_t offset_bytes = 0;
  };
  std::vector<Part> parts;
  std::size_t bytes = 0;
};

class GatherCache {
 public:
  GatherCache(Collectives& collectives, Device& device, Group group, std::vector<GatherPlan> units,
              bool prefetches);

  /// Holds the unit until release(), and starts on the one that came next last time.
  Future<Buffer> acquire(std::size_t unit, Phase phase);
  /// The buffer may be refilled after `last_use`.
  void release(std::size_t unit, std::shared_ptr<Event> last_use);
  /// Forgets every unit, because the shards are about to change. Ready once none is being read.
  Future<Buffer> clear();
  /// The shards may be read after `written`.
  void set_shards_ready(std::shared_ptr<Event> written) { shards_ready_ = std::move(written); }
  /// The unit's shards are final. If the last step began with it, it is gathered now.
  void anticipate(std::size_t unit);
  /// Ready once no gather is under way.
  Future<Buffer> idle() const { return last_gather_; }

 private:
  using Visit = std::pair<std::size_t, Phase>;
  struct Slot {
    Buffer memory;
    std::optional<std::size_t> unit;
    int holds = 0;
    std::uint64_t last_use = 0;
    Future<Buffer> filled = make_ready_future(Buffer{});
  };

  Slot& slot_with(std::size_t unit);
  void fill(Slot& slot, std::size_t unit);
  std::optional<std::size_t> predict(const Visit& visit) const;

  Collectives& collectives_;
  Device& device_;
  const Group group_;
  const std::vector<GatherPlan> units_;
  const bool prefetches_;
  std::size_t slot_bytes_ = 0;
  std::vector<Slot> slots_;
  std::uint64_t clock_ = 0;
  std::shared_ptr<Event> shards_ready_;
  Future<Buffer> last_gather_ = make_ready_future(Buffer{});
  /// Since the shards last changed. The first is kept until there is another.
  std::optional<Visit> first_visit_;
  std::optional<Visit> last_visit_;
  std::map<Visit, std::optional<std::size_t>> successors_;
};

}  // namespace stretto::detail::inline strategies

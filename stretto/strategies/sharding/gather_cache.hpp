// The buffers that whole units are gathered into: one for each unit in use, and one to prefetch
// into. A released unit stays until its buffer is needed, and a kept one has a buffer to itself.
// Every choice here depends only on the order of the calls, so all ranks start the same gathers in
// the same order.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "stretto/runtime/device.hpp"
#include "stretto/strategies/sharding/exchange.hpp"

namespace stretto::detail::inline strategies {

enum class Phase { inference, forward, backward };

/// How one unit is put together from the shards.
struct GatherPlan {
  struct Part {
    /// Its `whole` is left empty.
    FlatTransfer transfer;
    std::size_t offset_bytes = 0;
  };
  std::vector<Part> parts;
  std::size_t bytes = 0;
};

struct Gathered {
  Buffer memory;
  /// No earlier reply has had these contents.
  bool is_new = false;
};

class GatherCache {
 public:
  GatherCache(Exchange& exchange, Device& device, std::vector<GatherPlan> units, bool prefetches);

  /// Gathers the unit unless it is cached, and holds it until release(). It also prefetches the
  /// unit that came next last time, and all kept ones that follow.
  Future<Gathered> acquire(std::size_t unit, Phase phase);
  /// The buffer may be refilled after `last_use`.
  void release(std::size_t unit, std::shared_ptr<Event> last_use);
  /// Forgets every unit, because the shards are about to change. Ready once none is being read.
  Future<Buffer> clear();
  /// The shards may be read after `written`.
  void set_shards_ready(std::shared_ptr<Event> written) { shards_ready_ = std::move(written); }
  /// Says that the unit's shards have been updated. If it is kept, or was one of the first two in
  /// the last step, it is prefetched now.
  void prefetch_if_early(std::size_t unit);
  /// Forgets every unit, and from now on keeps those that are marked.
  void keep(const std::vector<bool>& keeps);
  /// Ready once no gather is under way.
  Future<Buffer> idle() const { return last_gather_; }

 private:
  using Visit = std::pair<std::size_t, Phase>;
  struct Slot {
    Buffer memory;
    /// Only this unit may use it.
    std::optional<std::size_t> owner;
    std::optional<std::size_t> unit;
    bool is_new = false;
    int holds = 0;
    std::uint64_t last_use = 0;
    Future<Buffer> filled = make_ready_future(Buffer{});
  };

  bool has(std::size_t unit) const;
  Slot& slot_with(std::size_t unit);
  void fill(Slot& slot, std::size_t unit);
  std::optional<std::size_t> predict(const Visit& visit) const;

  Exchange& exchange_;
  Device& device_;
  const std::vector<GatherPlan> units_;
  const bool prefetches_;
  std::vector<bool> keeps_;
  /// Of a slot that has no owner.
  std::size_t slot_bytes_ = 0;
  std::vector<Slot> slots_;
  std::uint64_t clock_ = 0;
  std::shared_ptr<Event> shards_ready_;
  Future<Buffer> last_gather_ = make_ready_future(Buffer{});
  std::vector<Rank> last_group_;
  /// The first and last unit acquired since the shards changed. The first outlasts a change, for
  /// prefetch_if_early().
  std::optional<Visit> first_visit_;
  std::optional<Visit> last_visit_;
  std::map<Visit, std::optional<std::size_t>> successors_;
};

}  // namespace stretto::detail::inline strategies

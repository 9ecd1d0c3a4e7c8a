#include "stretto/strategies/sharding/gather_cache.hpp"

#include <algorithm>

namespace stretto::detail::inline strategies {

GatherCache::GatherCache(Exchange& exchange, Device& device, std::vector<GatherPlan> units,
                         bool prefetches)
    : exchange_(exchange), device_(device), units_(std::move(units)), prefetches_(prefetches) {
  keep(std::vector(units_.size(), false));
}

void GatherCache::keep(const std::vector<bool>& keeps) {
  keeps_ = keeps;
  slots_.clear();
  slot_bytes_ = 0;
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    const std::size_t bytes = units_[unit].bytes;
    if (keeps_[unit]) {
      slots_.push_back({.memory = device_.allocate(bytes), .owner = unit});
    } else {
      slot_bytes_ = std::max(slot_bytes_, bytes);
    }
  }
}

Future<Gathered> GatherCache::acquire(std::size_t unit, Phase phase) {
  Slot& slot = slot_with(unit);
  ++slot.holds;
  Future<Gathered> filled =
      slot.filled.then([is_new = std::exchange(slot.is_new, false)](const Buffer& memory) {
        return Gathered{memory, is_new};
      });

  if (last_visit_) successors_[*last_visit_] = unit;
  if (!last_visit_) first_visit_ = {unit, phase};
  last_visit_ = {unit, phase};
  for (auto next = predict(*last_visit_); next && prefetches_; next = predict({*next, phase})) {
    const bool is_last = !keeps_[*next] || has(*next);
    slot_with(*next);
    if (is_last) break;
  }
  return filled;
}

void GatherCache::prefetch_if_early(std::size_t unit) {
  if (!prefetches_ || !first_visit_) return;
  if (keeps_[unit] || unit == first_visit_->first || unit == predict(*first_visit_))
    slot_with(unit);
}

// Until a unit has been seen, forward is taken to follow the table, and backward to reverse it.
std::optional<std::size_t> GatherCache::predict(const Visit& visit) const {
  if (const auto seen = successors_.find(visit); seen != successors_.end()) return seen->second;
  const std::size_t stride = visit.second == Phase::backward ? -std::size_t{1} : 1;
  for (std::size_t unit = visit.first + stride; unit < units_.size(); unit += stride) {
    if (!units_[unit].parts.empty()) return unit;
  }
  return std::nullopt;
}

bool GatherCache::has(std::size_t unit) const {
  return std::ranges::count(slots_, std::optional(unit), &Slot::unit) > 0;
}

GatherCache::Slot& GatherCache::slot_with(std::size_t unit) {
  auto slot = std::ranges::find(slots_, std::optional(unit), &Slot::unit);
  if (slot == slots_.end()) {
    const auto owner = keeps_[unit] ? std::optional(unit) : std::nullopt;
    const auto is_barred = [&](const Slot& each) { return each.owner != owner || each.holds > 0; };
    slot = std::ranges::min_element(
        slots_, {}, [&](const Slot& each) { return std::pair(is_barred(each), each.last_use); });
    if (slot == slots_.end() || is_barred(*slot)) {
      slot = slots_.insert(slots_.end(), {.memory = device_.allocate(slot_bytes_)});
    }
    fill(*slot, unit);
  }
  slot->last_use = ++clock_;
  return *slot;
}

// Gathers of one group complete in order, and one of another group waits for those. So the last
// stands for all before it.
void GatherCache::fill(Slot& slot, std::size_t unit) {
  for (const GatherPlan::Part& part : units_[unit].parts) {
    FlatTransfer transfer = part.transfer;
    const std::vector<Rank>& group = transfer.shard_group;
    transfer.shard.ready = shards_ready_;
    transfer.whole = slot.memory.slice(part.offset_bytes, transfer.shard.bytes * group.size());
    const bool follows = std::exchange(last_group_, group) == group;
    last_gather_ = exchange_.gather(transfer, follows ? slot.filled : last_gather_);
  }
  slot.unit = unit;
  slot.is_new = true;
  slot.filled = last_gather_.then([memory = slot.memory](const Buffer& last) mutable {
    memory.ready = last.ready;
    return memory;
  });
}

void GatherCache::release(std::size_t unit, std::shared_ptr<Event> last_use) {
  Slot& slot = *std::ranges::find(slots_, std::optional(unit), &Slot::unit);
  --slot.holds;
  slot.memory.ready = std::move(last_use);
}

Future<Buffer> GatherCache::clear() {
  for (Slot& slot : slots_) {
    invariant(slot.holds == 0, "no unit is in use when its shards change");
    slot.unit.reset();
  }
  if (last_visit_) successors_[*last_visit_] = std::nullopt;
  last_visit_.reset();
  return last_gather_;
}

}  // namespace stretto::detail::inline strategies

#include "stretto/training/checkpoints/stores/saved_state.hpp"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/strategies/activation_checkpointing/random.hpp"
#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/tensors/staging.hpp"
#include "stretto/training/checkpoints/format/names.hpp"
#include "stretto/training/formats/dtypes.hpp"

namespace stretto::detail::inline training {
namespace {

// It cannot collide with a program's own names, since those have no slash.
std::string generator_name(Rank rank, const at::Generator& generator) {
  return per_rank_name(rank, "generator/" + c10::DeviceTypeName(generator.device().type(), true));
}

void check_name(const std::string& name, bool is_new) {
  if (!is_new || name.find('/') != name.npos || valid_utf8(name) != name) {
    throw UsageError(fmt::format(
        "cannot add {:?}: give a name in UTF-8 that has no slash and is not taken", name));
  }
}

const TensorLayout& stored(const Contents& contents, const std::string& name) {
  if (const TensorLayout* layout = contents.find(name)) return *layout;
  throw UsageError(fmt::format("it has no {:?}", name));
}

StateTensor room_for(const TensorLayout& layout, std::function<void(const at::Tensor&)> assign) {
  return StateTensor::copy_of(layout.name, at::empty(layout.shape, torch_dtype(layout.dtype)),
                              false, std::move(assign));
}

void expect_fit(const StateTensor& tensor, const TensorLayout& layout) {
  const std::string dtype = safetensors_dtype(tensor.values.scalar_type());
  if (layout.dtype == dtype && layout.shape == tensor.shape) return;
  throw UsageError(fmt::format("it has {:?} as {}{}, and this program as {}{}", tensor.name,
                               layout.dtype, layout.shape, dtype, tensor.shape));
}

bool is_dense(const at::Tensor& value) { return value.defined() && value.layout() == at::kStrided; }

std::uint64_t digest_of(const World& world, const at::Tensor& value) {
  if (world.size() == 1) return 0;
  const at::Tensor flat = download(*WorldAccess::rank_context(world), value.detach().contiguous());
  return hash_of(static_cast<int>(value.scalar_type()), value.sizes().vec(),
                 hash_bytes({static_cast<const char*>(flat.const_data_ptr()), flat.nbytes()}));
}

}  // namespace

/// Ranks may hold different things under one name: engines on different subsets, or unequal values.
/// These variants are numbered from 0, in the order of the first rank that holds each.
class SavedState::Variants {
 public:
  using Digests = std::vector<std::pair<std::string, std::uint64_t>>;

  /// Every rank calls it. The state's engines are added to `own`.
  Variants(const SavedState& state, Digests own) {
    for (const auto& [prefix, engine] : state.engines_) {
      own.emplace_back(prefix, hash_of(WorldAccess::members(engine.world())));
    }
    const std::vector<Digests> all = gather_values(state.world_, own);
    for (Rank rank = 0; rank < std::ssize(all); ++rank) {
      for (const auto& [name, digest] : all[rank]) {
        Entry& entry = entries_.try_emplace(name, Entry{rank}).first->second;
        const auto number = std::ranges::find(entry.digests, digest) - entry.digests.begin();
        if (number == std::ssize(entry.digests)) entry.digests.push_back(digest);
        if (rank == state.world_.rank()) entry.own = static_cast<int>(number);
      }
    }
  }

  Rank first_holder(const std::string& name) const { return entries_.at(name).first_holder; }
  int own(const std::string& name) const { return entries_.at(name).own; }

 private:
  struct Entry {
    Rank first_holder = 0;
    int own = 0;
    std::vector<std::uint64_t> digests;
  };
  std::map<std::string, Entry> entries_;
};

SavedState::Value text_at(std::string& value) {
  return {.get = [&value] { return at::from_blob(value.data(), {std::ssize(value)}, at::kByte); },
          .set =
              [&value](const at::Tensor& loaded) {
                value.assign(static_cast<const char*>(loaded.const_data_ptr()), loaded.nbytes());
              }};
}

void SavedState::add(const std::string& name, Engine& engine) {
  check_name(name, !engines_.contains(engine_prefix(name)));
  const EngineState state(engine);
  for (const Rank member : WorldAccess::members(state.world())) {
    if (std::ranges::count(WorldAccess::members(world_), member) > 0) continue;
    throw UsageError(fmt::format(
        "cannot add {:?}, which is also on rank {}, where this Checkpointer is not: make the "
        "Checkpointer from the engine with the most ranks, and add the others",
        name, member));
  }
  // What cannot be saved is refused now, not hours later.
  for (const StateTensor& tensor : state.tensors()) safetensors_dtype(tensor.values.scalar_type());
  engines_.emplace(engine_prefix(name), state);
}

void SavedState::add(const std::string& name, Value value) {
  check_name(name, !values_.contains(name));
  values_.emplace(name, std::move(value));
}

std::vector<StateTensor> SavedState::of_engines(const PrefixOf& stored_prefix) const {
  std::vector<StateTensor> all;
  for (const auto& [own, engine] : engines_) {
    const std::string prefix = stored_prefix(own);
    for (StateTensor& tensor : engine.tensors())
      all.emplace_back(std::move(tensor)).name.insert(0, prefix);
  }
  return all;
}

SavedState::Steps SavedState::take_steps() const {
  Steps steps;
  for (const auto& [prefix, engine] : engines_) {
    const std::optional<StepResult> result = engine.take_result();
    if (result && result->skipped && !(engine.scales_loss() && std::isfinite(result->loss)))
      steps.are_sound = false;
    if (prefix == engine_prefix("")) steps.of_first_engine = result;
  }
  return steps;
}

std::uint64_t SavedState::bytes() const {
  std::uint64_t total = 0;
  for (const StateTensor& tensor : of_engines(std::identity{})) {
    if (tensor.saved) total += tensor.saved->count * tensor.values.element_size();
  }
  return total;
}

std::vector<StateTensor> SavedState::to_save(const Future<>& read) const {
  const Rank rank = world_.rank();
  std::map<std::string, at::Tensor> wholes;
  Variants::Digests digests;
  for (const auto& [name, value] : values_) {
    const at::Tensor& whole = wholes[name] = value.get();
    if (!value.is_per_rank && is_dense(whole)) digests.emplace_back(name, digest_of(world_, whole));
  }
  const Variants variants(*this, std::move(digests));

  std::vector<StateTensor> all = of_engines(
      [&](const std::string& prefix) { return subset_prefix(prefix, variants.own(prefix)); });
  std::erase_if(all, [](const StateTensor& tensor) { return !tensor.saved; });
  for (const auto& [prefix, engine] : engines_) engine.hold_until(read);
  for (const auto& [name, whole] : wholes) {
    const bool is_per_rank = values_.at(name).is_per_rank;
    if (!whole.defined() && !is_per_rank && rank != 0) continue;
    if (!is_dense(whole)) {
      throw UsageError(
          fmt::format("cannot save {:?}: it must be a tensor that is defined and dense", name));
    }
    // What ranks have alike is saved once.
    if (is_per_rank || variants.own(name) != 0) {
      all.push_back(StateTensor::copy_of(per_rank_name(rank, name), whole, true, {}));
    } else if (variants.first_holder(name) == rank) {
      all.push_back(StateTensor::copy_of(shared_name(name), whole, true, {}));
    }
  }
  for (const auto& [generator, state] : RandomState(world_.device()).states()) {
    all.push_back(StateTensor::copy_of(generator_name(rank, generator), state, true, {}));
  }
  std::ranges::move(reduction_timings(), std::back_inserter(all));
  return all;
}

std::vector<StateTensor> SavedState::reduction_timings() const {
  std::vector<StateTensor> all;
  for (const auto& [prefix, engine] : engines_) {
    auto timings = engine.reduction_timings(per_rank_name(world_.rank(), prefix + "reductions"));
    if (timings) all.push_back(std::move(*timings));
  }
  return all;
}

void SavedState::add_wanted(const std::string& name, const Value& value, const Contents& contents,
                            int ranks, std::vector<StateTensor>& wanted) const {
  if (!value.is_per_rank || ranks == world_.size()) {
    const std::string own = per_rank_name(world_.rank(), name);
    const std::string full = value.is_per_rank || contents.find(own) ? own : shared_name(name);
    if (value.is_optional && !contents.find(full)) return;
    return wanted.push_back(room_for(stored(contents, full), value.set));
  }
  if (!value.regroup) {
    throw UsageError(
        fmt::format("it has {:?} for each of {} ranks, and there are {}: give add_per_rank a "
                    "function to regroup it",
                    name, ranks, world_.size()));
  }
  const auto all = std::make_shared<Tensors>();
  for (Rank rank = 0; rank < ranks; ++rank) {
    wanted.push_back(
        room_for(stored(contents, per_rank_name(rank, name)), [=](const at::Tensor& loaded) {
          all->push_back(loaded);
          if (std::ssize(*all) == ranks) value.set(value.regroup(*all));
        }));
  }
}

std::vector<StateTensor> SavedState::to_load(const Contents& contents, int ranks) const {
  const Variants variants(*this, {});
  std::set<std::string> prefixes;
  std::vector<StateTensor> wanted = of_engines([&](const std::string& prefix) {
    // If one engine was saved under a name, every subset loads that one.
    const bool has_several = contents.find(subset_prefix(prefix, 1) + "steps") != nullptr;
    std::string chosen = subset_prefix(prefix, has_several ? variants.own(prefix) : 0);
    prefixes.insert(chosen);
    for (const TensorLayout& layout : contents.tensors()) {
      if (!layout.name.starts_with(chosen)) continue;
      engines_.at(prefix).expect(layout.name.substr(chosen.size()), torch_dtype(layout.dtype),
                                 layout.shape);
    }
    return chosen;
  });
  std::erase_if(wanted, [&](const StateTensor& tensor) {
    return tensor.is_optional && !contents.find(tensor.name);
  });
  refuse_on_every_rank(world_, [&] {
    for (const StateTensor& tensor : wanted) expect_fit(tensor, stored(contents, tensor.name));
    for (const auto& [name, value] : values_) add_wanted(name, value, contents, ranks, wanted);
  });
  expect_no_other(contents, prefixes, wanted);
  for (StateTensor& timings : reduction_timings()) {
    const TensorLayout* layout = contents.find(timings.name);
    const bool fits = layout && layout->shape == timings.shape &&
                      layout->dtype == safetensors_dtype(timings.values.scalar_type());
    if (fits && ranks == world_.size()) wanted.push_back(std::move(timings));
  }
  if (!has_generators_) return wanted;

  // Generators are not restored on another number of ranks, device type or version of LibTorch,
  // where the draws could not be the same anyway.
  for (auto [generator, state] : RandomState(world_.device()).states()) {
    const TensorLayout* layout = contents.find(generator_name(world_.rank(), generator));
    if (ranks != world_.size() || !layout || layout->shape != state.sizes().vec()) continue;
    wanted.push_back(room_for(*layout, [generator](const at::Tensor& loaded) mutable {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(loaded);
    }));
  }
  return wanted;
}

void SavedState::expect_no_other(const Contents& contents, const std::set<std::string>& prefixes,
                                 const std::vector<StateTensor>& wanted) const {
  std::set<std::string> names;
  for (const StateTensor& tensor : wanted) names.insert(tensor.name);
  const std::vector<TensorLayout> layouts = contents.tensors();
  constexpr int of_our_engine = 1;
  constexpr int taken = 2;
  std::vector<int> uses;
  for (const TensorLayout& layout : layouts) {
    const bool is_ours = prefixes.contains(layout.name.substr(0, layout.name.find('/') + 1));
    uses.push_back(is_ours ? of_our_engine : 0);
    if (names.contains(layout.name)) uses.back() = taken;
  }
  const at::Tensor all = at::tensor(uses);
  world_.all_reduce(all, Reduction::max);
  const at::Tensor others = (all == of_our_engine).nonzero();
  if (others.numel() == 0) return;
  throw UsageError(fmt::format("it has {:?}, and this program has no place for it",
                               layouts[others[0].item<std::int64_t>()].name));
}

void SavedState::load(const std::function<void()>& fill) const {
  std::function<void()> nested = fill;
  for (const auto& [prefix, engine] : engines_) nested = [engine, nested] { engine.load(nested); };
  nested();
}

}  // namespace stretto::detail::inline training

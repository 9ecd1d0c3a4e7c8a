#include "stretto/training/checkpoints/subset_peers.hpp"

#include <atomic>

#include <ATen/ATen.h>

#include "stretto/tensors/gather_values.hpp"

namespace stretto::detail::inline training {
namespace {

constexpr const char* peers_name = ".peers";
constexpr const char* common_name = ".on_all_disks";
/// This bounds the disk space of a checkpointer that is far ahead of its peers.
constexpr std::size_t most_kept_for_peers = 16;

SavedState::Value ranks_at(std::vector<Rank>& ranks) {
  return {.get = [&ranks] { return at::tensor(ranks, at::kInt); },
          .set =
              [&ranks](const at::Tensor& loaded) {
                ranks.assign(loaded.const_data_ptr<int>(),
                             loaded.const_data_ptr<int>() + loaded.numel());
              },
          .is_optional = true};
}

RankRuntime& runtime_of(const World& world) { return WorldAccess::rank_context(world)->runtime(); }

}  // namespace

bool SubsetPeers::are_possible(const World& world) {
  const RankRuntime& runtime = runtime_of(world);
  return world.independent().empty() &&
         world.size() < runtime.position().size - std::ssize(runtime.independent());
}

SubsetPeers::SubsetPeers(const World& world, SavedState& state, int ordinal) : world_(world) {
  id_ = {runtime_of(world).restarts(), ordinal, runtime_of(world).position().rank};
  state.add(peers_name, ranks_at(last_.peers));
  state.add(common_name, optional_value(number_at(last_.on_all_disks)));
}

AgreedStep SubsetPeers::agree(const Stores& stores, std::int64_t every_steps) {
  OfferSteps offer{.checkpointer = id_, .every_steps = every_steps};
  SavedState values(world_, /*has_generators=*/false);
  values.add(peers_name, ranks_at(offer.peers));
  values.add(common_name, optional_value(number_at(offer.was_on_all_disks)));
  const std::optional<Loaded> newest = stores.load_newest(values);
  std::erase_if(offer.peers, [&](Rank peer) { return peer >= runtime_of(world_).position().size; });
  offer.steps = stores.steps();
  // A step after the newest that could be loaded is damaged.
  std::erase_if(offer.steps, [&](std::int64_t step) { return !newest || step > newest->step; });
  return from_first_rank(world_,
                         world_.rank() == 0 ? runtime_of(world_).offer(offer) : AgreedStep{});
}

Saves SubsetPeers::reach(ReachStep reach) {
  reach.checkpointer = id_;
  last_ =
      from_first_rank(world_, world_.rank() == 0 ? runtime_of(world_).reach(reach) : DueSaves{});
  return last_.saves;
}

void SubsetPeers::saved(std::int64_t step) {
  saved_.push_back(step);
  if (saved_.size() == most_kept_for_peers) saved_.pop_front();
}

int SubsetPeers::checkpoints_needed() const {
  if (last_.peers.empty()) return 1;
  return 1 + static_cast<int>(std::ranges::count_if(
                 saved_, [&](std::int64_t step) { return step >= last_.on_all_disks; }));
}

}  // namespace stretto::detail::inline training

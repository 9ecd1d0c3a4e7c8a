#include "stretto/training/checkpoints/stores/loading.hpp"

#include <cstring>

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/training/checkpoints/format/manifest.hpp"

namespace stretto::detail::inline training {
namespace {

SliceSink sink_into(const at::Tensor& values) {
  return [target = values.view(at::kByte)](std::uint64_t offset, std::string_view bytes) {
    if (target.is_cpu()) {
      std::memcpy(target.data_ptr<std::uint8_t>() + offset, bytes.data(), bytes.size());
      return;
    }
    const Range range{static_cast<std::int64_t>(offset), std::ssize(bytes)};
    range.of(target).copy_(
        at::from_blob(const_cast<char*>(bytes.data()), {range.count}, at::kByte));
  };
}

class StateLoader {
 public:
  StateLoader(const World& world, const ShardSet& shards)
      : world_(world), shards_(shards), holders_(shards.count) {
    const std::vector<std::vector<int>> seen = gather_values(world, shards.here);
    for (Rank rank = 0; rank < world.size(); ++rank) {
      for (const int shard : seen[rank]) holders_.at(shard).push_back(rank);
    }
  }

  /// Each header is read by one rank.
  std::optional<std::string> read_headers() {
    std::vector<std::pair<int, ShardIndex>> own;
    auto problem = first_error(world_, [&] {
      for (int shard = 0; shard < shards_.count; ++shard) {
        if (holders_[shard].empty()) refuse(shards_.name + "/" + shard_name(shard), "is missing");
        if (holder_of(shard, shard) == world_.rank())
          own.emplace_back(shard, read_shard_index(file(shard)));
      }
    });
    if (problem) return problem;
    std::vector<ShardIndex> indices(shards_.count);
    for (auto& of_rank : gather_values(world_, own)) {
      for (auto& [shard, index] : of_rank) indices[shard] = std::move(index);
    }
    return first_error(world_, [&] { contents_.emplace(std::move(indices)); });
  }

  const Contents& contents() const { return *contents_; }

  std::optional<std::string> fill(const std::vector<StateTensor>& wanted) {
    std::vector<const StateTensor*> targets;
    std::vector<StoredBlock> remote;
    for (const StateTensor& tensor : wanted) {
      for (const StoredBlock& block : contents_->blocks_of(tensor.name, tensor.slice)) {
        if (std::ranges::binary_search(holders_[block.shard], world_.rank())) {
          attempt([&] { unpack(tensor, block, read(block)); });
        } else {
          targets.push_back(&tensor);
          remote.push_back(block);
        }
      }
    }
    // A rank gets one block in each round, which bounds the memory.
    const std::vector<std::vector<StoredBlock>> asked = gather_values(world_, remote);
    const std::size_t rounds = std::ranges::max(asked, {}, &std::vector<StoredBlock>::size).size();
    for (std::size_t round = 0; round < rounds; ++round) {
      for (const Buffer& received : swap_blocks(asked, round)) {
        attempt([&] {
          unpack(*targets[round], remote[round], {received.as<char>().data(), received.bytes});
        });
      }
    }
    return first_error(world_, [&] {
      if (failure_) std::rethrow_exception(failure_);
    });
  }

 private:
  Rank holder_of(std::size_t shard, std::size_t turn) const {
    return holders_[shard][turn % holders_[shard].size()];
  }

  const ShardFile& file(std::size_t shard) {
    if (!files_.contains(shard)) files_.emplace(shard, shards_.open(static_cast<int>(shard)));
    return files_.at(shard);
  }

  std::string read(const StoredBlock& block) {
    return file(block.shard).read(block.offset_bytes, block.bytes);
  }

  void unpack(const StateTensor& tensor, const StoredBlock& block, std::string_view bytes) const {
    contents_->unpack(tensor.name, block, bytes, tensor.slice, sink_into(tensor.values));
  }

  // A rank that has met damage still takes part in every round.
  void attempt(const std::function<void()>& work) {
    try {
      work();
    } catch (const UsageError&) {
      if (!failure_) failure_ = std::current_exception();
    }
  }

  std::vector<Buffer> swap_blocks(const std::vector<std::vector<StoredBlock>>& asked,
                                  std::size_t round) {
    const std::vector<Rank>& members = WorldAccess::members(world_);
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (Rank rank = 0; rank < world_.size(); ++rank) {
      if (round >= asked[rank].size()) continue;
      const StoredBlock& block = asked[rank][round];
      const Rank server = holder_of(block.shard, rank);
      if (rank == world_.rank())
        receives.push_back({members[server], Buffer::allocate(block.bytes)});
      if (server != world_.rank()) continue;
      // If the read fails, zeros are sent, and the receiver reports the shard for its wrong
      // checksum.
      std::string bytes(block.bytes, '\0');
      attempt([&] { bytes = read(block); });
      sends.push_back({members[rank], Buffer::copy_of(std::as_bytes(std::span(bytes)))});
    }
    if (sends.empty() && receives.empty()) return {};
    RankContext& rank_context = *WorldAccess::rank_context(world_);
    return rank_context
        .wait(rank_context.submit([=](Collectives& collectives) {
          return collectives.exchange({members}, sends, receives, {.label = "saved state"});
        }))
        .received;
  }

  const World& world_;
  const ShardSet& shards_;
  /// For each shard, the ranks that can read it, in rising order.
  std::vector<std::vector<Rank>> holders_;
  std::map<std::size_t, ShardFile> files_;
  std::optional<Contents> contents_;
  std::exception_ptr failure_;
};

}  // namespace

std::optional<std::string> load_state(const World& world, const ShardSet& shards,
                                      const SavedState& state) {
  StateLoader loader(world, shards);
  std::optional<std::string> problem = loader.read_headers();
  if (problem) return problem;
  std::vector<StateTensor> wanted;
  try {
    wanted = state.to_load(loader.contents(), shards.count);
  } catch (const UsageError& misfit) {
    refuse(shards.name, fmt::format("cannot be loaded: {}", misfit.what()));
  }
  state.load([&] { problem = loader.fill(wanted); });
  if (problem) return problem;
  for (const StateTensor& tensor : wanted) {
    if (tensor.assign) tensor.assign(tensor.values.view(tensor.shape));
  }
  return std::nullopt;
}

}  // namespace stretto::detail::inline training

#include "stretto/strategies/optim/owners.hpp"

#include <numeric>

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

namespace stretto::detail::inline strategies {
namespace {

at::Tensor gather_layouts(const EngineContext& context) {
  std::vector<std::int64_t> own;
  for (const Parameter& parameter : context.table.parameters) {
    const Range piece = context.table.piece(parameter).in_parameter;
    own.insert(own.end(), {piece.begin, piece.count});
  }
  own.push_back(context.everyone.rank());
  return context.mesh.data.all_gather(context.mesh.tensor.all_gather(at::tensor(own)))
      .flatten(0, 1);
}

std::vector<Rank> ranks_in(const at::Tensor& layout) {
  const at::Tensor ranks = layout.select(1, -1).to(at::kInt);
  return {ranks.const_data_ptr<int>(), ranks.const_data_ptr<int>() + ranks.numel()};
}

/// The parts of one all-to-all. Both lists are filled in the order of the ranks.
class PartExchange {
 public:
  explicit PartExchange(const World& ranks)
      : ranks_(ranks), send_rows_(ranks.size()), receive_rows_(ranks.size()) {}

  void send(Rank to, const at::Tensor& part) {
    send_rows_[to] += part.numel();
    sent_.push_back(part.to(ranks_.device()));
  }

  /// Returns the place of this part among those that run() returns.
  Index expect(Rank from, std::int64_t count) {
    receive_rows_[from] += count;
    counts_.push_back(count);
    return counts_.size() - 1;
  }

  std::vector<at::Tensor> run(const at::TensorOptions& options) && {
    sent_.push_back(at::empty({0}, options));
    const at::Tensor joined = at::cat(std::exchange(sent_, {}));
    return ranks_.all_to_all(joined, send_rows_, receive_rows_).split_with_sizes(counts_);
  }

 private:
  const World& ranks_;
  std::vector<at::Tensor> sent_;
  std::vector<std::int64_t> send_rows_, receive_rows_, counts_;
};

}  // namespace

Owners::Owners(const EngineContext& context)
    : context_(context),
      layout_(gather_layouts(context)),
      ranks_(context.everyone.subset(ranks_in(layout_))) {}

Range Owners::piece_of(Rank rank, Index parameter) const {
  const auto* piece =
      layout_.const_data_ptr<std::int64_t>() + (rank * layout_.size(1)) + (2 * parameter);
  return {piece[0], piece[1]};
}

// The owner's own shard group has the whole.
bool Owners::sends(Rank from, Rank owner, Index parameter) const {
  const int tensor = context_.mesh.tensor.size();
  const int group = tensor * context_.data_groups.shards();
  return from / group == owner / group &&
         (context_.table.parameters[parameter].shard_spec || from % tensor == owner % tensor);
}

at::Tensor Owners::share_of(Rank rank, Index parameter, const at::Tensor& whole) const {
  const int tensor = context_.mesh.tensor.size();
  const std::optional<ShardSpec>& spec = context_.table.parameters[parameter].shard_spec;
  return spec ? spec->view_of(whole, {rank % tensor, tensor}) : whole;
}

// The dearest goes first, to the rank with the least so far. The cost is that of a matrix's product
// with its transpose.
std::vector<std::vector<Index>> Owners::deal(const std::vector<Index>& parameters) const {
  const auto cost = [&](Index place) {
    const std::vector<std::int64_t>& shape =
        context_.table.parameters[parameters[place]].info.shape;
    return c10::multiply_integers(shape) * (shape.empty() ? 1 : std::ranges::min(shape));
  };
  std::vector<Index> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, cost);
  std::vector<std::int64_t> loads(ranks_.size());
  std::vector<std::vector<Index>> owned(ranks_.size());
  for (const Index place : order) {
    const auto least = std::ranges::min_element(loads);
    *least += cost(place);
    owned[least - loads.begin()].push_back(place);
  }
  return owned;
}

std::vector<at::Tensor> Owners::map(const std::vector<Index>& parameters,
                                    const std::vector<at::Tensor>& pieces,
                                    const Compute& compute) const {
  if (parameters.empty()) return {};
  const Rank self = ranks_.rank();
  const int tensor = context_.mesh.tensor.size();
  const auto options = context_.on_device(pieces.front().scalar_type());
  const std::vector<std::vector<Index>> owned = deal(parameters);

  PartExchange inward(ranks_);
  // By place in `parameters` and tensor rank: the parts that make up its share.
  std::map<Index, std::map<int, std::vector<Index>>> parts;
  for (Rank peer = 0; peer < ranks_.size(); ++peer) {
    for (const Index place : owned[peer]) {
      if (sends(self, peer, parameters[place])) inward.send(peer, pieces[place]);
    }
    for (const Index place : owned[self]) {
      if (!sends(peer, self, parameters[place])) continue;
      const std::int64_t count = piece_of(peer, parameters[place]).count;
      parts[place][peer % tensor].push_back(inward.expect(peer, count));
    }
  }

  // By place and tensor rank: its share of the result, flattened.
  std::map<Index, std::vector<at::Tensor>> results;
  const std::vector<at::Tensor> received = std::move(inward).run(options);
  for (const auto& [place, shares] : parts) {
    const Index index = parameters[place];
    const at::Tensor whole = at::empty(context_.table.parameters[index].info.shape, options);
    for (const auto& [rank, numbers] : shares) {
      std::vector<at::Tensor> own;
      for (const Index number : numbers) own.push_back(received[number]);
      const at::Tensor share = share_of(rank, index, whole);
      share.copy_(at::cat(own).view(share.sizes()));
    }
    const at::Tensor result = compute(index, whole).contiguous();
    for (Rank rank = 0; rank < tensor; ++rank) {
      results[place].push_back(share_of(rank, index, result).flatten());
    }
  }

  PartExchange outward(ranks_);
  std::vector<Index> numbers(parameters.size());
  for (Rank peer = 0; peer < ranks_.size(); ++peer) {
    for (const Index place : owned[self]) {
      outward.send(peer, piece_of(peer, parameters[place]).of(results[place][peer % tensor]));
    }
    for (const Index place : owned[peer]) {
      numbers[place] = outward.expect(peer, pieces[place].numel());
    }
  }
  const std::vector<at::Tensor> returned = std::move(outward).run(options);
  std::vector<at::Tensor> own;
  own.reserve(numbers.size());
  for (const Index number : numbers) own.push_back(returned[number]);
  return own;
}

}  // namespace stretto::detail::inline strategies

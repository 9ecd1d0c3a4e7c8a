// Computes a function of whole tensors that lie in pieces, each tensor on one rank alone. One
// exchange takes the pieces to those owners, and another takes the results back.
#pragma once

#include <functional>
#include <vector>

#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

/// All data and tensor ranks of a pipeline stage make one, and call it, together.
class Owners {
 public:
  /// Takes a tensor of the parameter's whole shape, and returns one of that shape and type.
  using Compute = std::function<at::Tensor(Index parameter, const at::Tensor& whole)>;

  explicit Owners(const EngineContext& context);

  /// Each of `pieces` is cut as its parameter is, and all have one type. Returns this rank's pieces
  /// of the results, on the device.
  std::vector<at::Tensor> map(const std::vector<Index>& parameters,
                              const std::vector<at::Tensor>& pieces, const Compute& compute) const;

 private:
  /// Ranks are numbered by their data rank, and then by their tensor rank.
  Range piece_of(Rank rank, Index parameter) const;
  bool sends(Rank from, Rank owner, Index parameter) const;
  /// A view of the elements that this rank's tensor rank has.
  at::Tensor share_of(Rank rank, Index parameter, const at::Tensor& whole) const;
  /// By rank, the places in `parameters` of those that it owns.
  std::vector<std::vector<Index>> deal(const std::vector<Index>& parameters) const;

  const EngineContext& context_;
  /// A row for each rank: the begin and count of each of its pieces, then its number in the engine.
  const at::Tensor layout_;
  const World ranks_;
};

}  // namespace stretto::detail::inline strategies

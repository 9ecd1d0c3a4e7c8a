// A World's collectives as operators of autograd. Each call's backward is its adjoint, so a rank's
// input gets the gradient of the sum of all ranks' losses. world.hpp says what each call does.
#pragma once

#include <functional>
#include <string>

#include "stretto/tensors/communicator.hpp"

namespace stretto::detail::inline tensors {

struct TensorGroup {
  /// Gives the gradient of a call's input. It is a collective too.
  using Adjoint = std::function<at::Tensor(const TensorGroup& peers, const at::Tensor& gradient)>;

  Pending all_reduce(const at::Tensor& tensor, Reduction reduction) const;
  Pending reduce(const at::Tensor& tensor, Rank root, Reduction reduction) const;
  Pending broadcast(const at::Tensor& tensor, Rank root) const;
  Pending all_gather(const at::Tensor& tensor) const;
  Pending reduce_scatter(const at::Tensor& tensor, Reduction reduction) const;
  Pending gather(const at::Tensor& tensor, Rank root) const;
  Pending scatter(const at::Tensor& tensor, Rank root) const;
  Pending all_to_all(const at::Tensor& tensor, at::IntArrayRef send_rows,
                     at::IntArrayRef receive_rows) const;

  int size() const { return static_cast<int>(group.members.size()); }
  /// Its calls are labelled with the type and that shape, so ranks that differ in them are told so.
  Communicator comparing(const at::Tensor& tensor, at::IntArrayRef shape) const;
  Communicator comparing(const at::Tensor& tensor) const;
  /// Makes the call, and gives `output` its place in the graph if there is an adjoint. `output` is
  /// the input itself if the call is in place.
  Pending start(const std::function<Work()>& call, const at::Tensor& input, at::Tensor output,
                Adjoint adjoint) const;

  std::shared_ptr<RankContext> rank_context;
  Group group;
  Rank rank = 0;
  /// In backward, it says which call's gradient this is, so that ranks cannot mix up two.
  std::string purpose;
};

bool needs_gradient(const at::Tensor& tensor);

/// Its wait() gives `output`.
Pending pending(const Work& work, at::Tensor output = {});

}  // namespace stretto::detail::inline tensors

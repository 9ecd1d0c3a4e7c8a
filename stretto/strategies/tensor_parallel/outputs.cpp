// What losses need of outputs that are split. Every rank gets the whole value, and the gradient of
// its own share, so backward sends nothing.
#include <ATen/ATen.h>

#include "stretto/strategies/layers.hpp"
#include "stretto/strategies/tensor_parallel/chunked_loss.hpp"
#include "stretto/strategies/tensor_parallel/transfers.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto {
namespace {

using detail::ignored_target;

struct Extent {
  std::int64_t before = 0;
  std::int64_t whole = 0;
};

// On the host, so that it does not wait for a device.
Extent locate(const World& ranks, std::int64_t own) {
  const at::Tensor all = ranks.all_gather(at::tensor(own));
  return {all.slice(0, 0, ranks.rank()).sum().item<std::int64_t>(), all.sum().item<std::int64_t>()};
}

}  // namespace

at::Tensor split_cross_entropy(const World& tensor_ranks, const at::Tensor& logits,
                               const at::Tensor& targets) {
  const at::Tensor rows =
      logits.flatten(0, -2).to(at::promote_types(logits.scalar_type(), at::kFloat));
  const at::Tensor ids = targets.flatten();
  if (tensor_ranks.size() == 1) {
    return at::cross_entropy_loss(rows, ids, {}, at::Reduction::Sum, ignored_target);
  }
  const Extent extent = locate(tensor_ranks, rows.size(1));
  const at::Tensor is_ignored = ids == ignored_target;
  detail::assert_on_device((is_ignored | ((ids >= 0) & (ids < extent.whole))).all(),
                           "a target is outside the vocabulary");
  const at::Tensor own_ids = ids - extent.before;
  const at::Tensor is_elsewhere = (own_ids < 0) | (own_ids >= rows.size(1));
  const at::Tensor picked = rows.gather(1, own_ids.masked_fill(is_elsewhere, 0).unsqueeze(1))
                                .squeeze(1)
                                .masked_fill(is_elsewhere, 0);
  const at::Tensor own_mass = rows.logsumexp(1);

  const at::Tensor all = tensor_ranks.all_gather(at::stack({own_mass, picked}).detach());
  const at::Tensor mass = all.select(1, 0).logsumexp(0);
  // It has the gradient of the loss with respect to this rank's logits.
  const at::Tensor local = ((own_mass.detach() - mass).exp() * own_mass) - picked;
  const at::Tensor losses = mass - all.select(1, 1).sum(0) + (local - local.detach());
  return losses.masked_fill(is_ignored, 0).sum();
}

// The step sums the gradients of parameters that are not split, so backward sends nothing here.
at::Tensor split_sequence(const World& tensor_ranks, const at::Tensor& whole) {
  return detail::parts_of_sequence(whole, tensor_ranks.size()).select(-3, tensor_ranks.rank());
}

at::Tensor join_split(const World& tensor_ranks, const at::Tensor& share, std::int64_t dimension) {
  if (tensor_ranks.size() == 1) return share;
  const std::int64_t own = share.size(dimension);
  const Extent extent = locate(tensor_ranks, own);
  std::vector<std::int64_t> shape = share.sizes().vec();
  shape[at::maybe_wrap_dim(dimension, share.dim())] = extent.whole;
  const at::Tensor whole = at::zeros(shape, share.options());
  whole.narrow(dimension, extent.before, own).copy_(share.detach());
  tensor_ranks.all_reduce(whole);
  return whole.slice_scatter(share, dimension, extent.before, extent.before + own);
}

}  // namespace stretto

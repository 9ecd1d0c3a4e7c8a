// A group's collectives, on tensors. World and the torch.distributed back end are thin over it.
//
// A call takes dense tensors of any type and strides, on the CPU or the rank's GPU. It uses a
// contiguous tensor's own memory, and goes through a copy for any other. Only the elements count,
// in their logical order, and not the shapes. It knows nothing of autograd. Ranks are numbered
// within the group. Bad arguments throw UsageError before anything is sent.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stretto/tensors/rank_context.hpp"

namespace stretto::detail::inline tensors {

class Reducer;

/// A call that has been made. Leave its tensors alone until wait() has returned. Copies share the
/// call, and any thread may use them.
class Work {
 public:
  /// Settles once wait() would not block, on the loop.
  const Future<>& ready() const;
  /// Whether it is ready and, on a GPU, has run there, with all that wait() has added.
  bool has_ended() const;

  /// Starts the timeout of a send or a receive. The two waits do so too.
  void mark_awaited() const;
  /// False if it is not ready in that time.
  bool wait_for(Duration timeout) const;
  /// Throws the call's failure. On a GPU it orders the caller's stream after the call, and does not
  /// wait for the device.
  void wait() const;
  /// The sender, once a receive has been waited for.
  Rank source() const;

 private:
  friend class Communicator;
  struct State;

  explicit Work(std::shared_ptr<RankContext> rank_context);

  // These give the memory that the call uses for a tensor.
  Buffer read(const at::Tensor& tensor);
  Buffer write(const at::Tensor& tensor);
  Buffer update(const at::Tensor& tensor);
  /// Has wait() run `step`, which uses these tensors, after the steps given before.
  Work& then(std::vector<at::Tensor> tensors, std::function<void()> step);
  Work& from(std::function<Rank()> source);
  /// Ready once the call is awaited.
  Future<> awaited();
  Work& start(const Future<Ready>& launched);

  std::shared_ptr<State> state_;
};

struct TensorTransfer {
  Rank peer = 0;
  at::Tensor tensor;
};

/// A small value, which may be made for each call. Those of one Group are the same communicator.
class Communicator {
 public:
  /// The options apply to each call.
  Communicator(std::shared_ptr<RankContext> rank_context, Group group, CallOptions options = {});

  Rank rank() const { return rank_; }
  int size() const { return static_cast<int>(group_.members.size()); }

  /// In place.
  Work all_reduce(const at::Tensor& tensor, Reduction reduction) const;
  /// In place on `root`. The others' tensors stay as they are.
  Work reduce(const at::Tensor& tensor, Reduction reduction, Rank root) const;
  /// In place.
  Work broadcast(const at::Tensor& tensor, Rank root) const;
  /// `whole` has size() times the elements of `shard`.
  Work all_gather(const at::Tensor& whole, const at::Tensor& shard) const;
  Work reduce_scatter(const at::Tensor& shard, const at::Tensor& whole, Reduction reduction) const;
  /// These two have a part for each rank, and the parts may differ in size.
  Work all_gather(at::TensorList parts, const at::Tensor& own) const;
  Work reduce_scatter(const at::Tensor& own, at::TensorList parts, Reduction reduction) const;
  /// Only `root` gives parts.
  Work gather(at::TensorList parts, const at::Tensor& own, Rank root) const;
  Work scatter(const at::Tensor& own, at::TensorList parts, Rank root) const;
  /// Sends input i to rank i, and receives output i from it.
  Work all_to_all(at::TensorList outputs, at::TensorList inputs) const;
  Work barrier() const;

  /// On the CPU, a message matches the oldest receive that has its tag, and a receive may name no
  /// rank. On a GPU, the messages between two ranks match in order, and tags are not used.
  Work send(const at::Tensor& tensor, Rank to, int tag) const;
  Work receive(const at::Tensor& tensor, std::optional<Rank> from, int tag) const;
  /// Sends and receives as one call, so that opposing transfers on a GPU cannot deadlock. Only the
  /// ranks named take part.
  Work exchange(const std::vector<TensorTransfer>& sends,
                const std::vector<TensorTransfer>& receives) const;

 private:
  Rank member(Rank rank) const;
  Rank peer(Rank rank) const;
  Communicator pair_with(Rank rank) const;
  // These add to the label what the call's signature would not say, so that ranks compare it too.
  Communicator noting(std::string_view note) const;
  Communicator noting(const Reducer& reducer) const;
  CallOptions options_for(const at::Tensor& tensor, bool has_dtype = true) const;
  /// Runs `call(collectives, group)` on the loop.
  template <class Call>
  Future<Ready> submit(Call call) const;
  void check_equal_parts(at::TensorList parts, const at::Tensor& own, Rank root) const;
  void check_whole(const at::Tensor& whole, const at::Tensor& shard) const;

  std::shared_ptr<RankContext> rank_context_;
  Group group_;
  CallOptions options_;
  Rank rank_;
};

/// Returns the tensor, or throws UsageError if no call could take it.
const at::Tensor& dense(const at::Tensor& tensor);

/// Views of consecutive runs of rows, one for each of `ranks`. With no counts, the runs are equal.
/// Throws UsageError unless they add up.
std::vector<at::Tensor> split_rows(const at::Tensor& tensor, at::IntArrayRef counts, int ranks);

}  // namespace stretto::detail::inline tensors

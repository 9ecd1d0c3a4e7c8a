// This process's place in a job, and the collectives between its ranks.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "stretto/runtime/device.hpp"
#include "stretto/runtime/system.hpp"
#include "stretto/tensors/tensor_codec.hpp"
#include "stretto/transports/dtype.hpp"

namespace stretto {

/// The result of a collective that is still running.
class [[nodiscard]] Pending {
 public:
  explicit Pending(std::function<at::Tensor()> finish, Future<> ready = {},
                   std::function<void()> on_awaited = {})
      : finish_(std::move(finish)), ready_(std::move(ready)), on_awaited_(std::move(on_awaited)) {}

  /// Whether wait() would return without waiting for other ranks.
  bool is_ready() const { return ready_.ready(); }

  /// Returns the result, or throws the job's failure. On a GPU it orders the caller's stream after
  /// the collective, and does not wait for the device.
  at::Tensor wait() {
    if (finish_) result_ = finish_();
    finish_ = nullptr;
    return result_;
  }

  /// In an actor, `co_await` takes the place of wait().
  bool await_ready() const { return is_ready(); }
  template <class P>
  void await_suspend(std::coroutine_handle<P> waiter) const {
    awaited().await_suspend(waiter);
  }
  at::Tensor await_resume() { return wait(); }

  /// Settles once wait() would not block. A send's or a receive's timeout runs from now.
  const Future<>& awaited() const {
    if (on_awaited_) on_awaited_();
    return ready_;
  }

 private:
  std::function<at::Tensor()> finish_;
  Future<> ready_;
  std::function<void()> on_awaited_;
  at::Tensor result_;
};

namespace detail::inline transports {
enum class Lane;
}

namespace detail::inline tensors {
class RankContext;
struct WorldAccess;
}  // namespace detail::inline tensors

struct WorldOptions {
  DeviceChoice device = DeviceChoice::automatic;
  /// A promise that nothing else in the process calls NCCL. Stretto's calls may then return before
  /// their collectives are launched, which saves the host some time.
  bool is_only_nccl_user = false;
};

/// A handle to some ranks of a job, this one among them: all of them, or a subset(). The process
/// leaves the job when its last handle and engine are gone, and waits there for the other ranks.
///
/// Every rank of a World makes the same collective calls in the same order, from one thread at a
/// time. Ranks that differ get an error that names them. An actor's calls have an order of their
/// own: they meet those of the actors that have the same name on the other ranks.
class World {
 public:
  /// Joins the job that launched this process. Started by hand, it is a job of one rank.
  static World join(const WorldOptions& options = {});

  /// This rank's number in this World.
  Rank rank() const;
  int size() const;
  /// Its number among the job's ranks on this host.
  int local_rank() const;
  at::Device device() const;
  /// How often this rank has been started again.
  int restarts() const;
  /// The ranks of this World that `--independent` names.
  std::vector<Rank> independent() const;
  /// For a program without an engine: fires the faults that `--fault` aims at that step.
  void mark_step(std::int64_t step) const;

  /// The World of these ranks, numbered in the order given. Only they call it.
  World subset(const std::vector<Rank>& ranks) const;

  /// This process's actors. They are addressed by the ranks of the whole job. Once this has been
  /// called, blocking collectives no longer run the loop on the caller's thread, so small ones take
  /// longer.
  System& actors() const;

  /// In place.
  void all_reduce(const at::Tensor& tensor, Reduction reduction = Reduction::sum) const;
  /// In place.
  void broadcast(const at::Tensor& tensor, Rank root) const;
  /// Every rank's tensor, stacked along a new first dimension.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  /// Row `rank()` of the combined tensors, whose first dimension is `size()`.
  at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction reduction = Reduction::sum) const;
  /// In place on `root`. The other ranks' tensors keep their values.
  void reduce(const at::Tensor& tensor, Rank root, Reduction reduction = Reduction::sum) const;
  /// As all_gather on `root`. The other ranks get a tensor of no rows.
  at::Tensor gather(const at::Tensor& tensor, Rank root) const;
  /// Row `rank()` of the tensor that `root` has. Every rank gives one of that shape.
  at::Tensor scatter(const at::Tensor& tensor, Rank root) const;
  /// Sends the next `send_rows[i]` rows to each rank i, and returns the `receive_rows[i]` rows that
  /// it sends back, in the order of the ranks. Without counts, the parts are equal.
  at::Tensor all_to_all(const at::Tensor& tensor, at::IntArrayRef send_rows = {},
                        at::IntArrayRef receive_rows = {}) const;
  void barrier() const;

  /// These write into a tensor that the caller has. No gradient can flow through them.
  void all_gather_into(const at::Tensor& output, const at::Tensor& tensor) const;
  void reduce_scatter_into(const at::Tensor& output, const at::Tensor& tensor,
                           Reduction reduction = Reduction::sum) const;
  void all_to_all_into(const at::Tensor& output, const at::Tensor& tensor,
                       at::IntArrayRef send_rows = {}, at::IntArrayRef receive_rows = {}) const;

  /// Only these two ranks take part, and only the values travel. It returns once they have been
  /// received. On the CPU a message matches by its tag, and on a GPU by its order.
  void send(const at::Tensor& tensor, Rank to, int tag = 0) const;
  /// Fills the tensor, and returns the sender. On the CPU, `from` may be left open.
  Rank receive(const at::Tensor& tensor, std::optional<Rank> from = {}, int tag = 0) const;

  /// Leave the tensors alone until the result has been waited for.
  Pending all_reduce_async(const at::Tensor& tensor, Reduction reduction = Reduction::sum) const;
  Pending broadcast_async(const at::Tensor& tensor, Rank root) const;
  Pending all_gather_async(const at::Tensor& tensor) const;
  Pending reduce_scatter_async(const at::Tensor& tensor,
                               Reduction reduction = Reduction::sum) const;
  Pending reduce_async(const at::Tensor& tensor, Rank root,
                       Reduction reduction = Reduction::sum) const;
  Pending gather_async(const at::Tensor& tensor, Rank root) const;
  Pending scatter_async(const at::Tensor& tensor, Rank root) const;
  Pending all_to_all_async(const at::Tensor& tensor, at::IntArrayRef send_rows = {},
                           at::IntArrayRef receive_rows = {}) const;
  Pending barrier_async() const;
  Pending all_gather_into_async(const at::Tensor& output, const at::Tensor& tensor) const;
  Pending reduce_scatter_into_async(const at::Tensor& output, const at::Tensor& tensor,
                                    Reduction reduction = Reduction::sum) const;
  Pending all_to_all_into_async(const at::Tensor& output, const at::Tensor& tensor,
                                at::IntArrayRef send_rows = {},
                                at::IntArrayRef receive_rows = {}) const;
  Pending send_async(const at::Tensor& tensor, Rank to, int tag = 0) const;
  Pending receive_async(const at::Tensor& tensor, Rank from, int tag = 0) const;

 private:
  friend struct detail::WorldAccess;

  /// A handle that does not keep the process in its job, for what the rank itself owns.
  friend World unowned(const World& world) {
    World handle = world;
    handle.rank_context_ = {std::shared_ptr<void>(), world.rank_context_.get()};
    return handle;
  }
  World(std::shared_ptr<detail::RankContext> rank_context, std::vector<Rank> members,
        detail::Lane lane);

  std::shared_ptr<detail::RankContext> rank_context_;
  std::vector<Rank> members_;
  detail::Lane lane_;
  Rank rank_;
  /// Its calls are in the program's order, even if an actor makes them.
  bool is_programs_ = false;
};

/// Joins the job, calls `body`, leaves, and returns an exit status for main: 0, 2 after a
/// UsageError, or else 1. What `body` throws leads the job's report and reaches every rank.
int run(const std::function<void(World&)>& body, const WorldOptions& options = {});

}  // namespace stretto

#include "stretto/tensors/world.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include <fmt/ranges.h>

#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/runtime/support/hash.hpp"
#include "stretto/tensors/collectives/differentiable.hpp"

namespace stretto {
namespace {

using detail::pending;
using detail::RankContext;
using detail::WorldAccess;

detail::TensorGroup tensor_group(const World& world) {
  return {WorldAccess::rank_context(world), WorldAccess::group(world), world.rank()};
}

detail::Communicator communicator_of(const World& world) {
  return {WorldAccess::rank_context(world), WorldAccess::group(world)};
}

/// For a call that writes into the caller's tensor.
detail::Communicator without_gradient(const World& world, const at::Tensor& input,
                                      std::string_view call) {
  if (detail::needs_gradient(input)) {
    throw UsageError(fmt::format(
        "{0}_into would drop the gradient of its input: detach that, or call {0}", call));
  }
  return communicator_of(world);
}

/// Makes the call and waits for it, with the loop running on this thread meanwhile.
template <class Call>
auto blocking(const World& world, const Call& call) {
  const detail::InlineProgress inline_progress(
      WorldAccess::rank_context(world)->runtime().scope().loop());
  return call().wait();
}

}  // namespace

World::World(std::shared_ptr<RankContext> rank_context, std::vector<Rank> members,
             detail::Lane lane)
    : rank_context_(std::move(rank_context)),
      members_(std::move(members)),
      lane_(lane),
      rank_(
          static_cast<Rank>(std::ranges::find(members_, rank_context_->runtime().position().rank) -
                            members_.begin())) {}

World WorldAccess::of(std::shared_ptr<RankContext> rank_context, std::vector<Rank> members) {
  if (members.empty()) {
    members.resize(rank_context->runtime().position().size);
    std::iota(members.begin(), members.end(), 0);
  }
  return {std::move(rank_context), std::move(members), Lane::general};
}

detail::Group WorldAccess::group(const World& world) {
  const std::string* actor = world.is_programs_ ? nullptr : current_actor();
  if (!world.is_programs_ && !actor && world.size() > 1) ++world.rank_context_->programs_calls;
  return {world.members_, world.lane_, actor ? hash_bytes(*actor) : 0, actor != nullptr};
}

World World::join(const WorldOptions& options) {
  return WorldAccess::of(std::make_shared<RankContext>(options));
}

Rank World::rank() const { return rank_; }
int World::size() const { return static_cast<int>(members_.size()); }
int World::local_rank() const { return rank_context_->runtime().position().local_rank; }
at::Device World::device() const { return rank_context_->device(); }

int World::restarts() const { return rank_context_->runtime().restarts(); }

std::vector<Rank> World::independent() const {
  std::vector<Rank> ranks;
  for (Rank rank = 0; rank < size(); ++rank) {
    if (std::ranges::count(rank_context_->runtime().independent(), members_[rank]) > 0)
      ranks.push_back(rank);
  }
  return ranks;
}

void World::mark_step(std::int64_t step) const {
  rank_context_->runtime().reach(detail::FaultPoint::step, step);
}

// A user's actor may depend on which thread runs it, if only through LibTorch's thread-local modes.
System& World::actors() const {
  rank_context_->runtime().forbid_inline_progress();
  return rank_context_->runtime().system();
}

World World::subset(const std::vector<Rank>& ranks) const {
  const std::set<Rank> distinct(ranks.begin(), ranks.end());
  if (!distinct.contains(rank_) || distinct.size() != ranks.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= size()) {
    throw UsageError(fmt::format(
        "rank {} asked for the subset {}: give distinct ranks below {}, the caller among them",
        rank_, ranks, size()));
  }
  std::vector<Rank> members;
  members.reserve(ranks.size());
  for (const Rank rank : ranks) members.push_back(members_[rank]);
  World subset(rank_context_, std::move(members), lane_);
  subset.is_programs_ = is_programs_;
  return subset;
}

Pending World::all_reduce_async(const at::Tensor& tensor, Reduction reduction) const {
  return tensor_group(*this).all_reduce(tensor, reduction);
}

Pending World::broadcast_async(const at::Tensor& tensor, Rank root) const {
  return tensor_group(*this).broadcast(tensor, root);
}

Pending World::all_gather_async(const at::Tensor& tensor) const {
  return tensor_group(*this).all_gather(tensor);
}

Pending World::reduce_scatter_async(const at::Tensor& tensor, Reduction reduction) const {
  return tensor_group(*this).reduce_scatter(tensor, reduction);
}

Pending World::reduce_async(const at::Tensor& tensor, Rank root, Reduction reduction) const {
  return tensor_group(*this).reduce(tensor, root, reduction);
}

Pending World::gather_async(const at::Tensor& tensor, Rank root) const {
  return tensor_group(*this).gather(tensor, root);
}

Pending World::scatter_async(const at::Tensor& tensor, Rank root) const {
  return tensor_group(*this).scatter(tensor, root);
}

Pending World::all_to_all_async(const at::Tensor& tensor, at::IntArrayRef send_rows,
                                at::IntArrayRef receive_rows) const {
  return tensor_group(*this).all_to_all(tensor, send_rows, receive_rows);
}

Pending World::barrier_async() const { return pending(communicator_of(*this).barrier()); }

Pending World::all_gather_into_async(const at::Tensor& output, const at::Tensor& tensor) const {
  return pending(without_gradient(*this, tensor, "all_gather").all_gather(output, tensor), output);
}

Pending World::reduce_scatter_into_async(const at::Tensor& output, const at::Tensor& tensor,
                                         Reduction reduction) const {
  return pending(
      without_gradient(*this, tensor, "reduce_scatter").reduce_scatter(output, tensor, reduction),
      output);
}

Pending World::all_to_all_into_async(const at::Tensor& output, const at::Tensor& tensor,
                                     at::IntArrayRef send_rows,
                                     at::IntArrayRef receive_rows) const {
  return pending(without_gradient(*this, tensor, "all_to_all")
                     .all_to_all(detail::split_rows(output, receive_rows, size()),
                                 detail::split_rows(tensor, send_rows, size())),
                 output);
}

Pending World::send_async(const at::Tensor& tensor, Rank to, int tag) const {
  return pending(communicator_of(*this).send(tensor, to, tag), tensor);
}

Pending World::receive_async(const at::Tensor& tensor, Rank from, int tag) const {
  return pending(communicator_of(*this).receive(tensor, from, tag), tensor);
}

void World::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  blocking(*this, [&] { return all_reduce_async(tensor, reduction); });
}

void World::broadcast(const at::Tensor& tensor, Rank root) const {
  blocking(*this, [&] { return broadcast_async(tensor, root); });
}

at::Tensor World::all_gather(const at::Tensor& tensor) const {
  return blocking(*this, [&] { return all_gather_async(tensor); });
}

at::Tensor World::reduce_scatter(const at::Tensor& tensor, Reduction reduction) const {
  return blocking(*this, [&] { return reduce_scatter_async(tensor, reduction); });
}

void World::reduce(const at::Tensor& tensor, Rank root, Reduction reduction) const {
  blocking(*this, [&] { return reduce_async(tensor, root, reduction); });
}

at::Tensor World::gather(const at::Tensor& tensor, Rank root) const {
  return blocking(*this, [&] { return gather_async(tensor, root); });
}

at::Tensor World::scatter(const at::Tensor& tensor, Rank root) const {
  return blocking(*this, [&] { return scatter_async(tensor, root); });
}

at::Tensor World::all_to_all(const at::Tensor& tensor, at::IntArrayRef send_rows,
                             at::IntArrayRef receive_rows) const {
  return blocking(*this, [&] { return all_to_all_async(tensor, send_rows, receive_rows); });
}

void World::barrier() const {
  blocking(*this, [&] { return barrier_async(); });
}

void World::all_gather_into(const at::Tensor& output, const at::Tensor& tensor) const {
  blocking(*this, [&] { return all_gather_into_async(output, tensor); });
}

void World::reduce_scatter_into(const at::Tensor& output, const at::Tensor& tensor,
                                Reduction reduction) const {
  blocking(*this, [&] { return reduce_scatter_into_async(output, tensor, reduction); });
}

void World::all_to_all_into(const at::Tensor& output, const at::Tensor& tensor,
                            at::IntArrayRef send_rows, at::IntArrayRef receive_rows) const {
  blocking(*this, [&] { return all_to_all_into_async(output, tensor, send_rows, receive_rows); });
}

void World::send(const at::Tensor& tensor, Rank to, int tag) const {
  blocking(*this, [&] { return send_async(tensor, to, tag); });
}

Rank World::receive(const at::Tensor& tensor, std::optional<Rank> from, int tag) const {
  std::optional<detail::Work> work;
  blocking(*this, [&] { return work.emplace(communicator_of(*this).receive(tensor, from, tag)); });
  return work.value().source();
}

int run(const std::function<void(World&)>& body, const WorldOptions& options) {
  const auto [status, unreported] = detail::run_in([&] { return World::join(options); }, body);
  if (unreported) fmt::print(stderr, "stretto: {}\n", detail::message_of(unreported));
  return status;
}

detail::RunOutcome detail::run_in(const std::function<World()>& join,
                                  const std::function<void(World&)>& body) {
  std::optional<World> world;
  std::exception_ptr cause;
  int status = 1;
  try {
    body(world.emplace(join()));
    RankContext& rank_context = *WorldAccess::rank_context(*world);
    rank_context.leave();
    return {rank_context.runtime().exit_status()};
  } catch (const UsageError&) {
    cause = std::current_exception();
    status = 2;
  } catch (const c10::Error& error) {
    cause = std::make_exception_ptr(Error(error.what_without_backtrace()));
  } catch (...) {
    cause = std::current_exception();
  }
  const bool is_reported = world ? WorldAccess::rank_context(*world)->fail(cause)
                                 : detail::is_a<detail::Reported>(cause);
  return {status, is_reported ? nullptr : cause};
}

}  // namespace stretto

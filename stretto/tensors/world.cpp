#include "stretto/tensors/world.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include "stretto/runtime/asio_loop.hpp"
#include "stretto/runtime/attendance.hpp"
#include "stretto/tensors/site.hpp"
#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto {
namespace {

using detail::Attendance;
using detail::CallOptions;
using detail::Collectives;
using detail::DType;
using detail::Group;
using detail::Site;

at::Tensor packed(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    throw UsageError("a collective takes a tensor that is defined and dense");
  }
  return tensor.detach().contiguous();
}

// The label is part of a call's fingerprint, so ranks whose tensors differ only in shape or type
// are told so.
CallOptions labelled(const at::Tensor& tensor) {
  return {.label = fmt::format("{}{}", c10::toString(tensor.scalar_type()), tensor.sizes().vec())};
}

Pending result_in(std::shared_ptr<Site> site, Future<Buffer> call, at::Tensor result,
                  at::Tensor target = {}) {
  if (!result.is_cpu()) site->await_launches();
  return Pending([=] {
    site->receive(call);
    if (!target.defined()) return result;
    if (!target.is_contiguous()) target.detach().copy_(result);
    return target;
  });
}

}  // namespace

World::World(std::shared_ptr<Site> site, std::vector<Rank> members, detail::Lane lane)
    : site_(std::move(site)),
      members_(std::move(members)),
      lane_(lane),
      rank_(static_cast<Rank>(std::ranges::find(members_, site_->node().placement().rank) -
                              members_.begin())) {}

World World::join(const WorldOptions& options) {
  auto site = std::make_shared<Site>(options);
  std::vector<Rank> everyone(site->node().placement().size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return {std::move(site), std::move(everyone), detail::Lane::general};
}

Rank World::rank() const { return rank_; }
int World::size() const { return static_cast<int>(members_.size()); }
int World::local_rank() const { return site_->node().placement().local_rank; }
at::Device World::device() const { return site_->device(); }

// Users' actors may depend on their thread, if only through LibTorch's modes.
System& World::actors() const {
  dynamic_cast<detail::AsioLoop&>(site_->node().scope().loop()).admit_stand_ins(false);
  return site_->node().system();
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
  return {site_, std::move(members), lane_};
}

Pending World::all_reduce_async(const at::Tensor& tensor, Reduction reduction) const {
  const at::Tensor data = packed(tensor);
  auto call = [=, group = Group{members_, lane_}, buffer = site_->lend(data),
               options = labelled(data),
               dtype = detail::dtype_of(data.scalar_type())](Collectives& collectives) {
    return collectives.all_reduce(group, buffer, dtype, reduction, options);
  };
  return result_in(site_, site_->submit(call), data, tensor);
}

Pending World::broadcast_async(const at::Tensor& tensor, Rank root) const {
  if (root < 0 || root >= size()) {
    throw UsageError(fmt::format("cannot broadcast from rank {} of {}", root, size()));
  }
  const at::Tensor data = packed(tensor);
  auto call = [=, group = Group{members_, lane_}, buffer = site_->lend(data),
               options = labelled(data)](Collectives& collectives) {
    return collectives.broadcast(group, buffer, DType::uint8, group.members[root], options);
  };
  return result_in(site_, site_->submit(call), data, tensor);
}

Pending World::all_gather_async(const at::Tensor& tensor) const {
  const at::Tensor data = packed(tensor);
  std::vector<std::int64_t> shape = data.sizes().vec();
  shape.insert(shape.begin(), size());
  const at::Tensor result = at::empty(shape, data.options());
  auto call = [group = Group{members_, lane_}, shard = site_->lend(data),
               whole = site_->lend(result), options = labelled(data)](Collectives& collectives) {
    return collectives.all_gather(group, shard, whole, DType::uint8, options);
  };
  return result_in(site_, site_->submit(call), result);
}

Pending World::reduce_scatter_async(const at::Tensor& tensor, Reduction reduction) const {
  const at::Tensor data = packed(tensor);
  if (data.dim() == 0 || data.size(0) != size()) {
    throw UsageError(fmt::format("reduce_scatter on {} ranks needs a tensor of {} rows, not {}",
                                 size(), size(), data.sizes().vec()));
  }
  const at::Tensor result = at::empty(data.sizes().slice(1), data.options());
  // A copy, because the call may use its input as scratch space.
  auto call = [=, group = Group{members_, lane_}, whole = site_->lend(data.clone()),
               shard = site_->lend(result), options = labelled(data),
               dtype = detail::dtype_of(data.scalar_type())](Collectives& collectives) {
    return collectives.reduce_scatter(group, whole, shard, dtype, reduction, options);
  };
  return result_in(site_, site_->submit(call), result);
}

Pending World::barrier_async() const {
  const Future<> call = site_->submit([group = Group{members_, lane_}](Collectives& collectives) {
    return collectives.barrier(group, {});
  });
  return Pending([site = site_, call] {
    site->wait(call);
    return at::Tensor();
  });
}

void World::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  const Attendance attendance(site_->node().scope().loop());
  all_reduce_async(tensor, reduction).wait();
}

void World::broadcast(const at::Tensor& tensor, Rank root) const {
  const Attendance attendance(site_->node().scope().loop());
  broadcast_async(tensor, root).wait();
}

at::Tensor World::all_gather(const at::Tensor& tensor) const {
  const Attendance attendance(site_->node().scope().loop());
  return all_gather_async(tensor).wait();
}

at::Tensor World::reduce_scatter(const at::Tensor& tensor, Reduction reduction) const {
  const Attendance attendance(site_->node().scope().loop());
  return reduce_scatter_async(tensor, reduction).wait();
}

void World::barrier() const {
  const Attendance attendance(site_->node().scope().loop());
  barrier_async().wait();
}

int run(const std::function<void(World&)>& body, const WorldOptions& options) {
  std::optional<World> world;
  std::exception_ptr cause;
  int status = 1;
  try {
    body(world.emplace(World::join(options)));
    detail::Site& site = *detail::WorldAccess::site(*world);
    site.leave();
    return site.node().exit_status();
  } catch (const UsageError&) {
    cause = std::current_exception();
    status = 2;
  } catch (const c10::Error& error) {
    cause = std::make_exception_ptr(Error(error.what_without_backtrace()));
  } catch (...) {
    cause = std::current_exception();
  }
  const bool is_reported = world ? detail::WorldAccess::site(*world)->fail(cause)
                                 : detail::is_a<detail::Reported>(cause);
  if (!is_reported) fmt::print(stderr, "stretto: {}\n", detail::describe(cause));
  return status;
}

}  // namespace stretto

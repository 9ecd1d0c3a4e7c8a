#include "stretto/tensors/world.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stretto/runtime/loop/asio_loop.hpp"
#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto {
namespace {

using detail::CallOptions;
using detail::Collectives;
using detail::DType;
using detail::Group;
using detail::InlineProgress;
using detail::RankContext;

at::Tensor packed(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    throw UsageError("a collective takes a tensor that is defined and dense");
  }
  return tensor.detach().contiguous();
}

// The label is part of a call's signature, so ranks whose tensors differ only in shape or type
// are told so.
CallOptions labelled(const at::Tensor& tensor, std::string_view purpose) {
  return {.label = fmt::format("{}{}{}", purpose, c10::toString(tensor.scalar_type()),
                               tensor.sizes().vec())};
}

struct TensorGroup;
/// Gives the gradient of a call's input. It is a collective too.
using Adjoint = std::function<at::Tensor(const TensorGroup& peers, const at::Tensor& gradient)>;

/// A World's ranks, and their collectives. Each call's backward is its adjoint, so a rank's input
/// gets the gradient of the sum of all ranks' losses.
struct TensorGroup {
  Pending all_reduce(const at::Tensor& tensor, Reduction reduction) const;
  Pending broadcast(const at::Tensor& tensor, Rank root) const;
  Pending all_gather(const at::Tensor& tensor) const;
  Pending reduce_scatter(const at::Tensor& tensor, Reduction reduction) const;

  /// Starts `call`, which fills `result`, and gives `output` its place in the graph if there is an
  /// adjoint. `output` is the input itself if the call is in place.
  template <class Call>
  Pending start(Call call, const at::Tensor& input, const at::Tensor& result, at::Tensor output,
                Adjoint adjoint) const;

  std::shared_ptr<RankContext> rank_context;
  Group group;
  Rank rank = 0;
  /// In backward, it says which call's gradient this is, so that ranks cannot mix up two.
  std::string purpose;
};

TensorGroup tensor_group(const World& world) {
  return {detail::WorldAccess::rank_context(world), detail::WorldAccess::group(world),
          world.rank()};
}

/// What backward needs of a call. It holds the rank weakly, or a graph would keep it in the job.
struct RecordedCall : torch::CustomClassHolder {
  std::weak_ptr<RankContext> rank_context;
  Group group;
  Rank rank = 0;
  Adjoint adjoint;
  /// The call's position in the group's call log. The loop sets it as the call starts.
  std::shared_ptr<std::uint64_t> position = std::make_shared<std::uint64_t>();
};

struct CollectiveBackward : torch::autograd::Function<CollectiveBackward> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor* output,
                            const c10::intrusive_ptr<RecordedCall>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    if (output->is_same(input)) context->mark_dirty({input});
    return *output;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto call =
        c10::static_intrusive_pointer_cast<RecordedCall>(context->saved_data["call"].toCapsule());
    const at::Tensor gradient = detail::under_autograd([&] {
      const std::shared_ptr<RankContext> rank_context = call->rank_context.lock();
      if (!rank_context)
        throw UsageError("backward reached a collective of a job that this rank has left");
      const TensorGroup peers{rank_context, call->group, call->rank,
                              fmt::format("the gradient of call {}, ", *call->position + 1)};
      // Sums are in fp32 at least. Autograd converts the result back.
      const at::Tensor& own = gradients.front();
      return call->adjoint(peers, own.to(at::promote_types(own.scalar_type(), at::kFloat)));
    });
    return {gradient, {}, {}};
  }
};

bool needs_gradient(const at::Tensor& tensor) {
  return at::GradMode::is_enabled() && tensor.requires_grad();
}

// An in-place call on a parameter, or on a view of one, only sets its value and has no gradient.
bool needs_gradient_in_place(const at::Tensor& tensor) {
  return needs_gradient(tensor) && !tensor.is_leaf() &&
         !(tensor.is_view() && detail::base_of_view(tensor).is_leaf());
}

// The derivative of the combined tensors by this rank's. Ranks that tie share the gradient.
at::Tensor slope(const TensorGroup& peers, const at::Tensor& own, Reduction reduction,
                 at::ScalarType type) {
  const at::Tensor all = peers.all_gather(own).wait().to(type);
  if (reduction == Reduction::product) {
    all[peers.rank].fill_(1);
    return all.prod(0);
  }
  const at::Tensor wins =
      (all == (reduction == Reduction::max ? all.amax(0) : all.amin(0))).to(type);
  return wins[peers.rank] / wins.sum(0);
}

// `of_sum` is the adjoint that the call would have if its reduction were a sum.
Adjoint through(Reduction reduction, const at::Tensor& data, Adjoint of_sum) {
  if (reduction == Reduction::sum) return of_sum;
  return [=, own = data.clone()](const TensorGroup& peers, const at::Tensor& gradient) {
    if (at::GradMode::is_enabled()) {
      throw UsageError("create_graph cannot pass through a reduction other than sum");
    }
    const at::Tensor total = of_sum(peers, gradient);
    return total * slope(peers, own, reduction, total.scalar_type());
  };
}

at::Tensor summed(const TensorGroup& peers, const at::Tensor& gradient) {
  return peers.all_reduce(gradient.clone(at::MemoryFormat::Contiguous), Reduction::sum).wait();
}

// The node is made now and not in wait(), so that backward has the reverse order of the calls on
// every rank, in whatever order they are waited for.
template <class Call>
Pending TensorGroup::start(Call call, const at::Tensor& input, const at::Tensor& result,
                           at::Tensor output, Adjoint adjoint) const {
  const bool is_in_place = output.is_same(input);
  std::shared_ptr<std::uint64_t> position;
  if (adjoint) {
    const auto recorded = c10::make_intrusive<RecordedCall>();
    recorded->rank_context = rank_context;
    recorded->group = group;
    recorded->rank = rank;
    recorded->adjoint = std::move(adjoint);
    position = recorded->position;
    // The loop holds `result`, and must not hold the graph.
    const at::Tensor alias = is_in_place ? input : result.variable_data();
    output = CollectiveBackward::apply(input, &alias, recorded);
  }
  const Future<Buffer> done = rank_context->submit(
      [call = std::move(call), position, group = group](Collectives& collectives) {
        if (position) *position = collectives.call_log().position(group.members);
        return call(collectives, group);
      });
  if (!result.is_cpu()) rank_context->await_launches();
  return Pending([=, rank_context = rank_context] {
    rank_context->wait_on_stream(done);
    if (is_in_place && !output.is_contiguous()) output.detach().copy_(result);
    return output;
  });
}

Pending TensorGroup::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  const at::Tensor data = packed(tensor);
  // First, so that the call waits for its copy of the data too.
  Adjoint adjoint = needs_gradient_in_place(tensor) ? through(reduction, data, summed) : nullptr;
  auto call = [reduction, buffer = rank_context->to_buffer(data), options = labelled(data, purpose),
               dtype = detail::dtype_of(data.scalar_type())](Collectives& collectives,
                                                             const Group& ranks) {
    return collectives.all_reduce(ranks, buffer, dtype, reduction, options);
  };
  return start(call, tensor, data, tensor, std::move(adjoint));
}

Pending TensorGroup::broadcast(const at::Tensor& tensor, Rank root) const {
  const at::Tensor data = packed(tensor);
  auto call = [root, buffer = rank_context->to_buffer(data), options = labelled(data, purpose)](
                  Collectives& collectives, const Group& ranks) {
    return collectives.broadcast(ranks, buffer, DType::uint8, ranks.members[root], options);
  };
  // The others' zeros stay in the graph, so that all ranks make the same calls under create_graph.
  const auto adjoint = [root](const TensorGroup& peers, const at::Tensor& gradient) {
    const at::Tensor total = summed(peers, gradient);
    return total.masked_fill(at::full({}, peers.rank != root, total.options().dtype(at::kBool)), 0);
  };
  return start(call, tensor, data, tensor,
               needs_gradient_in_place(tensor) ? Adjoint(adjoint) : nullptr);
}

Pending TensorGroup::all_gather(const at::Tensor& tensor) const {
  const at::Tensor data = packed(tensor);
  std::vector<std::int64_t> shape = data.sizes().vec();
  shape.insert(shape.begin(), std::ssize(group.members));
  const at::Tensor result = at::empty(shape, data.options());
  auto call = [shard = rank_context->to_buffer(data), whole = rank_context->to_buffer(result),
               options = labelled(data, purpose)](Collectives& collectives, const Group& ranks) {
    return collectives.all_gather(ranks, shard, whole, DType::uint8, options);
  };
  const auto adjoint = [](const TensorGroup& peers, const at::Tensor& gradient) {
    return peers.reduce_scatter(gradient, Reduction::sum).wait();
  };
  return start(call, tensor, result, result, needs_gradient(tensor) ? Adjoint(adjoint) : nullptr);
}

Pending TensorGroup::reduce_scatter(const at::Tensor& tensor, Reduction reduction) const {
  const at::Tensor data = packed(tensor);
  if (const auto size = std::ssize(group.members); data.dim() == 0 || data.size(0) != size) {
    throw UsageError(fmt::format("reduce_scatter on {} ranks needs a tensor of {} rows, not {}",
                                 size, size, data.sizes().vec()));
  }
  const at::Tensor result = at::empty(data.sizes().slice(1), data.options());
  // A copy, because the call may use its input as scratch space.
  auto call = [reduction, whole = rank_context->to_buffer(data.clone()),
               shard = rank_context->to_buffer(result), options = labelled(data, purpose),
               dtype = detail::dtype_of(data.scalar_type())](Collectives& collectives,
                                                             const Group& ranks) {
    return collectives.reduce_scatter(ranks, whole, shard, dtype, reduction, options);
  };
  const auto gathered = [](const TensorGroup& peers, const at::Tensor& gradient) {
    return peers.all_gather(gradient).wait();
  };
  return start(call, tensor, result, result,
               needs_gradient(tensor) ? through(reduction, data, gathered) : nullptr);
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

World World::join(const WorldOptions& options) {
  auto rank_context = std::make_shared<RankContext>(options);
  std::vector<Rank> everyone(rank_context->runtime().position().size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return {std::move(rank_context), std::move(everyone), detail::Lane::general};
}

Rank World::rank() const { return rank_; }
int World::size() const { return static_cast<int>(members_.size()); }
int World::local_rank() const { return rank_context_->runtime().position().local_rank; }
at::Device World::device() const { return rank_context_->device(); }

// A user's actor may depend on which thread runs it, if only through LibTorch's thread-local modes.
System& World::actors() const {
  dynamic_cast<detail::AsioLoop&>(rank_context_->runtime().scope().loop())
      .allow_inline_progress(false);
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
  return {rank_context_, std::move(members), lane_};
}

Pending World::all_reduce_async(const at::Tensor& tensor, Reduction reduction) const {
  return tensor_group(*this).all_reduce(tensor, reduction);
}

Pending World::broadcast_async(const at::Tensor& tensor, Rank root) const {
  if (root < 0 || root >= size()) {
    throw UsageError(fmt::format("cannot broadcast from rank {} of {}", root, size()));
  }
  return tensor_group(*this).broadcast(tensor, root);
}

Pending World::all_gather_async(const at::Tensor& tensor) const {
  return tensor_group(*this).all_gather(tensor);
}

Pending World::reduce_scatter_async(const at::Tensor& tensor, Reduction reduction) const {
  return tensor_group(*this).reduce_scatter(tensor, reduction);
}

Pending World::barrier_async() const {
  const Future<> call =
      rank_context_->submit([group = Group{members_, lane_}](Collectives& collectives) {
        return collectives.barrier(group, {});
      });
  return Pending([rank_context = rank_context_, call] {
    rank_context->wait(call);
    return at::Tensor();
  });
}

void World::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  const InlineProgress inline_progress(rank_context_->runtime().scope().loop());
  all_reduce_async(tensor, reduction).wait();
}

void World::broadcast(const at::Tensor& tensor, Rank root) const {
  const InlineProgress inline_progress(rank_context_->runtime().scope().loop());
  broadcast_async(tensor, root).wait();
}

at::Tensor World::all_gather(const at::Tensor& tensor) const {
  const InlineProgress inline_progress(rank_context_->runtime().scope().loop());
  return all_gather_async(tensor).wait();
}

at::Tensor World::reduce_scatter(const at::Tensor& tensor, Reduction reduction) const {
  const InlineProgress inline_progress(rank_context_->runtime().scope().loop());
  return reduce_scatter_async(tensor, reduction).wait();
}

void World::barrier() const {
  const InlineProgress inline_progress(rank_context_->runtime().scope().loop());
  barrier_async().wait();
}

int run(const std::function<void(World&)>& body, const WorldOptions& options) {
  std::optional<World> world;
  std::exception_ptr cause;
  int status = 1;
  try {
    body(world.emplace(World::join(options)));
    detail::RankContext& rank_context = *detail::WorldAccess::rank_context(*world);
    rank_context.leave();
    return rank_context.runtime().exit_status();
  } catch (const UsageError&) {
    cause = std::current_exception();
    status = 2;
  } catch (const c10::Error& error) {
    cause = std::make_exception_ptr(Error(error.what_without_backtrace()));
  } catch (...) {
    cause = std::current_exception();
  }
  const bool is_reported = world ? detail::WorldAccess::rank_context(*world)->fail(cause)
                                 : detail::is_a<detail::Reported>(cause);
  if (!is_reported) fmt::print(stderr, "stretto: {}\n", detail::message_of(cause));
  return status;
}

}  // namespace stretto

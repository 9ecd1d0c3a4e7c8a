#include "stretto/tensors/collectives/differentiable.hpp"

#include <numeric>

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/custom_function.h>

#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline tensors {
namespace {

using Adjoint = TensorGroup::Adjoint;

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
    const at::Tensor gradient = under_autograd([&] {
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

// An in-place call on a parameter, or on a view of one, only sets its value and has no gradient.
bool needs_gradient_in_place(const at::Tensor& tensor) {
  return needs_gradient(tensor) && !tensor.is_leaf() &&
         !(tensor.is_view() && base_of_view(tensor).is_leaf());
}

// The derivative of the combined tensors by this rank's. Ranks that tie share the gradient.
at::Tensor slope(const TensorGroup& peers, const at::Tensor& own, Reduction reduction,
                 at::ScalarType type) {
  const at::Tensor all = peers.all_gather(own).wait().to(type);
  if (reduction == Reduction::product) {
    all[peers.rank].fill_(1);
    return all.prod(0).conj();
  }
  const at::Tensor wins =
      (all == (reduction == Reduction::max ? all.amax(0) : all.amin(0))).to(type);
  return wins[peers.rank] / wins.sum(0);
}

// `of_sum` is the adjoint that the call would have if its reduction were a sum.
Adjoint through(Reduction reduction, const at::Tensor& data, Adjoint of_sum) {
  if (reduction == Reduction::sum) return of_sum;
  if (reduction == Reduction::average) {
    return [=](const TensorGroup& peers, const at::Tensor& gradient) {
      return of_sum(peers, gradient) / peers.size();
    };
  }
  return [=, own = data.detach().clone()](const TensorGroup& peers, const at::Tensor& gradient) {
    if (at::GradMode::is_enabled()) {
      throw UsageError("create_graph cannot pass through a reduction other than sum or average");
    }
    const at::Tensor total = of_sum(peers, gradient);
    return total * slope(peers, own, reduction, total.scalar_type());
  };
}

at::Tensor summed(const TensorGroup& peers, const at::Tensor& gradient) {
  return peers.all_reduce(gradient.clone(at::MemoryFormat::Contiguous), Reduction::sum).wait();
}

// The zeros stay in the graph, so that all ranks make the same calls under create_graph.
at::Tensor zeros_if(bool is_zero, const at::Tensor& tensor) {
  return tensor.masked_fill(at::full({}, is_zero, tensor.options().dtype(at::kBool)), 0);
}

/// Room for `rows` of that shape.
at::Tensor stack_of(std::int64_t rows, at::IntArrayRef row, const at::Tensor& like) {
  std::vector<std::int64_t> shape = row.vec();
  shape.insert(shape.begin(), rows);
  return at::empty(shape, like.options());
}

/// Room for one rank's row of the tensor.
at::Tensor row_of(const at::Tensor& tensor, int ranks, std::string_view call) {
  if (dense(tensor).dim() == 0 || tensor.size(0) != ranks) {
    throw UsageError(fmt::format("{} on {} ranks needs a tensor of {} rows, not {}", call, ranks,
                                 ranks, tensor.sizes().vec()));
  }
  return at::empty(tensor.sizes().slice(1), tensor.options());
}

/// A tensor of no rows becomes one of zeros, and stays in the graph.
at::Tensor padded_to(int rows, const at::Tensor& tensor) {
  if (tensor.size(0) == rows) return tensor;
  return at::cat({tensor, stack_of(rows, tensor.sizes().slice(1), tensor).zero_()});
}

}  // namespace

bool needs_gradient(const at::Tensor& tensor) {
  return at::GradMode::is_enabled() && dense(tensor).requires_grad();
}

Pending pending(const Work& work, at::Tensor output) {
  return Pending(
      [work, output = std::move(output)] {
        work.wait();
        return output;
      },
      work.ready(), [work] { work.mark_awaited(); });
}

Communicator TensorGroup::comparing(const at::Tensor& tensor, at::IntArrayRef shape) const {
  return {
      rank_context,
      group,
      {.label = fmt::format("{}{}{}", purpose, c10::toString(tensor.scalar_type()), shape.vec())}};
}

Communicator TensorGroup::comparing(const at::Tensor& tensor) const {
  return comparing(tensor, dense(tensor).sizes());
}

// The node is made now and not in wait(), so that backward has the reverse order of the calls on
// every rank, in whatever order they are waited for.
Pending TensorGroup::start(const std::function<Work()>& call, const at::Tensor& input,
                           at::Tensor output, Adjoint adjoint) const {
  if (!adjoint) return pending(call(), std::move(output));
  const auto recorded = c10::make_intrusive<RecordedCall>();
  recorded->rank_context = rank_context;
  recorded->group = group;
  recorded->rank = rank;
  recorded->adjoint = std::move(adjoint);
  rank_context->submit([position = recorded->position, members = group.members](
                           Collectives& calls) { *position = calls.call_log().position(members); });
  const Work work = call();
  // The work holds `output`, and must not hold the graph.
  const at::Tensor alias = output.is_same(input) ? input : output.variable_data();
  return pending(work, CollectiveBackward::apply(input, &alias, recorded));
}

Pending TensorGroup::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  return start([&] { return comparing(tensor).all_reduce(tensor, reduction); }, tensor, tensor,
               needs_gradient_in_place(tensor) ? through(reduction, tensor, summed) : nullptr);
}

Pending TensorGroup::reduce(const at::Tensor& tensor, Rank root, Reduction reduction) const {
  Adjoint adjoint;
  if (needs_gradient_in_place(tensor)) {
    const auto from_root = [root](const TensorGroup& peers, const at::Tensor& gradient) {
      return peers.broadcast(gradient.clone(), root).wait();
    };
    // The other ranks' outputs are their inputs.
    adjoint = [root, by_root = through(reduction, tensor, from_root)](const TensorGroup& peers,
                                                                      const at::Tensor& gradient) {
      return by_root(peers, gradient) + zeros_if(peers.rank == root, gradient);
    };
  }
  return start([&] { return comparing(tensor).reduce(tensor, reduction, root); }, tensor, tensor,
               std::move(adjoint));
}

Pending TensorGroup::broadcast(const at::Tensor& tensor, Rank root) const {
  const auto adjoint = [root](const TensorGroup& peers, const at::Tensor& gradient) {
    return zeros_if(peers.rank != root, summed(peers, gradient));
  };
  return start([&] { return comparing(tensor).broadcast(tensor, root); }, tensor, tensor,
               needs_gradient_in_place(tensor) ? Adjoint(adjoint) : nullptr);
}

Pending TensorGroup::all_gather(const at::Tensor& tensor) const {
  const at::Tensor result = stack_of(size(), dense(tensor).sizes(), tensor);
  const auto adjoint = [](const TensorGroup& peers, const at::Tensor& gradient) {
    return peers.reduce_scatter(gradient, Reduction::sum).wait();
  };
  return start([&] { return comparing(tensor).all_gather(result, tensor); }, tensor, result,
               needs_gradient(tensor) ? Adjoint(adjoint) : nullptr);
}

Pending TensorGroup::reduce_scatter(const at::Tensor& tensor, Reduction reduction) const {
  const at::Tensor result = row_of(tensor, size(), "reduce_scatter");
  const auto gathered = [](const TensorGroup& peers, const at::Tensor& gradient) {
    return peers.all_gather(gradient).wait();
  };
  return start([&] { return comparing(tensor).reduce_scatter(result, tensor, reduction); }, tensor,
               result, needs_gradient(tensor) ? through(reduction, tensor, gathered) : nullptr);
}

Pending TensorGroup::gather(const at::Tensor& tensor, Rank root) const {
  const at::Tensor result = stack_of(rank == root ? size() : 0, dense(tensor).sizes(), tensor);
  const auto adjoint = [root](const TensorGroup& peers, const at::Tensor& gradient) {
    return peers.scatter(padded_to(peers.size(), gradient), root).wait();
  };
  return start([&] { return comparing(tensor).gather(result.unbind(), tensor, root); }, tensor,
               result, needs_gradient(tensor) ? Adjoint(adjoint) : nullptr);
}

Pending TensorGroup::scatter(const at::Tensor& tensor, Rank root) const {
  const at::Tensor result = row_of(tensor, size(), "scatter");
  const auto parts = rank == root ? tensor.detach().unbind() : std::vector<at::Tensor>();
  const auto adjoint = [root](const TensorGroup& peers, const at::Tensor& gradient) {
    return padded_to(peers.size(), peers.gather(gradient, root).wait());
  };
  return start([&] { return comparing(tensor).scatter(result, parts, root); }, tensor, result,
               needs_gradient(tensor) ? Adjoint(adjoint) : nullptr);
}

Pending TensorGroup::all_to_all(const at::Tensor& tensor, at::IntArrayRef send_rows,
                                at::IntArrayRef receive_rows) const {
  if (send_rows.empty() != receive_rows.empty()) {
    throw UsageError("all_to_all needs the rows to send and those to receive, or neither");
  }
  const std::vector<at::Tensor> inputs = split_rows(tensor, send_rows, size());
  const at::IntArrayRef row = tensor.sizes().slice(1);
  const std::int64_t rows =
      receive_rows.empty() ? tensor.size(0) : std::reduce(receive_rows.begin(), receive_rows.end());
  const at::Tensor result = stack_of(std::max<std::int64_t>(rows, 0), row, tensor);
  const std::vector<at::Tensor> outputs = split_rows(result, receive_rows, size());
  const auto adjoint = [sent = send_rows.vec(), received = receive_rows.vec()](
                           const TensorGroup& peers, const at::Tensor& gradient) {
    return peers.all_to_all(gradient, received, sent).wait();
  };
  return start([&] { return comparing(tensor, row).all_to_all(outputs, inputs); }, tensor, result,
               needs_gradient(tensor) ? Adjoint(adjoint) : nullptr);
}

}  // namespace stretto::detail::inline tensors

#include "stretto/tensors/backend/torch_backend.hpp"

#include <algorithm>
#include <numeric>

#include <ATen/ATen.h>
#include <ATen/ScalarOps.h>
#include <fmt/format.h>

#include "stretto/runtime/loop/embedder.hpp"
#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/runtime/support/hash.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline tensors {
namespace {

using c10d::OpType;
using c10d::ReduceOp;
using Result = TorchBackend::Result;
using TensorVector = TorchBackend::Tensors;

Group group_of_all(int size) {
  Group all{std::vector<Rank>(size)};
  std::iota(all.members.begin(), all.members.end(), 0);
  return all;
}

Rank place_in(const Group& group, const BackendJob& job) {
  return static_cast<Rank>(std::ranges::find(group.members, job.rank()) - group.members.begin());
}

/// The lists are from when a rank could have several GPUs.
template <class T>
const T& only(const std::vector<T>& list) {
  if (list.size() != 1) throw UsageError("it takes one tensor on each rank");
  return list.front();
}

TensorVector flattened(const TorchBackend::Lists& lists) {
  TensorVector all;
  for (const TensorVector& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

/// `call(output, input)` for each pair.
template <class Call>
std::vector<Work> for_each_pair(const TensorVector& outputs, const TensorVector& inputs,
                                Call call) {
  if (outputs.size() != inputs.size()) throw UsageError("it takes one output for each input");
  std::vector<Work> works;
  works.reserve(inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    works.push_back(call(outputs[index], inputs[index]));
  }
  return works;
}

Reduction reduction_of(const ReduceOp& operation) {
  // In the order of RedOpType. The last is PREMUL_SUM.
  using enum Reduction;
  constexpr std::array reductions{sum, average, product, min, max, bit_and, bit_or, bit_xor, sum};
  return reductions.at(operation.op_);
}

/// What this rank adds to the reduction: the tensor, or for PREMUL_SUM a new one.
at::Tensor term_of(const at::Tensor& tensor, const ReduceOp& operation) {
  if (operation.op_ != ReduceOp::PREMUL_SUM) return tensor;
  const auto& factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*operation.supplement_);
  const BelowAutograd below_autograd;
  return tensor.clone().mul_(factor.tensor_factor.defined()
                                 ? factor.tensor_factor.reshape({})
                                 : at::native::wrapped_scalar_tensor(factor.double_factor));
}

/// The same, in the tensor itself.
at::Tensor term_in_place(const at::Tensor& tensor, const ReduceOp& operation) {
  const at::Tensor term = term_of(tensor, operation);
  const BelowAutograd below_autograd;
  return term.is_same(tensor) ? tensor : tensor.copy_(term);
}

/// Each rank collects every rank's entries. It blocks, since their number must come first.
void sum_sparse(const Communicator& communicator, const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  const at::Tensor own = tensor.coalesce();
  const at::Tensor counts = at::empty({communicator.size()}, at::kLong);
  communicator.all_gather(counts, at::full({1}, own.values().size(0), at::kLong)).wait();
  const at::IntArrayRef rows(counts.const_data_ptr<std::int64_t>(), communicator.size());
  const auto collect = [&](const at::Tensor& entries) {
    std::vector<std::int64_t> shape = entries.sizes().vec();
    shape.front() = std::reduce(rows.begin(), rows.end());
    at::Tensor all = at::empty(shape, entries.options());
    communicator.all_gather(all.split_with_sizes(rows), entries).wait();
    return all;
  };
  const at::Tensor indices = collect(own.indices().t()).t();
  const at::Tensor values = collect(own.values());
  tensor.copy_(at::sparse_coo_tensor(indices, values, own.sizes(), own.options()).coalesce());
}

}  // namespace

TorchBackend::TorchBackend(std::shared_ptr<BackendJob> job, int size,
                           std::chrono::milliseconds timeout)
    : TorchBackend(std::move(job), group_of_all(size), timeout) {}

TorchBackend::TorchBackend(std::shared_ptr<BackendJob> job, Group group,
                           std::chrono::milliseconds timeout)
    : c10d::Backend(place_in(group, *job), static_cast<int>(group.members.size())),
      job_(std::move(job)),
      group_(std::move(group)),
      timeout_(timeout) {}

c10::intrusive_ptr<TorchBackend> TorchBackend::subgroup(const std::vector<Rank>& ranks,
                                                        const std::string& name,
                                                        std::chrono::milliseconds timeout) const {
  // No hash is 0, which is the identity of the group of all.
  Group group{.identity = hash_of(group_.identity, name) | 1U};
  for (const Rank rank : ranks) group.members.push_back(group_.members.at(rank));
  return c10::make_intrusive<TorchBackend>(job_, std::move(group), timeout);
}

c10::intrusive_ptr<c10d::Backend::Options> TorchBackend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
}

// Every rank of this group makes the call, so they count alike.
c10::intrusive_ptr<c10d::Backend> TorchBackend::split(
    const c10::intrusive_ptr<c10d::Store>& /*store*/, const std::vector<int>& ranks,
    const c10::intrusive_ptr<Options>& options) {
  const std::string name = fmt::format("split {}", ++splits_);
  if (std::ranges::count(ranks, getRank()) == 0) return nullptr;
  return subgroup(ranks, name, options ? options->timeout : timeout_.load());
}

void TorchBackend::shutdown() {
  if (const auto rank_context = job_->rank_context();
      rank_context && !is_shut_down_.exchange(true)) {
    order_->finish_all();
    rank_context->submit([group = group_](Collectives& calls) { calls.retire(group); });
  }
  if (group_.identity == 0) job_->leave();
}

void TorchBackend::abort() { job_->leave("it aborted a process group"); }

Result TorchBackend::run(BackendCall call, Timing timing,
                         c10::function_ref<Works(const Communicator&)> start) {
  const std::shared_ptr<RankContext> rank_context = job_->rank_context();
  const bool blocks = !timing.is_async && call.device().is_cpu();
  std::optional<InlineProgress> inline_progress;
  Works works;
  try {
    if (!rank_context || is_shut_down_) {
      throw UsageError("its process group has been destroyed, or belongs to a parent process");
    }
    embedder().free_released();
    if (blocks) inline_progress.emplace(rank_context->runtime().scope().loop());
    if (call.is_collective()) order_->make_way_for(call.inputs, call.outputs);
    const auto timeout = timing.timeout == c10d::kUnsetTimeout ? timeout_.load() : timing.timeout;
    works = start(Communicator(rank_context, group_, {.timeout = duration_of(timeout)}));
  } catch (const Error&) {
    call.fail(*job_, std::current_exception());
  }
  ++calls_;
  const std::uint64_t number =
      call.is_collective() ? order_->add(blocks ? Works() : works, call.inputs, call.outputs) : 0;
  if (batch_) {
    batch_->started.insert(batch_->started.end(), works.begin(), works.end());
    batch_->outputs.insert(batch_->outputs.end(), call.outputs.begin(), call.outputs.end());
  }
  auto work =
      c10::make_intrusive<BackendWork>(job_, std::move(call), std::move(works), order_, number);
  if (blocks) work->complete();
  return work;
}

Result TorchBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (!tensors.empty() && tensors.front().is_sparse()) return allreduce_sparse(tensors, options);
  return run({OpType::ALLREDUCE, "stretto:all_reduce", tensors, tensors},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) -> Works {
               return {group.all_reduce(term_in_place(only(tensors), options.reduceOp),
                                        reduction_of(options.reduceOp))};
             });
}

Result TorchBackend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return run({OpType::_ALLREDUCE_SPARSE, "stretto:sparse_all_reduce", tensors, tensors},
             {options.timeout}, [&](const Communicator& group) -> Works {
               if (options.reduceOp.op_ != ReduceOp::SUM) {
                 throw UsageError("sparse tensors can only be summed");
               }
               sum_sparse(group, only(tensors));
               return {};
             });
}

Result TorchBackend::allreduce_coalesced(Tensors& tensors,
                                         const c10d::AllreduceCoalescedOptions& options) {
  return run({OpType::ALLREDUCE_COALESCED, "stretto:all_reduce", tensors, tensors},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) {
               return for_each_pair(tensors, tensors, [&](auto& tensor, auto& /*same*/) {
                 return group.all_reduce(term_in_place(tensor, options.reduceOp),
                                         reduction_of(options.reduceOp));
               });
             });
}

Result TorchBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return run({OpType::REDUCE, "stretto:reduce", tensors, tensors},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) -> Works {
               const auto root = static_cast<Rank>(options.rootRank);
               const auto term = root == getRank() ? &term_in_place : &term_of;
               return {group.reduce(term(only(tensors), options.reduceOp),
                                    reduction_of(options.reduceOp), root)};
             });
}

Result TorchBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return run({OpType::BROADCAST, "stretto:broadcast", tensors, tensors},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) -> Works {
               return {group.broadcast(only(tensors), static_cast<Rank>(options.rootRank))};
             });
}

Result TorchBackend::allgather(Lists& outputs, Tensors& inputs,
                               const c10d::AllgatherOptions& options) {
  return run({OpType::ALLGATHER, "stretto:all_gather", inputs, flattened(outputs)},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) -> Works {
               return {group.all_gather(only(outputs), only(inputs))};
             });
}

Result TorchBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::AllgatherOptions& options) {
  return run({OpType::_ALLGATHER_BASE, "stretto:all_gather", {input}, {output}},
             {options.timeout, options.asyncOp},
             [&](const Communicator& group) -> Works { return {group.all_gather(output, input)}; });
}

// It has a list for each rank, and in that a tensor for each input.
Result TorchBackend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) {
  return run({OpType::ALLGATHER_COALESCED, "stretto:all_gather", inputs, flattened(outputs)},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) {
               Lists by_input(inputs.size());
               for (const Tensors& list : outputs) {
                 if (list.size() != inputs.size()) {
                   throw UsageError("each rank's list must have an output for each input");
                 }
                 for (std::size_t index = 0; index < list.size(); ++index) {
                   by_input[index].push_back(list[index]);
                 }
               }
               Works works;
               for (const Tensors& parts : by_input) {
                 works.push_back(group.all_gather(parts, inputs[works.size()]));
               }
               return works;
             });
}

Result TorchBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::AllgatherOptions& options) {
  return run({OpType::_ALLGATHER_BASE, "stretto:all_gather", inputs, outputs},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) {
               return for_each_pair(outputs, inputs, [&](auto& output, auto& input) {
                 return group.all_gather(output, input);
               });
             });
}

Result TorchBackend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                    const c10d::ReduceScatterOptions& options) {
  return run({OpType::REDUCE_SCATTER, "stretto:reduce_scatter", flattened(inputs), outputs},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) -> Works {
               Tensors terms = only(inputs);
               for (at::Tensor& term : terms) term = term_of(term, options.reduceOp);
               return {group.reduce_scatter(only(outputs), terms, reduction_of(options.reduceOp))};
             });
}

Result TorchBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

Result TorchBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                     const c10d::ReduceScatterOptions& options) {
  return run({OpType::_REDUCE_SCATTER_BASE, "stretto:reduce_scatter", inputs, outputs},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) {
               return for_each_pair(outputs, inputs, [&](auto& output, auto& input) {
                 return group.reduce_scatter(output, term_of(input, options.reduceOp),
                                             reduction_of(options.reduceOp));
               });
             });
}

Result TorchBackend::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const Tensors parts = flattened(outputs);
  return run({OpType::GATHER, "stretto:gather", inputs, parts}, {options.timeout, options.asyncOp},
             [&](const Communicator& group) -> Works {
               return {group.gather(parts, only(inputs), static_cast<Rank>(options.rootRank))};
             });
}

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
Result TorchBackend::gather_single(at::Tensor& output, at::Tensor& input,
                                   const c10d::GatherOptions& options) {
  return run({OpType::GATHER, "stretto:gather", {input}, {output}},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) -> Works {
               const auto root = static_cast<Rank>(options.rootRank);
               if (root != getRank()) return {group.gather({}, input, root)};
               const at::Tensor rows = output.is_contiguous() ? output.detach().view(-1) : output;
               return {group.gather(split_rows(rows, {}, getSize()), input, root)};
             });
}
#endif

Result TorchBackend::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  const Tensors parts = flattened(inputs);
  return run({OpType::SCATTER, "stretto:scatter", parts, outputs},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) -> Works {
               return {group.scatter(only(outputs), parts, static_cast<Rank>(options.rootRank))};
             });
}

Result TorchBackend::alltoall(Tensors& outputs, Tensors& inputs,
                              const c10d::AllToAllOptions& options) {
  return run(
      {OpType::ALLTOALL, "stretto:all_to_all", inputs, outputs}, {options.timeout, options.asyncOp},
      [&](const Communicator& group) -> Works { return {group.all_to_all(outputs, inputs)}; });
}

Result TorchBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                   std::vector<std::int64_t>& output_rows,
                                   std::vector<std::int64_t>& input_rows,
                                   const c10d::AllToAllOptions& options) {
  return run({OpType::ALLTOALL_BASE, "stretto:all_to_all", {input}, {output}},
             {options.timeout, options.asyncOp}, [&](const Communicator& group) -> Works {
               return {group.all_to_all(split_rows(output, output_rows, getSize()),
                                        split_rows(input, input_rows, getSize()))};
             });
}

// As NCCL's does, it also waits for what the GPU has been given.
Result TorchBackend::barrier(const c10d::BarrierOptions& options) {
  return run({OpType::BARRIER, "stretto:barrier"}, {options.timeout, options.asyncOp},
             [&](const Communicator& group) -> Works {
               const std::shared_ptr<RankContext> rank_context = job_->rank_context();
               if (rank_context && !rank_context->device().is_cpu() && !options.asyncOp) {
                 current_stream_on(rank_context->device()).synchronize();
               }
               return {group.barrier()};
             });
}

// Every barrier names the ranks that have not come.
void TorchBackend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*waits_for_all*/) {
  barrier(options)->wait();
}

Result TorchBackend::send(Tensors& tensors, int to, int tag) {
  return transfer(tensors, /*is_send=*/true, to, tag);
}

Result TorchBackend::recv(Tensors& tensors, int from, int tag) {
  return transfer(tensors, /*is_send=*/false, from, tag);
}

Result TorchBackend::recvAnysource(Tensors& tensors, int tag) {
  return transfer(tensors, /*is_send=*/false, std::nullopt, tag);
}

Result TorchBackend::transfer(const Tensors& tensors, bool is_send, std::optional<Rank> peer,
                              int tag) {
  return run(
      {is_send ? OpType::SEND : OpType::RECV, is_send ? "stretto:send" : "stretto:recv", tensors,
       tensors},
      {}, [&](const Communicator& group) -> Works {
        const at::Tensor& tensor = only(tensors);
        if (batch_ && peer && !tensor.is_cpu()) {
          (is_send ? batch_->sends : batch_->receives).push_back({*peer, tensor});
          return {};
        }
        return {is_send ? group.send(tensor, peer.value(), tag) : group.receive(tensor, peer, tag)};
      });
}

bool TorchBackend::supportsCoalescing() const {
  return at::getAccelerator() && at::accelerator::deviceCount() > 0;
}

Result TorchBackend::endCoalescing() {
  Batch batch = std::exchange(batch_, std::nullopt).value_or(Batch{});
  return run({OpType::COALESCED, "stretto:coalesced", {}, batch.outputs}, {},
             [&](const Communicator& group) {
               if (!batch.sends.empty() || !batch.receives.empty()) {
                 batch.started.push_back(group.exchange(batch.sends, batch.receives));
               }
               return batch.started;
             });
}

}  // namespace stretto::detail::inline tensors

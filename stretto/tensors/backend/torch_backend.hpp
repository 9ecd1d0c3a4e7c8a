// A process group of torch.distributed, on a Communicator. The calls have the names that every
// supported release of PyTorch has. Newer releases forward their new names to these.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/version.h>

#include "stretto/tensors/backend/backend_work.hpp"

namespace stretto::detail::inline tensors {

// NOLINTBEGIN(readability-identifier-naming): PyTorch names the methods.
class TorchBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;
  using Result = c10::intrusive_ptr<c10d::Work>;

  /// The group of all the job's ranks. This rank leaves the job when that group is shut down.
  TorchBackend(std::shared_ptr<BackendJob> job, int size, std::chrono::milliseconds timeout);
  TorchBackend(std::shared_ptr<BackendJob> job, Group group, std::chrono::milliseconds timeout);

  /// Some of this group's ranks. They must give the same name, which no other subgroup has.
  c10::intrusive_ptr<TorchBackend> subgroup(const std::vector<Rank>& ranks, const std::string& name,
                                            std::chrono::milliseconds timeout) const;
  const std::shared_ptr<BackendJob>& job() const { return job_; }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "stretto"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  void shutdown() override;
  void abort() override;

  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Result allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Result allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override;
  Result reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Result allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Result allgather_coalesced(Lists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override;
  Result allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;
  Result reduce_scatter(Tensors& outputs, Lists& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Result _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Result reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;
  Result gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  Result gather_single(at::Tensor& output, at::Tensor& input,
                       const c10d::GatherOptions& options) override;
#endif
  Result scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  Result alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Result alltoall_base(at::Tensor& output, at::Tensor& input,
                       std::vector<std::int64_t>& output_rows,
                       std::vector<std::int64_t>& input_rows,
                       const c10d::AllToAllOptions& options) override;
  Result barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waits_for_all) override;

  Result send(Tensors& tensors, int to, int tag) override;
  Result recv(Tensors& tensors, int from, int tag) override;
  Result recvAnysource(Tensors& tensors, int tag) override;
  /// Only sends and receives on a GPU need a batch. Without one each has its own Work, as on Gloo.
  bool supportsCoalescing() const override;
  void startCoalescing() override { batch_.emplace(); }
  Result endCoalescing() override;

 private:
  using Works = std::vector<tensors::Work>;

  struct Timing {
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
    bool is_async = true;
  };
  struct Batch {
    std::vector<TensorTransfer> sends;
    std::vector<TensorTransfer> receives;
    Works started;
    Tensors outputs;
  };

  /// `start` makes the calls.
  Result run(BackendCall call, Timing timing,
             c10::function_ref<Works(const Communicator& communicator)> start);
  Result transfer(const Tensors& tensors, bool is_send, std::optional<Rank> peer, int tag);

  std::shared_ptr<BackendJob> job_;
  Group group_;
  std::shared_ptr<CallOrder> order_ = job_->make_order();
  std::atomic<bool> is_shut_down_ = false;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<std::uint64_t> calls_ = 0;
  int splits_ = 0;
  std::optional<Batch> batch_;
};
// NOLINTEND(readability-identifier-naming)

}  // namespace stretto::detail::inline tensors

// Calls of a Communicator, as one Work of torch.distributed.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "stretto/tensors/backend/backend_job.hpp"

namespace stretto::detail::inline tensors {

/// What a program has asked of the back end.
struct BackendCall {
  c10d::OpType type = c10d::OpType::UNKNOWN;
  /// As PyTorch's profiler shows it, such as "stretto:all_reduce".
  const char* title = "";
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;

  bool is_collective() const { return !c10d::isP2POp(type) && type != c10d::OpType::COALESCED; }
  /// That of its tensors. The CPU if it has none.
  at::Device device() const;
  /// Throws DistBackendError, with the first cause of `error`.
  [[noreturn]] void fail(BackendJob& job, const std::exception_ptr& error) const;
};

class BackendWork final : public c10d::Work {
 public:
  /// `number` is the call's in `order`. It is 0 for a send or a receive, which waits for no other.
  BackendWork(std::shared_ptr<BackendJob> job, BackendCall call, std::vector<tensors::Work> works,
              std::shared_ptr<CallOrder> order, std::uint64_t number);

  bool isCompleted() override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override { return call_.outputs; }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }
  /// After `timeout` it throws, but the call goes on, and may be waited for again.
  bool wait(std::chrono::milliseconds timeout) override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  /// As wait(), for a caller that already has InlineProgress.
  void complete();

 private:
  /// Tells the base class, which ends the profiler's event.
  void note_end(const std::exception_ptr& error);
  void settle_future();

  std::shared_ptr<BackendJob> job_;
  BackendCall call_;
  std::vector<tensors::Work> works_;
  std::shared_ptr<CallOrder> order_;
  std::uint64_t number_;
  std::atomic<bool> has_ended_ = false;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace stretto::detail::inline tensors

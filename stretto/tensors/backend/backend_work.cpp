#include "stretto/tensors/backend/backend_work.hpp"

#include <algorithm>

#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline tensors {
namespace {

std::string_view name_in(std::string_view title) { return title.substr(title.find(':') + 1); }

}  // namespace

at::Device BackendCall::device() const {
  if (!inputs.empty()) return inputs.front().device();
  return outputs.empty() ? at::Device(at::kCPU) : outputs.front().device();
}

void BackendCall::fail(BackendJob& job, const std::exception_ptr& error) const {
  throw_backend_error(
      fmt::format("{} failed on rank {}: {}", name_in(title), job.rank(), job.explain(error)));
}

BackendWork::BackendWork(std::shared_ptr<BackendJob> job, BackendCall call,
                         std::vector<tensors::Work> works, std::shared_ptr<CallOrder> order,
                         std::uint64_t number)
    : c10d::Work(job->rank(), call.type, call.title, call.inputs),
      job_(std::move(job)),
      call_(std::move(call)),
      works_(std::move(works)),
      order_(std::move(order)),
      number_(number) {}

bool BackendWork::isCompleted() {
  if (!std::ranges::all_of(works_, &tensors::Work::has_ended)) return false;
  try {
    complete();
  } catch (const c10::DistBackendError&) {  // NOLINT(bugprone-empty-catch): exception() has it.
  }
  return true;
}

int BackendWork::sourceRank() const { return works_.at(0).source(); }

bool BackendWork::wait(std::chrono::milliseconds timeout) {
  const std::shared_ptr<RankContext> rank_context = job_->rank_context();
  std::optional<InlineProgress> inline_progress;
  if (rank_context) inline_progress.emplace(rank_context->runtime().scope().loop());
  if (timeout > kNoTimeout) {
    const TimePoint deadline = later(std::chrono::steady_clock::now(), duration_of(timeout));
    for (const tensors::Work& work : works_) {
      if (work.wait_for(deadline - std::chrono::steady_clock::now())) continue;
      throw_backend_error(fmt::format("rank {} timed out after waiting {:g} s for {}", job_->rank(),
                                      to_seconds(timeout), name_in(call_.title)));
    }
  }
  complete();
  return true;
}

void BackendWork::complete() {
  try {
    try {
      for (const tensors::Work& work : works_) work.wait();
      order_->finish_before(number_);
    } catch (const Error&) {
      call_.fail(*job_, std::current_exception());
    }
  } catch (const c10::DistBackendError&) {
    note_end(std::current_exception());
    throw;
  }
  note_end(nullptr);
}

void BackendWork::note_end(const std::exception_ptr& error) {
  if (!has_ended_.exchange(true)) finish(error);
}

c10::intrusive_ptr<c10::ivalue::Future> BackendWork::getFuture() {
  {
    const std::scoped_lock lock(mutex_);
    if (future_) return future_;
    const at::Device device = call_.device();
    future_ = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::ofTensors(), std::vector<at::Device>(device.is_cpu() ? 0 : 1, device));
  }
  std::vector<Future<>> parts;
  for (const tensors::Work& work : works_) {
    work.mark_awaited();
    parts.push_back(work.ready());
  }
  const Future<> ready = when_all(parts);
  if (ready.ready()) {
    settle_future();
  } else {
    job_->callback_threads().run_after(
        ready,
        [self = c10::intrusive_ptr<BackendWork>::reclaim_copy(this)] { self->settle_future(); });
  }
  return future_;
}

// On a GPU the future takes its event from a stream of its own, so that only those who use it wait.
void BackendWork::settle_future() {
  try {
    c10::OptionalStreamGuard stream;
    if (!call_.device().is_cpu()) stream.reset_stream(pooled_stream_on(call_.device()));
    complete();
    future_->markCompleted(call_.outputs);
  } catch (...) {
    future_->setErrorIfNeeded(std::current_exception());
  }
}

}  // namespace stretto::detail::inline tensors

// The Work of communicator.hpp: the way of tensors into a call, and of its results out.
#include <mutex>

#include <ATen/ops/empty.h>

#include "stretto/tensors/communicator.hpp"
#include "stretto/tensors/torch_internals.hpp"

namespace stretto::detail::inline tensors {
namespace {

/// Whether its memory holds its elements, in order.
bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor plain_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

}  // namespace

struct Work::State {
  std::shared_ptr<RankContext> context() {
    const std::scoped_lock lock(mutex);
    return rank_context;
  }

  // These are set before the Work is shared.
  Future<> ready;
  std::optional<Future<Ready>> launched;
  std::function<Rank()> source;
  std::optional<Promise<>> awaited;
  bool is_on_gpu = false;

  std::mutex mutex;
  /// Null once a call on the CPU has been waited for, so that an old Work keeps no rank in its job.
  std::shared_ptr<RankContext> rank_context;
  std::vector<std::function<void()>> steps;
  std::vector<at::Tensor> used_by_steps;
  /// On a GPU, the end of the steps, which a second stream must wait for.
  Ready finished;
};

Work::Work(std::shared_ptr<RankContext> rank_context) : state_(std::make_shared<State>()) {
  state_->rank_context = std::move(rank_context);
}

Buffer Work::read(const at::Tensor& tensor) {
  state_->is_on_gpu = !tensor.is_cpu();
  return state_->rank_context->to_buffer(is_plain(tensor) ? tensor
                                                          : plain_like(tensor).copy_(tensor));
}

Buffer Work::write(const at::Tensor& tensor) {
  if (is_plain(tensor)) return read(tensor);
  const at::Tensor copy = plain_like(tensor);
  then({tensor, copy}, [=] { tensor.copy_(copy); });
  return read(copy);
}

Buffer Work::update(const at::Tensor& tensor) {
  if (is_plain(tensor)) return read(tensor);
  const at::Tensor copy = plain_like(tensor).copy_(tensor);
  then({tensor, copy}, [=] { tensor.copy_(copy); });
  return read(copy);
}

Work& Work::then(std::vector<at::Tensor> tensors, std::function<void()> step) {
  std::ranges::move(tensors, std::back_inserter(state_->used_by_steps));
  state_->steps.push_back(std::move(step));
  return *this;
}

Work& Work::from(std::function<Rank()> source) {
  state_->source = std::move(source);
  return *this;
}

Future<> Work::awaited() { return state_->awaited.emplace().future(); }

Work& Work::start(const Future<Ready>& launched) {
  state_->launched = launched;
  state_->ready = launched.done();
  if (state_->is_on_gpu) state_->rank_context->await_launches();
  return *this;
}

const Future<>& Work::ready() const { return state_->ready; }

bool Work::has_ended() const {
  if (!ready().ready()) return false;
  if (!state_->is_on_gpu || ready().error()) return true;
  const std::scoped_lock lock(state_->mutex);
  return state_->rank_context->runtime().device().has_happened(
      state_->finished ? state_->finished : state_->launched.value().get());
}

void Work::mark_awaited() const {
  if (state_->awaited && !ready().ready()) state_->awaited->fulfil();
}

bool Work::wait_for(Duration timeout) const {
  if (ready().ready()) return true;
  mark_awaited();
  const std::shared_ptr<RankContext> rank_context = state_->context();
  return !rank_context || rank_context->wait_for(ready(), timeout);
}

void Work::wait() const {
  wait_for(Duration::max());
  // These are dropped after the lock, since freeing a tensor may wait for Python.
  std::shared_ptr<RankContext> rank_context;
  std::vector<std::function<void()>> steps;
  std::vector<at::Tensor> used;
  const std::scoped_lock lock(state_->mutex);
  rank_context = state_->is_on_gpu ? state_->rank_context : std::move(state_->rank_context);
  steps.swap(state_->steps);
  used.swap(state_->used_by_steps);
  const Ready event = state_->launched.value().get();
  if (state_->is_on_gpu) {
    rank_context->runtime().device().wait(rank_context->current_stream(),
                                          state_->finished ? state_->finished : event);
  }
  if (steps.empty()) return;
  const BelowAutograd below_autograd;
  for (const auto& step : steps) step();
  if (!state_->is_on_gpu) return;
  for (const at::Tensor& tensor : used) keep_for_current_stream(tensor);
  state_->finished = rank_context->record_event();
}

Rank Work::source() const {
  if (!state_->source) throw UsageError("only a receive has a source");
  return state_->source();
}

}  // namespace stretto::detail::inline tensors

#include "stretto/strategies/activation_checkpointing/recompute.hpp"

#include <algorithm>

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include "stretto/runtime/error.hpp"
#include "stretto/strategies/activation_checkpointing/random.hpp"

namespace stretto::detail::inline strategies {
namespace {

using TensorVector = std::vector<at::Tensor>;

thread_local bool is_in_first_run = false;

TensorVector clones_of(const TensorVector& tensors) {
  TensorVector copies;
  for (const at::Tensor& tensor : tensors) copies.push_back(tensor.detach().clone());
  return copies;
}

void overwrite(const TensorVector& tensors, const TensorVector& values) {
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    tensors[index].variable_data().copy_(values[index]);
  }
}

std::int64_t changes_of(const TensorVector& tensors) {
  std::int64_t changes = 0;
  for (const at::Tensor& tensor : tensors) changes += version_of(tensor);
  return changes;
}

[[noreturn]] void refuse_second_graph() {
  throw UsageError(
      "the loss holds a tensor that a recomputed unit left in a member when it ran again in "
      "backward: read such members after each forward, and clear them before it");
}

[[noreturn]] void refuse_other_operations() {
  throw UsageError(
      "a recomputed unit did something else when it ran again in backward: it may depend only on "
      "its arguments, parameters and buffers, and on LibTorch's generators");
}

/// One checkpointed call. The nodes of the first run's graph own it.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(Replay replay, at::Device device)
      : replay_(std::move(replay)), device_(device), random_(device) {
    for (at::Tensor& input : replay_.inputs) {
      input = input.detach().requires_grad_(input.requires_grad());
      if (input.requires_grad()) input.register_hook([](const auto&) { refuse_second_graph(); });
    }
  }

  // The first run keeps its saved tensors until it ends, since a forward may take gradients itself.
  UnpackHook pack(const at::Tensor& tensor) {
    const auto slot = std::make_shared<Slot>(std::in_place, tensor);
    saved_.emplace_back(slot, tensor.numel());
    return [self = shared_from_this(), slot] { return self->unpack(*slot); };
  }

  void end_first_run() {
    expect_same_inputs(
        "a recomputed unit changed its input in place, so it cannot run again: write "
        "`x = x + y` for `x += y`, and begin with no in-place ReLU");
    has_run_ = true;
    for (const auto& [weak, elements] : saved_) {
      if (const auto slot = weak.lock()) slot->reset();
    }
  }

 private:
  using Slot = std::optional<SavedTensor>;

  void expect_same_inputs(const char* fault) const {
    if (changes_of(replay_.inputs) != input_changes_) throw UsageError(fault);
  }

  at::Tensor unpack(Slot& slot) {
    if (!slot) run_again();
    const at::Tensor tensor = slot.value().get();
    if (has_run_) slot.reset();
    return tensor;
  }

  void run_again() {
    expect_same_inputs(
        "the input of a recomputed unit has been modified by an inplace operation, so the unit "
        "cannot run again: write `x = x + y` for `x += y`");
    const TensorVector current = clones_of(replay_.buffers);
    overwrite(replay_.buffers, buffers_before_);
    const auto restore = c10::make_scope_exit([&] { overwrite(replay_.buffers, current); });

    const auto again = std::make_shared<std::vector<SavedTensor>>();
    {
      const at::ThreadLocalStateGuard same_modes(modes_);
      const RandomGuard same_numbers(device_, random_);
      const SavedTensorHooks hooks([&](const at::Tensor& tensor) -> UnpackHook {
        const std::size_t place = again->size();
        if (place == saved_.size() || saved_[place].second != tensor.numel()) {
          refuse_other_operations();
        }
        again->emplace_back(is_buffer(tensor) ? tensor.clone() : tensor);
        return [weak = std::weak_ptr(again), place] {
          const auto tensors = weak.lock();
          if (!tensors) refuse_second_graph();
          return (*tensors)[place].get();
        };
      });
      replay_.forward(replay_.inputs);
    }
    if (again->size() != saved_.size()) refuse_other_operations();
    for (std::size_t place = 0; place < saved_.size(); ++place) {
      if (const auto slot = saved_[place].first.lock()) *slot = (*again)[place];
    }
  }

  // The second run must save a copy of a buffer, since the buffer gets its current value back
  // before backward reads it.
  bool is_buffer(const at::Tensor& tensor) const {
    return tensor.has_storage() && std::ranges::any_of(replay_.buffers, [&](const auto& buffer) {
             return buffer.has_storage() && buffer.is_alias_of(tensor);
           });
  }

  Replay replay_;
  const at::Device device_;
  const RandomState random_;
  const at::ThreadLocalState modes_;
  const TensorVector buffers_before_ = clones_of(replay_.buffers);
  const std::int64_t input_changes_ = changes_of(replay_.inputs);
  /// In the order of saving, each with its number of elements. A slot goes with its node.
  std::vector<std::pair<std::weak_ptr<Slot>, std::int64_t>> saved_;
  bool has_run_ = false;
};

}  // namespace

SavedTensor::SavedTensor(const at::Tensor& tensor)
    : data_(tensor.tensor_data()), version_(version_of(data_)) {}

at::Tensor SavedTensor::get() const {
  if (version_of(data_) == version_) return data_;
  throw UsageError(
      fmt::format("a tensor of shape {} that a unit needs in backward has been modified by an "
                  "inplace operation: write `x = x + y` for `x += y`",
                  data_.sizes().vec()));
}

void run_recomputed(const std::function<void()>& forward, Replay replay, at::Device device,
                    const std::function<UnpackHook(const at::Tensor&, UnpackHook)>& watch) {
  const auto job = std::make_shared<Recomputation>(std::move(replay), device);
  const SavedTensorHooks hooks(
      [&](const at::Tensor& tensor) { return watch(tensor, job->pack(tensor)); });
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(is_in_first_run, true)] { is_in_first_run = outer; });
  forward();
  job->end_first_run();
}

bool are_saved_tensors_dropped() { return is_in_first_run; }

std::vector<at::Tensor> swap_tensors(const TensorSlots& slots,
                                     const std::vector<at::Tensor>& values) {
  std::vector<at::Tensor> before;
  before.reserve(slots.size());
  for (at::Tensor* slot : slots) {
    before.push_back(std::exchange(*slot, values.empty() ? at::empty({0}) : values[before.size()]));
  }
  return before;
}

}  // namespace stretto::detail::inline strategies

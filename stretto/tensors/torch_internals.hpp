// Everything that Stretto uses of LibTorch beyond its public interface, each use under a plain
// name. Any of it may change in a release of PyTorch, and then this file and its source are the
// ones to repair. python/_stretto/torch_internals.py does the same for Python.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

namespace stretto::detail::inline tensors {

// Tensors.

/// Equal for two handles of one tensor, and different for its views. LibTorch's optimizers keep
/// their state under it.
void* identity_of(const at::Tensor& tensor);
/// The tensor that a view was taken of.
const at::TensorBase& base_of_view(const at::Tensor& view);
/// Counts the in-place changes to the tensor and its views.
std::int64_t version_of(const at::Tensor& tensor);
/// Gives the tensor a version counter of its own, at 0.
void reset_version(const at::Tensor& tensor);

/// While one lives, this thread's operators make no graph and change no version. They may write to
/// any tensor, be it a parameter or one made in inference mode.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

// Storages whose memory comes and goes, while the tensors that view them stay.

at::Storage storage_without_memory(std::size_t bytes, at::Device device);
/// Unlike is_alias_of(), it touches no memory.
bool lies_in(const at::Tensor& tensor, const at::Storage& storage);
/// The storage uses `data` from now on, and holds `owner` for as long as it does.
void attach_memory(const at::Storage& storage, void* data, std::shared_ptr<void> owner);
/// Takes the storage's memory away. Until it gets some again, each access throws `message`.
void detach_memory(const at::Storage& storage, const std::string& message);

// Tensors whose uses by operators are seen, as `__torch_dispatch__` sees them in Python.

struct TensorUse {
  at::Tensor tensor;
  bool writes = false;
  /// If the operator is copy_ and writes this: its source, unless that is watched too.
  at::Tensor assigned;
};

struct Interception {
  /// If defined, the storage has this memory while the operator runs, and none afterwards.
  at::Tensor memory;
  std::function<void()> after;
};

/// Is called before an operator uses the values of watched tensors in its storage. It and `after`
/// run without gradients, and their own operators are not watched.
using StorageWatcher = std::function<Interception(const std::vector<TensorUse>&)>;

/// An empty one removes it, which must come before the storage is freed.
void set_watcher(const at::Storage& storage, StorageWatcher watcher);
/// Views that are taken of it from now on, `data()` included, inherit this.
void set_watched(const at::Tensor& tensor, bool is_watched);
/// `data()`, `detach()` and `set_data()` pass the mark on. Other views have none.
void set_mark(const at::Tensor& tensor, std::uint64_t mark);
std::optional<std::uint64_t> mark_of(const at::Tensor& tensor);

// The autograd graph.

using GraphNode = torch::autograd::Node;
/// Runs before its node, and may replace the gradients that the node gets.
using NodeHook = torch::autograd::FunctionPreHook;

void add_node_hook(GraphNode& node, std::unique_ptr<NodeHook> hook);
/// A thread numbers its nodes in the order in which it makes them.
std::uint64_t sequence_number_of(const GraphNode& node);
std::uint64_t next_sequence_number();

/// The node that adds a parameter's gradient to its `grad`. The parameter holds that node weakly,
/// so the node and its hooks last only as long as a graph or this pointer does.
std::shared_ptr<GraphNode> grad_accumulator_of(const at::Tensor& parameter);
/// Whether the parameter has such a node now, with a hook that `matches`.
bool has_accumulator_hook(const at::Tensor& parameter,
                          const std::function<bool(const NodeHook&)>& matches);
/// Whether the program has registered a hook on the tensor.
bool has_tensor_hooks(const at::Tensor& tensor);

// The backward pass that the calling thread is working for.

bool is_in_backward();
/// Whether the pass's graph has this node. LibTorch does not count the graph's root.
bool is_in_backward_graph(const GraphNode* node);
/// Calls `callback` once all the pass's nodes have run.
void call_at_end_of_backward(std::function<void()> callback);
/// Runs a backward pass for which is_in_marked_backward() holds, on every thread that works for it.
void run_marked_backward(const std::vector<at::Tensor>& roots,
                         const std::vector<at::Tensor>& gradients);
bool is_in_marked_backward();

// How autograd keeps the tensors that backward needs.

using UnpackHook = std::function<at::Tensor()>;
/// Takes a tensor that autograd would save, and returns the function that gives it back.
using PackHook = std::function<UnpackHook(const at::Tensor&)>;

/// The C++ form of torch.autograd.graph.saved_tensors_hooks. While it lives, it applies to all that
/// this thread saves. Of several, the innermost applies.
class SavedTensorHooks {
 public:
  explicit SavedTensorHooks(PackHook pack);
  ~SavedTensorHooks();
  SavedTensorHooks(const SavedTensorHooks&) = delete;
  SavedTensorHooks& operator=(const SavedTensorHooks&) = delete;

  /// True if Python is in the process. These hooks would take the place of the program's own.
  static bool would_hide_python_hooks();

 private:
  const PackHook pack_;
  const PackHook* outer_;
};

// Kernels.

/// One step of an optimizer on a list of tensors. The gradients are divided by `divisor` first.
struct FusedUpdate {
  at::TensorList values;
  at::TensorList gradients;
  double lr = 0;
  double weight_decay = 0;
  at::Tensor divisor;
};

struct FusedAdam {
  /// True for AdamW.
  bool decouples_decay = false;
  at::TensorList exp_avg;
  at::TensorList exp_avg_sq;
  at::TensorList steps;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
};

void fused_adam_step(const FusedUpdate& update, const FusedAdam& adam);
/// Without dampening, so that buffers of zeros need no special first step.
void fused_sgd_step(const FusedUpdate& update, at::TensorList momentum_buffers, double momentum,
                    bool nesterov);
/// Sets the contiguous matrix `sum` to `left` times `right`, or with `adds` adds that, by oneDNN.
/// It has no derivative.
void multiply_by_onednn(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                        bool adds);
/// The 2-norm of each tensor, in few launches.
std::vector<at::Tensor> norm_of_each(at::TensorList tensors);
/// Fails with `message` unless the one element of `holds` is true. It does not wait for the device.
void assert_on_device(const at::Tensor& holds, const char* message);
/// Whether no fused kernel takes these grouped heads in scaled_dot_product_attention.
bool is_causal_attention_unfused(const at::Tensor& queries, const at::Tensor& keys,
                                 const at::Tensor& values, double dropout, double scale);

// Devices, memory and the build.

/// The calling thread's stream on any kind of device, the CPU included.
c10::Stream current_stream_on(at::Device device);
c10::Stream pooled_stream_on(at::Device device);
/// Keeps the allocator from reusing the GPU tensor's memory before the calling thread's stream has
/// done what it has been given.
void keep_for_current_stream(const at::Tensor& tensor);
/// These tell PyTorch's profiler of a CPU tensor's memory.
void report_allocation(void* data, std::size_t bytes);
void report_release(void* data);
/// A setting that LibTorch was built with, such as "CUDA_VERSION". Empty if it has none.
std::string libtorch_build_setting(const std::string& name);

/// Exchanges the states of a CPU generator and the default one. No other thread may use either.
void swap_with_default_generator(const at::Generator& generator);

}  // namespace stretto::detail::inline tensors

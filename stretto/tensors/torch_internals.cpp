#include "stretto/tensors/torch_internals.hpp"

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <caffe2/core/common.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/library.h>
#include <torch/version.h>

// LibTorch exports it, and installs no header for it.
namespace at::native {
void mkldnn_matmul(const Tensor& left, const Tensor& right, const Tensor& result, float beta,
                   float alpha);
}

namespace stretto::detail::inline tensors {

// allow_access() undoes the mark that makes a storage throw when it is touched.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14

static void allow_access(c10::StorageImpl& storage) { storage.clear_data_ptr_access_error_msg_(); }

#else

// LibTorch 2.11 can set the mark and has no call that clears it. An explicit instantiation may name
// a private member, and its friend hands that out.
bool& access_mark(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* member>
struct AccessMark {
  friend bool& access_mark(c10::StorageImpl& storage) { return storage.*member; }
};
template struct AccessMark<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

static void allow_access(c10::StorageImpl& storage) { access_mark(storage) = false; }

#endif

namespace {

/// Autograd hands a thread's debug info on to the threads that run its pass. Training has no other
/// use for this kind of it.
struct BackwardMark : c10::DebugInfoBase {
  static c10::DebugInfoKind kind() { return c10::DebugInfoKind::PRODUCER_INFO; }
};

using torch::autograd::SavedVariableHooks;
using torch::autograd::variable_list;

thread_local const PackHook* innermost_pack_hook = nullptr;

class HooksOfOneTensor final : public SavedVariableHooks {
 public:
  void call_pack_hook(const at::Tensor& tensor) override {
    unpack_ = (*innermost_pack_hook)(tensor);
  }
  at::Tensor call_unpack_hook() override { return unpack_(); }

 private:
  UnpackHook unpack_;
};

/// Passes execute() on, with whatever parameters it has in this release.
template <class Execute>
class ForwardingEngine;

template <class... Parameters>
class ForwardingEngine<variable_list (torch::autograd::Engine::*)(Parameters...)>
    : public torch::autograd::Engine {
 public:
  variable_list execute(Parameters... arguments) override { return usual_.execute(arguments...); }

 protected:
  Engine& usual_ = get_default_engine();
};

/// LibTorch asks its default autograd engine for these hooks, and only Python's has any. This one
/// takes that place, and leaves all other work to the engine that was there.
class AutogradWithHooks final
    : public ForwardingEngine<decltype(&torch::autograd::Engine::execute)> {
 public:
  /// It is never destroyed, since a graph may be built at any time.
  static AutogradWithHooks& instance() {
    static auto* const engine = new AutogradWithHooks;
    return *engine;
  }

  bool replaces_pythons() const { return &usual_ != &get_base_engine(); }

  std::unique_ptr<SavedVariableHooks> get_default_saved_variable_hooks() override {
    if (innermost_pack_hook) return std::make_unique<HooksOfOneTensor>();
    return usual_.get_default_saved_variable_hooks();
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return usual_.make_anomaly_metadata();
  }
};

// LibTorch keeps this key for other projects. It comes before autograd.
constexpr c10::DispatchKey watched_key = c10::DispatchKey::DeferredInit;

struct KeysOfTensor : c10::TensorImpl {
  using TensorImpl::key_set_;
};

struct Mark final : c10::BackendMeta {
  explicit Mark(std::uint64_t value) : value(value) {}
  std::uint64_t value;
};

class Watchers {
 public:
  /// It is never destroyed, since a watched tensor may be used at any time.
  static Watchers& instance() {
    static auto* const watchers = new Watchers;
    return *watchers;
  }

  void set(const at::Storage& storage, StorageWatcher watcher) {
    const std::scoped_lock lock(mutex_);
    if (watcher) {
      by_storage_[storage.unsafeGetStorageImpl()] = std::move(watcher);
    } else {
      by_storage_.erase(storage.unsafeGetStorageImpl());
    }
  }

 private:
  /// What one operator does with one storage.
  struct Use {
    at::Storage storage;
    StorageWatcher watcher;
    std::vector<TensorUse> tensors;
    Interception interception;
  };

  Watchers() { library_.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>()); }

  void collect(const c10::IValue& value, bool writes, std::vector<Use>& uses) {
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) collect(item, writes, uses);
    }
    if (!value.isTensor()) return;
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.key_set().has(watched_key) || tensor.numel() == 0) return;
    auto use =
        std::ranges::find_if(uses, [&](const Use& each) { return lies_in(tensor, each.storage); });
    if (use == uses.end()) {
      const std::scoped_lock lock(mutex_);
      const auto found = by_storage_.find(tensor.storage().unsafeGetStorageImpl());
      if (found == by_storage_.end()) return;
      use = uses.insert(uses.end(), {tensor.storage(), found->second});
    }
    use->tensors.push_back({tensor, writes});
  }

  /// Those that may copy, such as `to`, do so by another operator.
  static bool only_views(const c10::OperatorHandle& op) {
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    const c10::AliasInfo* alias = arguments.front().alias_info();
    return alias && (!alias->isWrite() || op.hasTag(at::Tag::inplace_view));
  }

  /// As torch::load does. set_ would take the tensor out of its storage, and drop its hooks.
  static bool loads_by_set(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
    static const c10::OperatorName set{"aten::set_", "source_Tensor"};
    if (op.operator_name() != set) return false;
    const at::Tensor& target = stack[stack.size() - 2].toTensor();
    return target.key_set().has(watched_key) && target.sizes() == stack.back().toTensor().sizes();
  }

  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
    const auto next = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, watched_key);
    if (loads_by_set(op, *stack)) {
      const at::Tensor source = torch::jit::pop(*stack).toTensor();
      stack->back().toTensor().copy_(source);
      return;
    }
    if (only_views(op)) return op.redispatchBoxed(next, stack);
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    std::vector<Use> uses;
    for (std::size_t place = 0; place < arguments.size(); ++place) {
      const c10::AliasInfo* alias = arguments[place].alias_info();
      instance().collect(torch::jit::peek(*stack, place, arguments.size()),
                         alias && alias->isWrite(), uses);
    }

    static const c10::OperatorName copy{"aten::copy_", ""};
    if (op.operator_name() == copy && !uses.empty()) {
      const at::Tensor& source = torch::jit::peek(*stack, 1, arguments.size()).toTensor();
      if (!source.key_set().has(watched_key)) uses.front().tensors.front().assigned = source;
    }

    const c10::impl::ExcludeDispatchKeyGuard unwatched(watched_key);
    const auto for_each_use = [&](const auto& call) {
      const c10::InferenceMode as_usual(false);
      const at::NoGradGuard no_grad;
      std::ranges::for_each(uses, call);
    };
    for_each_use([](Use& use) { use.interception = use.watcher(use.tensors); });
    run_with_memory(uses, [&] { op.redispatchBoxed(next, stack); });
    for_each_use([](Use& use) {
      if (use.interception.after) use.interception.after();
    });
  }

  template <class Run>
  static void run_with_memory(const std::vector<Use>& uses, const Run& run) {
    const auto take_back = c10::make_scope_exit([&] {
      for (const Use& use : uses) {
        if (!use.interception.memory.defined()) continue;
        detach_memory(use.storage,
                      "a sharded parameter or gradient has no memory of its own: use its clone(), "
                      "or for torch::save the engine's copy_to");
      }
    });
    for (const Use& use : uses) {
      const at::Tensor& memory = use.interception.memory;
      if (memory.defined()) attach_memory(use.storage, memory.data_ptr(), nullptr);
    }
    run();
  }

  torch::Library library_{torch::Library::IMPL, "_", watched_key, __FILE__, __LINE__};
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, StorageWatcher> by_storage_;
};

}  // namespace

void* identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

const at::TensorBase& base_of_view(const at::Tensor& view) { return view._base(); }

std::int64_t version_of(const at::Tensor& tensor) { return tensor._version(); }

void reset_version(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
}

at::Storage storage_without_memory(std::size_t bytes, at::Device device) {
  return at::Storage({}, bytes, at::DataPtr(nullptr, device));
}

bool lies_in(const at::Tensor& tensor, const at::Storage& storage) {
  return tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl() == storage.unsafeGetStorageImpl();
}

void attach_memory(const at::Storage& storage, void* data, std::shared_ptr<void> owner) {
  c10::StorageImpl& inside = *storage.unsafeGetStorageImpl();
  allow_access(inside);
  inside.set_data_ptr_noswap(c10::InefficientStdFunctionContext::makeDataPtr(
      data, [owner = std::move(owner)](void* /*data*/) {}, inside.device()));
}

void detach_memory(const at::Storage& storage, const std::string& message) {
  c10::StorageImpl& inside = *storage.unsafeGetStorageImpl();
  inside.set_data_ptr_noswap({nullptr, inside.device()});
  inside.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void set_watcher(const at::Storage& storage, StorageWatcher watcher) {
  Watchers::instance().set(storage, std::move(watcher));
}

void set_watched(const at::Tensor& tensor, bool is_watched) {
  Watchers::instance();
  c10::DispatchKeySet& keys = tensor.unsafeGetTensorImpl()->*&KeysOfTensor::key_set_;
  keys = is_watched ? keys.add(watched_key) : keys.remove(watched_key);
}

void set_mark(const at::Tensor& tensor, std::uint64_t mark) {
  tensor.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Mark>(mark));
}

std::optional<std::uint64_t> mark_of(const at::Tensor& tensor) {
  const auto* mark = dynamic_cast<const Mark*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return mark ? std::optional(mark->value) : std::nullopt;
}

void add_node_hook(GraphNode& node, std::unique_ptr<NodeHook> hook) {
  node.add_pre_hook(std::move(hook));
}

std::uint64_t sequence_number_of(const GraphNode& node) { return node.sequence_nr(); }

std::uint64_t next_sequence_number() { return at::sequence_number::peek(); }

// Releases of LibTorch differ in the kind of pointer that owns a node.
std::shared_ptr<GraphNode> grad_accumulator_of(const at::Tensor& parameter) {
  const auto edge =
      std::make_shared<torch::autograd::Edge>(torch::autograd::impl::gradient_edge(parameter));
  return {edge, edge->function.get()};
}

bool has_accumulator_hook(const at::Tensor& parameter,
                          const std::function<bool(const NodeHook&)>& matches) {
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(parameter);
  return accumulator && std::ranges::any_of(accumulator->pre_hooks(),
                                            [&](const auto& hook) { return matches(*hook); });
}

bool has_tensor_hooks(const at::Tensor& tensor) {
  return !torch::autograd::impl::hooks(tensor).empty();
}

bool is_in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

bool is_in_backward_graph(const GraphNode* node) {
  return torch::autograd::get_current_graph_task_nodes_in_graph()->contains(
      const_cast<GraphNode*>(node));
}

void call_at_end_of_backward(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

void run_marked_backward(const std::vector<at::Tensor>& roots,
                         const std::vector<at::Tensor>& gradients) {
  const c10::DebugInfoGuard mark(BackwardMark::kind(), std::make_shared<BackwardMark>());
  torch::autograd::backward(roots, gradients);
}

bool is_in_marked_backward() {
  const auto* info = c10::ThreadLocalDebugInfo::get(BackwardMark::kind());
  return dynamic_cast<const BackwardMark*>(info) != nullptr;
}

SavedTensorHooks::SavedTensorHooks(PackHook pack)
    : pack_(std::move(pack)), outer_(std::exchange(innermost_pack_hook, &pack_)) {
  // It must find the usual engine before it takes its place.
  if (&AutogradWithHooks::instance() != &torch::autograd::Engine::get_default_engine()) {
    torch::autograd::set_default_engine_stub(
        []() -> torch::autograd::Engine& { return AutogradWithHooks::instance(); });
  }
}

SavedTensorHooks::~SavedTensorHooks() { innermost_pack_hook = outer_; }

bool SavedTensorHooks::would_hide_python_hooks() {
  return AutogradWithHooks::instance().replaces_pythons();
}

void fused_adam_step(const FusedUpdate& update, const FusedAdam& adam) {
  const auto kernel =
      adam.decouples_decay ? at::_ops::_fused_adamw_::call : at::_ops::_fused_adam_::call;
  kernel(update.values, update.gradients, adam.exp_avg, adam.exp_avg_sq, {}, adam.steps, update.lr,
         adam.beta1, adam.beta2, update.weight_decay, adam.eps, /*amsgrad=*/false,
         /*maximize=*/false, update.divisor, {});
}

void fused_sgd_step(const FusedUpdate& update, at::TensorList momentum_buffers, double momentum,
                    bool nesterov) {
  at::_fused_sgd_(update.values, update.gradients, momentum_buffers, update.weight_decay, momentum,
                  update.lr, /*dampening=*/0, nesterov, /*maximize=*/false,
                  /*is_first_step=*/false, update.divisor);
}

// As an operator, it is seen by watchers and profilers.
void multiply_by_onednn(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right,
                        bool adds) {
  static const auto handle = [] {
    static auto* const library =
        new torch::Library(torch::Library::FRAGMENT, "stretto", std::nullopt, __FILE__, __LINE__);
    library->def(
        "multiply_(Tensor(a!) sum, Tensor left, Tensor right, bool adds) -> ()",
        torch::dispatch(c10::DispatchKey::CPU, [](const at::Tensor& result, const at::Tensor& one,
                                                  const at::Tensor& other, bool keeps) {
          at::native::mkldnn_matmul(one, other, result, keeps ? 1 : 0, 1);
        }));
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("stretto::multiply_", "")
        .typed<decltype(multiply_by_onednn)>();
  }();
  handle.call(sum, left, right, adds);
}

std::vector<at::Tensor> norm_of_each(at::TensorList tensors) { return at::_foreach_norm(tensors); }

void assert_on_device(const at::Tensor& holds, const char* message) {
  at::_assert_async(holds, message);
}

bool is_causal_attention_unfused(const at::Tensor& queries, const at::Tensor& keys,
                                 const at::Tensor& values, double dropout, double scale) {
  return at::_fused_sdp_choice(queries, keys, values, /*attn_mask=*/{}, dropout, /*is_causal=*/true,
                               scale,
                               /*enable_gqa=*/true) == static_cast<int>(at::SDPBackend::math);
}

c10::Stream current_stream_on(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream pooled_stream_on(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

void keep_for_current_stream(const at::Tensor& tensor) {
  c10::impl::VirtualGuardImpl(tensor.device().type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), current_stream_on(tensor.device()));
}

void report_allocation(void* data, std::size_t bytes) {
  c10::profiledCPUMemoryReporter().New(data, bytes);
}

void report_release(void* data) { c10::profiledCPUMemoryReporter().Delete(data); }

std::string libtorch_build_setting(const std::string& name) {
  const auto& settings = caffe2::GetBuildOptions();
  const auto found = settings.find(name);
  return found == settings.end() ? "" : found->second;
}

void swap_with_default_generator(const at::Generator& generator) {
  auto& one = *generator.get<at::CPUGeneratorImpl>();
  auto& other = *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  const auto swap = [&](auto get, auto set) {
    const auto kept = (one.*get)();
    (one.*set)((other.*get)());
    (other.*set)(kept);
  };
  using Cpu = at::CPUGeneratorImpl;
  swap(&Cpu::engine, &Cpu::set_engine);
  swap(&Cpu::next_float_normal_sample, &Cpu::set_next_float_normal_sample);
  swap(&Cpu::next_double_normal_sample, &Cpu::set_next_double_normal_sample);
}

}  // namespace stretto::detail::inline tensors

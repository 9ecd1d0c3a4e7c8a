#include "stretto/strategies/activation_checkpointing/saved_tensors.hpp"

#include <fmt/ranges.h>
#include <torch/csrc/autograd/engine.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline strategies {
namespace {

using torch::autograd::edge_list;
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

/// LibTorch asks its default autograd engine for these hooks, and only Python's has any. This one
/// takes that place, and leaves all other work to the engine that was there.
class AutogradWithHooks final : public torch::autograd::Engine {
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

  variable_list execute(const edge_list& roots, const variable_list& inputs, bool keep_graph,
                        bool create_graph, bool accumulate_grad,
                        const edge_list& outputs) override {
    return usual_.execute(roots, inputs, keep_graph, create_graph, accumulate_grad, outputs);
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return usual_.make_anomaly_metadata();
  }

 private:
  Engine& usual_ = get_default_engine();
};

}  // namespace

SavedTensorHooks::SavedTensorHooks(PackHook pack)
    : pack_(std::move(pack)), outer_(std::exchange(innermost_pack_hook, &pack_)) {
  // It must find the usual engine before it takes its place.
  if (&AutogradWithHooks::instance() != &torch::autograd::Engine::get_default_engine()) {
    torch::autograd::set_default_engine_stub(
        []() -> torch::autograd::Engine& { return AutogradWithHooks::instance(); });
  }
}

SavedTensorHooks::~SavedTensorHooks() { innermost_pack_hook = outer_; }

bool SavedTensorHooks::hide_pythons() { return AutogradWithHooks::instance().replaces_pythons(); }

SavedTensor::SavedTensor(const at::Tensor& tensor)
    : data_(tensor.tensor_data()), version_(data_._version()) {}

at::Tensor SavedTensor::get() const {
  if (data_._version() == version_) return data_;
  throw UsageError(
      fmt::format("a tensor of shape {} that a unit needs in backward has been modified by an "
                  "inplace operation: write `x = x + y` for `x += y`",
                  data_.sizes().vec()));
}

}  // namespace stretto::detail::inline strategies

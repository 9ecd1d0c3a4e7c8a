// Marks a module as a unit: what FSDP gathers at once, and what recomputation runs again.
//
//   stretto::Unit<BlockImpl> block{width};      // was: Block block{width};
//   register_module("block", block);
//   y = block(x);
//
// Its parameters keep their names, and are whole during its forward. A parameter that two
// units share belongs to the unit around both. Without an engine it is the plain module.
#pragma once

#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include "stretto/runtime/error.hpp"
#include "stretto/strategies/engine_interface.hpp"

namespace stretto {
namespace detail::inline strategies {

/// An argument through which a forward may hand out tensors.
template <class T>
concept PointerToTensors = std::is_convertible_v<T, const at::Tensor*> ||
                           std::is_convertible_v<T, const std::vector<at::Tensor>*>;

/// A copy of an argument, for the forward's second run. That run must leave the caller's
/// containers alone, which may be gone by then.
template <class Argument>
struct KeptArgument {
  explicit KeptArgument(Argument argument) : value(std::move(argument)) {}
  Argument& get() { return value; }

  Argument value;
};

template <class Pointee>
  requires PointerToTensors<Pointee*>
struct KeptArgument<Pointee*> {
  explicit KeptArgument(Pointee* argument) {
    if (argument) value = *argument;
  }
  Pointee* get() { return value ? &*value : nullptr; }

  std::optional<std::remove_const_t<Pointee>> value;
};

class UnitBase : public Attached {
 public:
  template <class Body, class... Args>
  auto call_as_unit(const torch::nn::Module& module, Body body, Args&&... arguments) {
    using Result = std::decay_t<std::invoke_result_t<Body&, Args...>>;
    const std::shared_ptr<EngineInterface> engine = engine_.lock();
    if (!engine) return Result(body(std::forward<Args>(arguments)...));
    std::optional<Result> result;
    engine->call(number_, module.is_training(), [&](bool recomputes) {
      std::optional<Replay> replay;
      if (recomputes) replay = replay_of(module, body, arguments...);
      engine->run_forward([&] { result.emplace(body(std::forward<Args>(arguments)...)); },
                          std::move(replay));
      return tensors_in(*result);
    });
    return std::move(*result);
  }

 private:
  template <class Body, class... Args>
  static Replay replay_of(const torch::nn::Module& module, Body body, Args&... arguments) {
    if constexpr ((std::is_copy_constructible_v<std::decay_t<Args>> && ...)) {
      const auto slots_of = [](auto&... each) {
        TensorSlots slots;
        (find_tensors(each.value, slots), ...);
        return slots;
      };
      std::tuple<KeptArgument<std::decay_t<Args>>...> kept(arguments...);
      auto inputs = swap_tensors(std::apply(slots_of, kept));
      return {std::move(inputs), module.buffers(), [=](const std::vector<at::Tensor>& tensors) {
                auto copy = kept;
                swap_tensors(std::apply(slots_of, copy), tensors);
                std::apply([&](auto&... each) { body(each.get()...); }, copy);
              }};
    } else {
      throw UsageError("a recomputed unit has an argument that cannot be copied: pass a pointer");
    }
  }
};

template <class Impl>
class AnyUnit : public Impl, public UnitBase {
 public:
  using Impl::Impl;

  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& /*device*/) const override {
    throw UsageError("a unit cannot be cloned: build another model, and use Engine::copy_to");
  }

 protected:
  template <class... Args>
  auto forward_as_unit(Args&&... arguments) {
    auto body = [this]<class... Passed>(Passed&&... passed) {
      return Impl::forward(std::forward<Passed>(passed)...);
    };
    return call_as_unit(*this, body, std::forward<Args>(arguments)...);
  }
};

template <class Impl>
concept TakesOneTensor = requires {
  static_cast<at::Tensor (Impl::*)(at::Tensor)>(&Impl::forward);
} || requires { static_cast<at::Tensor (Impl::*)(const at::Tensor&)>(&Impl::forward); };

}  // namespace detail::inline strategies

template <class Impl>
class UnitImpl : public detail::AnyUnit<Impl> {
 public:
  using detail::AnyUnit<Impl>::AnyUnit;

  template <class... Args>
  auto forward(Args&&... arguments) {
    return this->forward_as_unit(std::forward<Args>(arguments)...);
  }
};

/// torch::nn::Sequential takes only modules whose forward is no template.
template <detail::TakesOneTensor Impl>
class UnitImpl<Impl> : public detail::AnyUnit<Impl> {
 public:
  using detail::AnyUnit<Impl>::AnyUnit;

  at::Tensor forward(const at::Tensor& input) { return this->forward_as_unit(input); }
};

/// Takes the arguments of `Impl`'s constructor.
template <class Impl>
class Unit : public torch::nn::ModuleHolder<UnitImpl<Impl>> {
 public:
  using torch::nn::ModuleHolder<UnitImpl<Impl>>::ModuleHolder;

  /// ModuleHolder's own returns void for a forward that is a template.
  template <class... Args>
  auto operator()(Args&&... arguments) {
    return this->get()->forward(std::forward<Args>(arguments)...);
  }
};

}  // namespace stretto

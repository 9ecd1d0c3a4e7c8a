// Marks a module as a unit: what FSDP gathers at once, and what recomputation runs again.
//
//   stretto::Unit<BlockImpl> block{width};      // was: Block block{width};
//   register_module("block", block);
//   y = block(x);
//
// Its parameters keep their names, and may be used only during its forward. A parameter that two
// units share belongs to the unit around both. Without an engine it is the plain module.
#pragma once

#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include "stretto/runtime/error.hpp"
#include "stretto/strategies/unit_host.hpp"

namespace stretto {
namespace detail {

class UnitBase : public Attached {
 public:
  template <class Body, class... Args>
  auto call_as_unit(const torch::nn::Module& module, Body body, Args&&... arguments) {
    using Result = std::decay_t<std::invoke_result_t<Body&, Args...>>;
    const std::shared_ptr<UnitHost> host = host_.lock();
    if (!host) return Result(body(std::forward<Args>(arguments)...));
    std::optional<Result> result;
    host->call(number_, module.is_training(), [&](bool recomputes) {
      result.emplace(recomputes ? recompute<Result>(*host, module, body, arguments...)
                                : body(std::forward<Args>(arguments)...));
      return tensors_in(*result);
    });
    return std::move(*result);
  }

 private:
  // Autograd keeps the tensors; the other arguments are kept here, as copies.
  template <class Result, class Body, class... Args>
  Result recompute(UnitHost& host, const torch::nn::Module& module, Body body, Args&... arguments) {
    if constexpr ((std::is_copy_constructible_v<std::decay_t<Args>> && ...)) {
      std::tuple<std::decay_t<Args>...> kept(arguments...);
      const auto inputs = swap_tensors(tensors_in(kept));
      auto result = std::make_shared<std::optional<Result>>();
      const auto outputs = host.recompute(number_, module, inputs, [=](const auto& tensors) {
        auto copy = kept;
        swap_tensors(tensors_in(copy), tensors);
        return swap_tensors(tensors_in(result->emplace(std::apply(body, copy))));
      });
      swap_tensors(tensors_in(**result), outputs);
      return std::move(**result);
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

}  // namespace detail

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

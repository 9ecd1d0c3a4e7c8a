// Shows a test which of LibTorch's operators some code calls, and on what.
#pragma once

#include <functional>
#include <string_view>

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

namespace stretto::testing {

using OperatorVisitor =
    std::function<void(std::string_view name, c10::ArrayRef<const c10::IValue> arguments)>;

/// Runs `body`, and calls `visit` before each operator of its thread and of its backward passes.
inline void watch_operators(const OperatorVisitor& visit, const std::function<void()>& body) {
  static const OperatorVisitor* visitor = nullptr;
  visitor = &visit;
  const auto before = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    (*visitor)(call.name(), call.inputs());
    return nullptr;
  };
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(before).needsInputs(true));
  const auto remove = c10::make_scope_exit([handle] { at::removeCallback(handle); });
  body();
}

}  // namespace stretto::testing

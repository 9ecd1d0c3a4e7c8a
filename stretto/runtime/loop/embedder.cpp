#include "stretto/runtime/loop/embedder.hpp"

namespace stretto::detail::inline runtime {
namespace {

// Never destroyed: a World with static lifetime waits after main.
Embedder*& current() {
  static auto* instance = new Embedder;
  return instance;
}

}  // namespace

Embedder& embedder() { return *current(); }

void embed_in(Embedder& interpreter) { current() = &interpreter; }

}  // namespace stretto::detail::inline runtime

// Watches the passes of one call for what would make it matter who computes a microbatch, or how
// often.
#pragma once

#include <cstdint>
#include <string_view>

#include <ATen/record_function.h>

#include "stretto/strategies/activation_checkpointing/random.hpp"
#include "stretto/strategies/ordering/sharded_model.hpp"

namespace stretto::detail::inline strategies {

/// Of several, the ranks name the last.
enum class Obstacle : std::uint8_t { none, unaudited, draws, changes_buffer, calls_collective };

/// What a pass does, as in "a pass ...".
std::string_view describe(Obstacle obstacle);

class Audit {
 public:
  explicit Audit(ShardedModel& model);
  ~Audit();
  Audit(const Audit&) = delete;
  Audit& operator=(const Audit&) = delete;

  /// Of all that has happened on this thread since it was made.
  Obstacle finding() const;

 private:
  std::uint64_t collective_calls() const;

  ShardedModel& model_;
  RandomState generators_;
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
  at::CallbackHandle observer_;
  std::uint64_t calls_;
};

}  // namespace stretto::detail::inline strategies

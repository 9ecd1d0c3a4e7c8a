// Sends floats in bf16, or in int8 with an fp32 scale for each block.
//
// A ring would round a sum again at every hop. So each part goes straight to its owner, which adds
// the parts in fp32, in the order of the ranks. The conversions are LibTorch's operators, on the
// caller's stream, and the sharding actor moves the bytes meanwhile.
#pragma once

#include <functional>
#include <list>

#include "stretto/strategies/sharding/engine_context.hpp"

namespace stretto::detail::inline strategies {

// These take one-dimensional tensors of whole blocks. What is not finite stays so, and in int8 it
// spoils its whole block.

std::int64_t packed_bytes(Wire wire, std::int64_t count);
void pack(Wire wire, const at::Tensor& values, const at::Tensor& packed);
/// Adds to `values`, or with `overwrites` replaces them.
void unpack(Wire wire, const at::Tensor& packed, const at::Tensor& values, bool overwrites);

/// Reduces gradients in up to three transfers: within the shard group, to an owner among the
/// replicas, and from that owner to all of them. A transfer starts only in these methods, so every
/// rank must call them at the same points.
class NarrowReductions {
 public:
  explicit NarrowReductions(const EngineContext& context) : context_(context) {}

  /// Leaves this rank's range of the sum in `sum`, and then calls `done`. Without `crosses`, the
  /// sum is over the shard group alone. `whole` is not read once it returns.
  void start(const FlatParameter& flat, const at::Tensor& whole, const at::Tensor& sum,
             bool crosses, std::function<void()> done);
  /// Ends the reduction of that label if it is under way.
  void finish(const std::string& label);

 private:
  enum class Stage { in_group, to_owner, from_owner };
  struct Reduction {
    std::string label;
    const DataGroups& groups;
    at::Tensor sum;
    bool crosses = false;
    std::function<void()> done;
    Stage stage = Stage::in_group;
    /// The reductions that have started since its transfer did.
    int age = 0;
    std::optional<Future<Buffer>> transfer;
    /// What arrives from each member, and the values that it is for.
    std::vector<std::pair<at::Tensor, at::Tensor>> arrivals;
  };

  void launch(Reduction& reduction, Stage stage, const at::Tensor& values) const;
  /// Ends its transfer, and starts the next. False if there is none.
  bool advance(Reduction& reduction) const;

  const EngineContext& context_;
  std::list<Reduction> open_;
};

}  // namespace stretto::detail::inline strategies

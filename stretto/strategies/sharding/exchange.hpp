// How a flat parameter's gradient and weights cross between the data ranks. The sharding actor
// decides when, and into which buffers. DDP, ZeRO and FSDP are CollectiveExchange with different
// groups, and strategy_exchange.hpp hands the same calls to a user's actor. Loop thread only.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "stretto/transports/collectives.hpp"

namespace stretto::detail::inline strategies {

/// `shard` is this rank's range of `whole`, and may lie in it.
struct FlatTransfer {
  std::size_t flat = 0;
  std::string label;
  std::vector<Rank> shard_group;
  Buffer shard;
  Buffer whole;
};

class Exchange {
 public:
  struct Reduced {
    /// Ready once `whole` is read no more.
    Future<Buffer> released;
    Future<Buffer> sum;
  };

  virtual ~Exchange() = default;

  /// Returns `whole`. Gathers of one group complete in order.
  virtual Future<Buffer> gather(const FlatTransfer& transfer,
                                std::optional<Future<Buffer>> after) = 0;
  /// Sums `whole` over the shard group, and then `shard` over the replicas.
  virtual Reduced reduce(const FlatTransfer& transfer, const std::vector<Rank>& replicas,
                         DType dtype) = 0;
  virtual void begin_step(std::int64_t /*step*/) {}
  /// A step has ended. `masters` are this rank's ranges, by flat. The reply has only the event.
  virtual Future<Buffer> after_update(std::int64_t /*step*/,
                                      const std::vector<Buffer>& /*masters*/) {
    return make_ready_future(Buffer{});
  }
  /// Ready once every call so far has been made, which on a GPU must precede the program's next.
  virtual Future<> made() const { return {}; }
};

class CollectiveExchange final : public Exchange {
 public:
  /// With an identity, its calls are an actor's, and so outside the program's order.
  explicit CollectiveExchange(Collectives& collectives, std::uint64_t identity = 0)
      : collectives_(collectives), identity_(identity) {}

  Future<Buffer> gather(const FlatTransfer& transfer, std::optional<Future<Buffer>> after) override;
  Reduced reduce(const FlatTransfer& transfer, const std::vector<Rank>& replicas,
                 DType dtype) override;

 private:
  Group group(const std::vector<Rank>& members, Lane lane) const {
    return {members, lane, identity_, identity_ != 0};
  }

  Collectives& collectives_;
  std::uint64_t identity_;
};

}  // namespace stretto::detail::inline strategies

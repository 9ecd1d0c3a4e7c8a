#include "stretto/strategies/sharding/strategy_exchange.hpp"

#include <c10/core/InferenceMode.h>

#include "stretto/runtime/support/hash.hpp"
#include "stretto/tensors/tensor_buffer.hpp"

namespace stretto::detail::inline strategies {
namespace {

class StrategyExchange final : public Exchange {
 public:
  StrategyExchange(const EngineContext& context, const std::string& actor)
      : rank_context_(context.rank_context),
        strategy_(context.options.strategy),
        identity_(hash_bytes(actor)) {
    const auto unowned_world = [&](const std::vector<Rank>& members) {
      return unowned(WorldAccess::of(WorldAccess::rank_context(context.everyone), members));
    };
    for (const FlatParameter& flat : context.table.flats) {
      Flat& own = flats_.emplace_back(Flat{flat.compute_type, flat.master_type, flat.shard.begin,
                                           unowned_world(flat.groups->everyone),
                                           unowned_world(flat.groups->shard_group)});
      for (const Index index : flat.parameters) {
        const Parameter& parameter = context.table.parameters[index];
        own.members.push_back({parameter.info.name, parameter.range.begin, parameter.shape});
        if (flat.trainable)
          own.pieces[parameter.info.name] = context.table.piece(parameter).in_shard;
      }
    }
  }

  Future<Buffer> gather(const FlatTransfer& transfer,
                        std::optional<Future<Buffer>> /*after*/) override {
    const Flat& flat = flats_[transfer.flat];
    const auto built_in = [](Exchange& exchange, const FlatTransfer& own) {
      return exchange.gather(own, {});
    };
    return ask(WeightGather{describe(transfer, flat.compute_type, flat.shard_group, built_in)},
               {transfer.whole, transfer.shard});
  }

  Reduced reduce(const FlatTransfer& transfer, const std::vector<Rank>& replicas,
                 DType dtype) override {
    const Flat& flat = flats_[transfer.flat];
    const auto built_in = [replicas, dtype](Exchange& exchange, const FlatTransfer& own) {
      return exchange.reduce(own, replicas, dtype).sum;
    };
    const Future<Buffer> sum =
        ask(GradientExchange{describe(transfer, flat.master_type, flat.everyone, built_in)},
            {transfer.shard, transfer.whole});
    return {sum, sum};
  }

  Future<Buffer> after_update(std::int64_t step, const std::vector<Buffer>& masters) override {
    // A user's thread may be running the loop inline, in any mode.
    const c10::InferenceMode ordinary(false);
    WeightUpdate update{.step = step};
    for (std::size_t index = 0; index < flats_.size(); ++index) {
      for (const auto& [name, piece] : flats_[index].pieces) {
        update.weights[name] = view(masters[index], flats_[index].master_type, piece);
      }
    }
    return ask(std::move(update), masters.empty() ? std::vector<Buffer>(1) : masters);
  }

  void begin_step(std::int64_t step) override { step_ = step; }
  Future<> made() const override { return last_; }

 private:
  struct Flat {
    at::ScalarType compute_type;
    at::ScalarType master_type;
    std::int64_t offset;
    World everyone;
    World shard_group;
    std::vector<FlatMember> members;
    /// Of the trainable ones, within this rank's range.
    std::map<std::string, Range> pieces;
  };

  // It calls no operator, since a mode of Python's may be in force on this thread.
  at::Tensor view(Buffer buffer, at::ScalarType type, std::optional<Range> range = {}) const {
    const std::size_t size = c10::elementSize(type);
    if (range) buffer = buffer.slice(range->begin * size, range->count * size);
    const bool is_on_host = buffer.kind == MemoryKind::host;
    return as_tensor(buffer,
                     at::device(is_on_host ? at::kCPU : rank_context_.device()).dtype(type));
  }

  template <class BuiltIn>
  FlatExchange describe(const FlatTransfer& transfer, at::ScalarType type, const World& ranks,
                        BuiltIn built_in) const {
    const c10::InferenceMode ordinary(false);
    const auto run = [&context = rank_context_, identity = identity_, transfer, built_in] {
      FlatTransfer own = transfer;
      own.shard.ready = own.whole.ready = context.record_event();
      return context.submit([&context, identity, own, built_in](Collectives& collectives) {
        CollectiveExchange exchange(collectives, identity);
        return built_in(exchange, own).then([&context](const Buffer& done) {
          context.runtime().device().wait(context.current_stream(), done.ready);
        });
      });
    };
    const Flat& flat = flats_[transfer.flat];
    return {step_,
            transfer.label,
            flat.members,
            view(transfer.whole, type),
            view(transfer.shard, type),
            flat.offset,
            ranks,
            run};
  }

  /// Returns the first of the buffers, with the event of the strategy's work.
  template <class M>
  Future<Buffer> ask(M message, std::vector<Buffer> buffers) {
    Future<Buffer> result = ask_after(last_, std::move(message), std::move(buffers));
    last_ = result.done();
    return result;
  }

  template <class M>
  Future<Buffer> ask_after(Future<> turn, M message, std::vector<Buffer> buffers) {
    co_await turn;
    RankRuntime& runtime = rank_context_.runtime();
    rank_context_.adopt_thread();
    for (const Buffer& buffer : buffers) {
      runtime.device().wait(rank_context_.current_stream(), buffer.ready);
    }
    // A collective of the strategy's own times out sooner, and says more.
    co_await strategy_.request(std::move(message), 2 * runtime.stall_timeout());
    buffers.front().ready = rank_context_.record_event();
    co_return buffers.front();
  }

  RankContext& rank_context_;
  ActorRef<StrategyMessages> strategy_;
  std::int64_t step_ = 1;
  std::uint64_t identity_;
  std::vector<Flat> flats_;
  Future<> last_;
};

}  // namespace

std::unique_ptr<Exchange> make_strategy_exchange(const EngineContext& context,
                                                 const std::string& actor) {
  return std::make_unique<StrategyExchange>(context, actor);
}

}  // namespace stretto::detail::inline strategies

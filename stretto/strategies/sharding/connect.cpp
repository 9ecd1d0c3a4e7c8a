#include "stretto/strategies/sharding/connect.hpp"

#include <set>
#include <tuple>

#include <ATen/ops/zeros.h>

#include "stretto/tensors/tensor_buffer.hpp"
#include "stretto/transports/collectives/call.hpp"

namespace stretto::detail::inline strategies {
namespace {

// For calls whose sizes depend on the batch. NCCL picks its algorithm by a call's size and type.
constexpr std::array<std::int64_t, 3> usual_counts{1 << 4, 1 << 16, 1 << 23};

class Connector {
 public:
  explicit Connector(const EngineContext& context) : context_(context) {}

  /// `count` is of one member's shard, if the operation has shards.
  void call(Operation operation, const Group& group, std::int64_t count, at::ScalarType type) {
    const std::int64_t size = std::ssize(group.members);
    if (size == 1 || !made_.emplace(operation, group.members, group.lane, count, type).second)
      return;
    const bool has_shards = operation != Operation::all_reduce;
    const Buffer whole = zeros(has_shards ? count * size : count, type);
    const Buffer shard = has_shards ? zeros(count, type) : Buffer{};
    finish([=, dtype = dtype_of(type)](Collectives& collectives, const CallOptions& options) {
      if (operation == Operation::all_gather) {
        return collectives.all_gather(group, shard, whole, DType::uint8, options);
      }
      return has_shards
                 ? collectives.reduce_scatter(group, whole, shard, dtype, Reduction::sum, options)
                 : collectives.all_reduce(group, whole, dtype, Reduction::sum, options);
    });
  }

  void all_to_all(const Group& group) {
    if (group.members.size() == 1) return;
    const auto parts = [&] {
      std::vector<Buffer> all(group.members.size());
      for (Buffer& part : all) part = zeros(usual_counts[1], at::kByte);
      return all;
    };
    finish([group, sends = parts(), receives = parts()](Collectives& collectives,
                                                        const CallOptions& options) {
      return collectives.all_to_all(group, sends, receives, options).then([](const Ready& ready) {
        return Buffer{.ready = ready};
      });
    });
  }

  /// Makes a transfer as a pipeline's stages do, with a group for each direction. Ranks other than
  /// the two do nothing.
  void transfer(Rank from, Rank to) {
    const Rank self = context_.rank_context.runtime().position().rank;
    if (self != from && self != to) return;
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    (self == from ? sends : receives)
        .push_back({self == from ? to : from, zeros(usual_counts[1], at::kByte)});
    finish([=](Collectives& collectives, const CallOptions& options) {
      return collectives.exchange({{from, to}, Lane::pipeline}, sends, receives, options)
          .then([](const auto& /*received*/) { return Buffer{}; });
    });
  }

 private:
  Buffer zeros(std::int64_t count, at::ScalarType type) const {
    return context_.rank_context.to_buffer(at::zeros({count}, context_.on_device(type)));
  }

  /// The host waits too, so that only one call's memory is held at a time.
  template <class Call>
  void finish(Call call) const {
    context_.rank_context.wait_on_stream(context_.rank_context.submit(
        [call](Collectives& collectives) { return call(collectives, {.label = "connecting"}); }));
    context_.synchronize();
  }

  const EngineContext& context_;
  std::set<std::tuple<Operation, std::vector<Rank>, Lane, std::int64_t, at::ScalarType>> made_;
};

}  // namespace

void connect_communicators(const EngineContext& context, const ReplicatedParameters& replicated) {
  using enum Operation;
  const auto& [data, pipeline, tensor] = context.mesh;
  Connector connector(context);

  for (const FlatParameter& flat : context.table.flats) {
    const DataGroups& data_groups = *flat.groups;
    const std::int64_t count = flat.shard.count;
    connector.call(all_gather, {data_groups.shard_group, Lane::gather}, count, flat.compute_type);
    if (!flat.trainable) continue;
    connector.call(reduce_scatter, {data_groups.shard_group, Lane::reduce}, count,
                   flat.master_type);
    connector.call(all_reduce, {data_groups.replicas, Lane::reduce}, count, flat.master_type);
  }
  if (const DataGroups& data_groups = context.data_groups; data_groups.reduces_directly()) {
    connector.all_to_all(
        {data_groups.sums_in_order ? data_groups.everyone : data_groups.shard_group, Lane::reduce});
    connector.all_to_all({data_groups.replicas, Lane::reduce});
  }
  for (const std::int64_t count : usual_counts) {
    const Group ranks = WorldAccess::group(tensor);
    const at::ScalarType type = type_of(context.options.precision);
    connector.call(all_reduce, ranks, count, type);
    connector.call(all_reduce, ranks, count, at::kFloat);
    connector.call(all_gather, ranks, count, type);
    if (context.options.tensor.splits_sequence) connector.call(reduce_scatter, ranks, count, type);
  }
  for (const ReplicatedParameters::Tie& tie : replicated.ties()) {
    const FlatParameter& flat = context.table.flats[tie.flat];
    connector.call(all_reduce, WorldAccess::group(tie.holders), flat.shard.count, flat.master_type);
  }
  const std::vector<Rank>& stages = WorldAccess::members(pipeline);
  const bool is_ring =
      context.options.pipeline.schedule == PipelineSchedule::interleaved && stages.size() > 2;
  for (std::size_t next = 1; next < stages.size() + (is_ring ? 1 : 0); ++next) {
    connector.transfer(stages[next - 1], stages[next % stages.size()]);
    connector.transfer(stages[next % stages.size()], stages[next - 1]);
  }
  // The sums of a step and of an evaluation.
  for (const World* ranks : {&data, &pipeline, &context.everyone}) {
    connector.call(all_reduce, WorldAccess::group(*ranks), usual_counts.front(), at::kDouble);
  }
}

}  // namespace stretto::detail::inline strategies

// Stretto's collectives on floats, called from the user's thread. Start it with `stretto run`.
#include <torch/types.h>

#include "bench/native/timing.hpp"
#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/tensors/rank_context.hpp"

namespace stretto::detail {
namespace {

// World's all-gather and reduce-scatter allocate their results. These two are called as the engine
// and the peers call theirs, on memory that is used again.
void time_sharded_calls(World& world, bench::Size size, const at::Tensor& values) {
  RankContext& rank_context = *WorldAccess::rank_context(world);
  const Group group{WorldAccess::members(world)};
  const Buffer whole = rank_context.to_buffer(values);
  const Buffer shard = rank_context.to_buffer(torch::zeros({values.numel() / world.size()}));
  const auto time = [&](const char* name, const auto& call) {
    bench::time_calls(world.rank(), name, size, [&] {
      const InlineProgress inline_progress(rank_context.runtime().scope().loop());
      rank_context.wait_on_stream(rank_context.submit(call));
    });
  };
  time("all-gather",
       [&](Collectives& calls) { return calls.all_gather(group, shard, whole, DType::uint8, {}); });
  time("reduce-scatter", [&](Collectives& calls) {
    return calls.reduce_scatter(group, whole, shard, DType::float32, Reduction::sum, {});
  });
}

void time_all(World& world) {
  for (const bench::Size size : {bench::tiny, bench::large, bench::huge}) {
    const at::Tensor values = torch::zeros({static_cast<std::int64_t>(size.bytes / sizeof(float))});
    bench::time_calls(world.rank(), "all-reduce", size, [&] { world.all_reduce(values); });
    if (size.bytes != bench::tiny.bytes) time_sharded_calls(world, size, values);
  }
}

}  // namespace
}  // namespace stretto::detail

int main() {
  return stretto::run(stretto::detail::time_all, {.device = stretto::DeviceChoice::cpu});
}

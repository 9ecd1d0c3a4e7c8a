#include "stretto/training/trace.hpp"

#include "stretto/launch/hosts/resources.hpp"
#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/training/formats/files.hpp"
#include "stretto/training/metrics/trace_file.hpp"

namespace stretto {
namespace {

using Clock = std::chrono::steady_clock;

/// The quickest of them decides how well two hosts' clocks are matched.
constexpr int barriers = 16;

detail::Timeline& timeline_of(const World& world) {
  return detail::WorldAccess::rank_context(world)->runtime().timeline();
}

std::int64_t nanoseconds_now() { return Duration(Clock::now().time_since_epoch()).count(); }

}  // namespace

Trace::Span::Span(World world, std::string name)
    : world_(std::move(world)), name_(std::move(name)), begin_(Clock::now()) {}

Trace::Span::~Span() {
  timeline_of(world_).record({"program", std::move(name_), begin_, Clock::now()});
}

Trace::Trace(const World& world) : world_(world) {
  if (timeline_of(world).is_recording()) {
    throw UsageError("this process is recording a Trace already: save() that one first");
  }
  timeline_of(world).start();
}

Trace::~Trace() {
  if (world_) timeline_of(*world_).stop();
}

void Trace::save(const std::filesystem::path& file) {
  if (!world_) throw UsageError("a Trace can be saved only once");
  const World world = *std::exchange(world_, std::nullopt);
  detail::RankTrace own = detail::share_of(timeline_of(world).stop(), world.size());
  own.host = detail::host_name();
  for (int round = 0; round < barriers; ++round) {
    const std::int64_t came = nanoseconds_now();
    world.barrier();
    own.barriers.push_back({came, nanoseconds_now()});
  }
  std::vector<detail::RankTrace> all = detail::gather_values(world, own);
  if (world.rank() == 0) detail::replace_file(file, detail::trace_json(std::move(all)));
}

}  // namespace stretto

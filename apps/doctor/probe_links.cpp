// Times each rank's link to the next, on the fabric that training would use. That is the ring of
// the collectives, and takes the same time on any number of hosts.
#include <algorithm>
#include <set>
#include <thread>

#include <fmt/ranges.h>

#include "apps/doctor/probe.hpp"
#include "stretto/actors/rank/rank_runtime.hpp"
#include "stretto/transports/ucx/ucx_fabric.hpp"

namespace stretto::detail::inline apps {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr Duration timeout = 4s;
constexpr Duration time_per_figure = 250ms;
constexpr std::size_t most_pings = 500;
constexpr std::int64_t least_bytes = std::int64_t{1} << 18;
constexpr std::int64_t most_bytes = std::int64_t{1} << 25;
constexpr std::int64_t no_more = -1;

// In one round trip, the sender sends a size and then that many bytes, if any, and gets a receipt.
enum Tag : Fabric::Tag { size_tag, load_tag, receipt_tag };

class LinkProbe {
 public:
  explicit LinkProbe(RankRuntime& runtime)
      : fabric_(runtime.fabric()),
        scope_(runtime.scope()),
        rank_(runtime.position().rank),
        next_((rank_ + 1) % runtime.position().size),
        previous_((rank_ + runtime.position().size - 1) % runtime.position().size) {
    for (const Buffer& load : {sent_, received_}) std::ranges::fill(load.as<char>(), 0);
  }

  Future<Facts> measure() {
    const Future<> served = serve();
    // Half the ranks go second, so that one link's traffic does not slow its neighbour's.
    if (rank_ % 2 == 1) {
      try {
        co_await in_time(served);
      } catch (const Error&) {
        timeout_ /= 2;  // The previous rank reports that failure. This rank has less time left.
      }
    }
    co_await trip(0);  // The first trip sets up the connection.
    Facts facts{{fact::latency, co_await latency()}};
    facts[fact::bandwidth] = co_await bandwidth();
    const std::vector<std::string> names = co_await ucx_transports_to(fabric_, next_);
    facts[fact::transport] = fmt::to_string(fmt::join(std::set(names.begin(), names.end()), ", "));
    co_await trip(no_more);
    co_return facts;
  }

 private:
  Future<> serve() {
    const Buffer size = Buffer::allocate(sizeof(std::int64_t));
    for (std::int64_t bytes = 0; bytes != no_more;) {
      co_await fabric_.receive(previous_, size_tag, size);
      bytes = size.as<std::int64_t>()[0];
      if (bytes > 0) co_await fabric_.receive(previous_, load_tag, received_.slice(0, bytes));
      co_await fabric_.send(previous_, receipt_tag, size);
    }
  }

  Future<> in_time(Future<> work) {
    const Promise<> done;
    done.fulfil_with([&] { return work; });
    const Timer deadline = scope_.after(timeout_, [&] {
      done.fail(std::make_exception_ptr(
          TimeoutError(fmt::format("no answer in {:g} s", to_seconds(timeout_)))));
    });
    co_await done.future();
  }

  Future<Duration> trip(std::int64_t bytes) {
    size_.as<std::int64_t>()[0] = bytes;
    const Clock::time_point start = Clock::now();
    std::vector<Future<>> legs{fabric_.receive(next_, receipt_tag, receipt_),
                               fabric_.send(next_, size_tag, size_)};
    if (bytes > 0) legs.push_back(fabric_.send(next_, load_tag, sent_.slice(0, bytes)));
    co_await in_time(when_all(legs));
    co_return Clock::now() - start;
  }

  // Half the median round trip.
  Future<std::string> latency() {
    std::vector<Duration> trips;
    for (Duration spent{}; spent < time_per_figure && trips.size() < most_pings;
         spent += trips.back()) {
      trips.push_back(co_await trip(0));
    }
    std::ranges::sort(trips);
    co_return fmt::format("{:.1f} us", to_seconds(trips[trips.size() / 2]) / 2 * 1e6);
  }

  // The best rate of ever larger transfers, up to 32 MiB. They start small, so that a slow link
  // does not take long to measure.
  Future<std::string> bandwidth() {
    double best = 0;
    Duration spent{};
    for (std::int64_t bytes = least_bytes; spent < time_per_figure;
         bytes = std::min(2 * bytes, most_bytes)) {
      const Duration took = co_await trip(bytes);
      best = std::max(best, static_cast<double>(bytes) / to_seconds(took));
      spent += took;
    }
    co_return fmt::format("{:.0f} MB/s", best / 1e6);
  }

  Fabric& fabric_;
  Scope& scope_;
  Rank rank_;
  Rank next_;
  Rank previous_;
  Duration timeout_ = timeout;
  Buffer size_ = Buffer::allocate(sizeof(std::int64_t));
  Buffer receipt_ = Buffer::allocate(sizeof(std::int64_t));
  Buffer sent_ = Buffer::allocate(most_bytes);
  Buffer received_ = Buffer::allocate(most_bytes);
};

}  // namespace

int probe_links() {
  std::optional<LinkProbe> links;  // It serves the previous rank for as long as the runtime lives.
  RankRuntime runtime(DeviceChoice::cpu);
  print_facts({{fact::interface, runtime.interface()}});
  links.emplace(runtime);
  const Clock::time_point start = Clock::now();
  try {
    print_facts(runtime.scope().submit([&] { return links->measure(); }).get());
  } catch (const Error& error) {
    print_facts({{fact::link_error, error.what()}});
    // Wait first, since failing ends the other ranks' measurements.
    std::this_thread::sleep_until(start + (2 * timeout));
    runtime.fail(std::current_exception());
    return 1;
  }
  try {
    runtime.leave();
    return 0;
  } catch (const Error&) {
    runtime.fail(std::current_exception());
    return 1;
  }
}

}  // namespace stretto::detail::inline apps

#include "stretto/actors/diagnosis/loop_watcher.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/runtime/loop/descriptor.hpp"

namespace stretto::detail::inline actors {

Duration blocking_to_warn_of(Duration stall_timeout) {
  return std::min<Duration>(std::chrono::seconds(10), stall_timeout / 4);
}

// It counts its own looks and not wall time, so that a suspended process blames no actor.
Future<> LoopWatcher::watch() {
  constexpr int looks_to_warning = 4;
  const Duration interval = blocking_to_warn_of(stall_timeout_) / looks_to_warning;
  std::uint64_t entries = 0;
  for (std::int64_t looks = 0;;) {
    co_await sleep(interval);
    const std::string* actor = loop_.occupancy.actor;
    const std::uint64_t before = std::exchange(entries, loop_.occupancy.entries);
    looks = actor && entries == before ? looks + 1 : 0;
    const bool is_last = (looks + 2) * interval >= stall_timeout_;
    if (looks != looks_to_warning && !is_last) continue;
    const std::string text = fmt::format(
        "actor {:?} has blocked the rank's loop for {:.3g} s: move long work into offload()",
        *actor, to_seconds(looks * interval));
    if (is_last) co_return fail_(std::make_exception_ptr(TimeoutError(text)));
    write_all(STDERR_FILENO, "stretto: " + text + "\n");
  }
}

}  // namespace stretto::detail::inline actors

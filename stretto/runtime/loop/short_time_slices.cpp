#include "stretto/runtime/loop/short_time_slices.hpp"

#include <cstdint>

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace stretto::detail::inline runtime {
namespace {

// The first version of the kernel's struct, which glibc declares only from 2.41.
struct Scheduling {
  std::uint32_t bytes = sizeof(Scheduling);
  std::uint32_t policy = 0;
  std::uint64_t flags = 0;
  std::int32_t nice = 0;
  std::uint32_t priority = 0;
  std::uint64_t turn_nanoseconds = 0;
  std::uint64_t deadline_nanoseconds = 0;
  std::uint64_t period_nanoseconds = 0;
};

}  // namespace

void take_short_turns() {
  Scheduling own;
  if (syscall(SYS_sched_getattr, 0, &own, sizeof own, 0) != 0 || own.policy != SCHED_OTHER) return;
  own.turn_nanoseconds = 300'000;
  syscall(SYS_sched_setattr, 0, &own, 0);
}

}  // namespace stretto::detail::inline runtime

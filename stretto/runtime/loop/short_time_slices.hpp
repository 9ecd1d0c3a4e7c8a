// For threads that share cores with compute, and have a little to do at a time.
#pragma once

namespace stretto::detail::inline runtime {

/// Asks the kernel to run the calling thread as soon as it wakes, in short turns, rather than after
/// another thread's turn of some milliseconds. Its share of the CPU stays the same. It needs no
/// privilege, and does nothing before Linux 6.12.
void take_short_turns();

}  // namespace stretto::detail::inline runtime

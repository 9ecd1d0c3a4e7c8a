// How every contestant in messaging is timed. Each prints a line "NAME FIGURE" for each figure.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <string>
#include <vector>

namespace bench {

struct Size {
  const char* name;
  /// Of the whole, which an all-gather fills and a reduce-scatter reads.
  std::size_t bytes;
  int calls;
};

constexpr Size tiny{"8B", 8, 2000};
constexpr Size large{"1MiB", std::size_t{1} << 20, 100};
constexpr Size huge{"64MiB", std::size_t{64} << 20, 7};
/// That two actors of one process pass back and forth.
constexpr int local_messages = 500'000;

template <class Work>
double seconds_of(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The median of calls made back to back, in microseconds.
template <class Call>
void time_calls(int rank, const std::string& name, Size size, Call call) {
  for (int warm_up = 0; warm_up < 2 + (size.calls / 10); ++warm_up) call();
  std::vector<double> times(size.calls);
  for (double& time : times) time = seconds_of(call);
  std::sort(times.begin(), times.end());  // NOLINT(modernize-use-ranges): CAF is built as C++17.
  if (rank == 0) std::printf("%s-%s %g\n", name.c_str(), size.name, 1e6 * times[size.calls / 2]);
}

/// `volley(balls)` passes local_messages, with that many under way at once. In millions a second.
template <class Volley>
void time_volleys(Volley volley) {
  for (const int balls : {1, 1000}) {
    std::printf("messages-%d %g\n", balls,
                local_messages / 1e6 / seconds_of([&] { volley(balls); }));
  }
}

}  // namespace bench

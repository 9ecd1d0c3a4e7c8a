// What a rank spent its time on, for tests and traces. It records nothing until started, and keeps
// only the newest spans. Any thread may call it.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "stretto/runtime/types.hpp"

namespace stretto::detail::inline runtime {

struct Span {
  /// "program", "compute", "waiting", or a lane of the collectives.
  std::string track;
  std::string name;
  TimePoint begin;
  TimePoint end;
};

class Timeline {
 public:
  static constexpr std::size_t capacity = 1 << 18;

  void start() { recording_ = true; }
  bool is_recording() const { return recording_; }
  /// Hands over what was recorded.
  std::deque<Span> stop();

  void record(Span span);
  /// In the order in which they were recorded.
  std::vector<Span> spans() const;

 private:
  std::atomic<bool> recording_ = false;
  mutable std::mutex mutex_;
  std::deque<Span> spans_;
};

}  // namespace stretto::detail::inline runtime

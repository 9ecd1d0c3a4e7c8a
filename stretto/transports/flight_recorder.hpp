// How far a rank has come in each sequence of collective calls that it shares with others. The loop
// writes it, and another thread can read it however stuck the loop is. A call that fails stays
// open, so the record still shows where the rank was after it has failed.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "stretto/runtime/error.hpp"
#include "stretto/runtime/types.hpp"
#include "stretto/transports/call_log.hpp"

namespace stretto::detail::inline transports {

/// Other ranks have kept this one waiting for the stall timeout. The records can say which.
class StallError : public TimeoutError {
 public:
  explicit StallError(const std::string& message, std::optional<Duration> own_timeout = {})
      : TimeoutError(message), own_timeout(own_timeout) {}

  /// Set if the call had a timeout of its own, in place of the stall timeout.
  std::optional<Duration> own_timeout;
};

/// Evenly spaced ranks. Most groups are one such run, so records do not grow with the job.
struct RankRun {
  Rank first = 0;
  int stride = 1;
  int count = 1;
};

struct FlightRecord {
  struct OpenCall {
    std::uint64_t sequence = 0;
    /// From 0.
    std::uint64_t number = 0;
    std::string what;
    std::vector<RankRun> members;
    /// Whether it is part of the program's own order, and not a join or background work.
    bool is_logged = true;
  };

  /// How many calls the rank has made, by sequence.
  std::map<std::uint64_t, std::uint64_t> made;
  /// The oldest unfinished call of each sequence that has one.
  std::vector<OpenCall> open;
  /// The newest call that is in the call log.
  std::string last;
  /// Its program is waiting for a result, and not computing.
  bool is_waiting = false;
};

class FlightRecorder {
 public:
  /// `describe` puts the values given to begin() into words, when the record is read.
  explicit FlightRecorder(Describer describe) : describe_(std::move(describe)) {}
  /// For values that are words already.
  FlightRecorder() = default;

  /// `sequence` is equal on all members. Its calls end in the order in which they began.
  void begin(std::uint64_t sequence, const std::vector<Rank>& members, bool is_logged,
             const std::string& value);
  void end(std::uint64_t sequence);
  void set_waiting(bool is_waiting) { is_waiting_ = is_waiting; }

  FlightRecord read() const;

 private:
  struct Sequence {
    std::vector<RankRun> members;
    bool is_logged = true;
    std::uint64_t made = 0;
    std::deque<std::string> open;
  };

  Describer describe_ = [](const std::string& words) { return words; };
  mutable std::mutex mutex_;
  std::map<std::uint64_t, Sequence> sequences_;
  std::string last_;
  std::atomic<bool> is_waiting_ = false;
};

}  // namespace stretto::detail::inline transports

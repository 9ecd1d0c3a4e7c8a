// The threads behind a Loader. Results are handed over in order, and only a bounded number is ever
// started and not yet taken.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace stretto::detail::inline training {

class Prefetcher {
 public:
  using Result = std::shared_ptr<void>;

  /// Starts on `load(0)` to `load(count - 1)`, at most `ahead` of the consumer.
  Prefetcher(std::size_t count, std::function<Result(std::size_t)> load, int workers, int ahead);
  /// Waits for the loads that are running, and starts no more.
  ~Prefetcher();
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  /// Returns the next result or throws what its load threw; null after the last. One thread calls.
  Result take();

 private:
  void work(const std::stop_token& stop);
  void queue_next();

  const std::size_t count_;
  const std::function<Result(std::size_t)> load_;
  std::size_t queued_ = 0;
  /// The results of all that is queued and not yet taken. Only the consumer's thread uses it.
  std::deque<std::future<Result>> results_;

  std::mutex mutex_;
  std::condition_variable_any has_task_;
  std::deque<std::packaged_task<Result()>> tasks_;
  /// They are declared last, so that they are joined before anything that they use is destroyed.
  std::vector<std::jthread> workers_;
};

}  // namespace stretto::detail::inline training

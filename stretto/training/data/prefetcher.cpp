#include "stretto/training/prefetcher.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline training {

Prefetcher::Prefetcher(std::size_t count, std::function<Result(std::size_t)> load, int workers,
                       int ahead)
    : count_(count), load_(std::move(load)) {
  if (workers < 1 || ahead < workers) {
    throw UsageError(fmt::format(
        "a loader has {} workers and a prefetch of {}: give it 1 worker or more, and a prefetch of "
        "at least one batch for each",
        workers, ahead));
  }
  while (queued_ < std::min<std::size_t>(ahead, count)) queue_next();
  while (workers_.size() < std::min<std::size_t>(workers, count)) {
    workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

Prefetcher::~Prefetcher() {
  // All are told before any is joined, or the others would go on loading meanwhile.
  for (std::jthread& worker : workers_) worker.request_stop();
}

Prefetcher::Result Prefetcher::take() {
  if (results_.empty()) return nullptr;
  std::future<Result> next = std::move(results_.front());
  results_.pop_front();
  next.wait();
  if (queued_ < count_) queue_next();
  return next.get();
}

void Prefetcher::queue_next() {
  std::packaged_task<Result()> task([this, index = queued_++] { return load_(index); });
  results_.push_back(task.get_future());
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  has_task_.notify_one();
}

void Prefetcher::work(const std::stop_token& stop) {
  for (;;) {
    std::unique_lock lock(mutex_);
    has_task_.wait(lock, stop, [this] { return !tasks_.empty(); });
    if (stop.stop_requested()) return;
    std::packaged_task<Result()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace stretto::detail::inline training

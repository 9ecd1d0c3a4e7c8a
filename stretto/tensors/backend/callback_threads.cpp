#include "stretto/tensors/backend/callback_threads.hpp"

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

namespace stretto::detail::inline tensors {

struct CallbackThreads::Shared {
  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return !due.empty() || is_closed; });
      if (due.empty()) break;
      std::list<std::function<void()>> own;
      own.splice(own.end(), due, due.begin());
      --idle;
      lock.unlock();
      own.front()();
      own.clear();
      lock.lock();
      ++idle;
    }
    --idle;
    --threads;
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::list<std::function<void()>> waiting;
  std::list<std::function<void()>> due;
  std::size_t threads = 0;
  std::size_t idle = 0;
  bool is_closed = false;
  bool is_stopped = false;
};

CallbackThreads::CallbackThreads() : shared_(std::make_shared<Shared>()) {}

void CallbackThreads::run_after(const Future<>& future, std::function<void()> work) const {
  std::unique_lock lock(shared_->mutex);
  const auto place = shared_->waiting.insert(shared_->waiting.end(), std::move(work));
  lock.unlock();
  future.on_ready([shared = shared_, place] {
    const std::scoped_lock own(shared->mutex);
    if (shared->is_stopped) return;
    shared->due.splice(shared->due.end(), shared->waiting, place);
    if (shared->due.size() <= shared->idle) return shared->changed.notify_all();
    ++shared->threads;
    ++shared->idle;
    std::thread([shared] { shared->serve(); }).detach();
  });
}

void CallbackThreads::stop() const {
  static_cast<void>(new auto(shared_));
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->is_stopped = true;
  }
  close();
}

void CallbackThreads::close() const {
  std::unique_lock lock(shared_->mutex);
  shared_->is_closed = true;
  shared_->changed.notify_all();
  shared_->changed.wait_for(lock, std::chrono::seconds(1),
                            [this] { return shared_->threads == 0; });
}

}  // namespace stretto::detail::inline tensors

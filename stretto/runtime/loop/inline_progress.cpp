#include "stretto/runtime/loop/inline_progress.hpp"

#include <utility>

#include "stretto/runtime/loop/asio_loop.hpp"

namespace stretto::detail::inline runtime {
namespace {

// A Future knows no loop, so its wait finds the loop through this.
thread_local InlineProgress* current = nullptr;

}  // namespace

InlineProgress::InlineProgress(Loop& loop)
    : loop_(dynamic_cast<AsioLoop*>(&loop)), outer_(std::exchange(current, this)) {
  if (loop_ && (!loop_->allows_inline_progress() || loop_->is_current())) loop_ = nullptr;
  if (outer_ && std::exchange(outer_->has_posted_, false)) outer_->loop_->wake();
}

InlineProgress::~InlineProgress() {
  current = outer_;
  if (has_posted_) loop_->wake();
}

bool InlineProgress::defers_wake(const AsioLoop& loop) {
  if (!current || current->loop_ != &loop) return false;
  return current->has_posted_ = true;
}

void InlineProgress::run_until(const std::function<bool()>& is_done) {
  InlineProgress* const own = current;
  if (!own || !own->loop_ || own->loop_->is_current()) return;
  own->has_posted_ = false;
  own->loop_->run_inline(is_done);
}

}  // namespace stretto::detail::inline runtime

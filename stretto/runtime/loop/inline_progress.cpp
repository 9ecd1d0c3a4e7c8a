#include "stretto/runtime/loop/inline_progress.hpp"

#include <utility>

#include "stretto/runtime/loop/asio_loop.hpp"

namespace stretto::detail::inline runtime {
namespace {

// How a future's wait finds the loop, of which it knows nothing.
thread_local InlineProgress* current = nullptr;

}  // namespace

InlineProgress::InlineProgress(Loop& loop)
    : loop_(dynamic_cast<AsioLoop*>(&loop)), outer_(std::exchange(current, this)) {
  if (loop_ && (!loop_->admits_stand_ins() || loop_->is_current())) loop_ = nullptr;
  if (outer_ && std::exchange(outer_->has_posted_, false)) outer_->loop_->start_agent();
}

InlineProgress::~InlineProgress() {
  current = outer_;
  if (has_posted_) loop_->start_agent();
}

bool InlineProgress::takes_charge(const AsioLoop& loop) {
  if (!current || current->loop_ != &loop) return false;
  return current->has_posted_ = true;
}

void InlineProgress::serve_until(const std::function<bool()>& is_done) {
  InlineProgress* const own = current;
  if (!own || !own->loop_ || own->loop_->is_current()) return;
  own->has_posted_ = false;
  own->loop_->stand_in(is_done);
}

}  // namespace stretto::detail::inline runtime

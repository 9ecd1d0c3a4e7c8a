#include "stretto/runtime/loop/inline_progress.hpp"

#include <utility>

#include "stretto/runtime/loop/asio_loop.hpp"

namespace stretto::detail {
namespace {

// How a future's wait finds the loop, of which it knows nothing.
thread_local Attendance* current = nullptr;

}  // namespace

Attendance::Attendance(Loop& loop)
    : loop_(dynamic_cast<AsioLoop*>(&loop)), outer_(std::exchange(current, this)) {
  if (loop_ && (!loop_->admits_stand_ins() || loop_->is_current())) loop_ = nullptr;
  if (outer_ && std::exchange(outer_->has_posted_, false)) outer_->loop_->summon();
}

Attendance::~Attendance() {
  current = outer_;
  if (has_posted_) loop_->summon();
}

bool Attendance::takes_charge(const AsioLoop& loop) {
  if (!current || current->loop_ != &loop) return false;
  return current->has_posted_ = true;
}

void Attendance::serve_until(const std::function<bool()>& is_done) {
  Attendance* const own = current;
  if (!own || !own->loop_ || own->loop_->is_current()) return;
  own->has_posted_ = false;
  own->loop_->stand_in(is_done);
}

}  // namespace stretto::detail

#include "stretto/runtime/scope.hpp"

#include <utility>

namespace stretto::detail::inline runtime {
namespace {

// How a coroutine finds its owner: the language hands it nothing else when it starts.
thread_local Scope* current_scope = nullptr;

}  // namespace

// Outlives the scope, so that late callbacks from other threads find it closed.
struct Scope::Gate : std::enable_shared_from_this<Gate> {
  // Null once cancelled. Written under the mutex, and only where the loop cannot be running
  // anything else, so the loop's thread reads it freely.
  Scope* scope = nullptr;
  std::exception_ptr cause;
  std::mutex mutex;

  void post(std::function<void()> work, std::function<void(std::exception_ptr)> refuse = {}) {
    std::unique_lock lock(mutex);
    if (!scope) {
      lock.unlock();
      if (refuse) refuse(cause);
      return;
    }
    scope->loop_.post(
        [self = shared_from_this(), work = std::move(work), refuse = std::move(refuse)] {
          if (self->scope) {
            self->scope->run(work);
          } else if (refuse) {
            refuse(self->cause);
          }
        });
  }
};

Scope::Scope(Loop& loop) : loop_(loop), gate_(std::make_shared<Gate>()) { gate_->scope = this; }

Scope::~Scope() { cancel(std::make_exception_ptr(Error("the rank has shut down"))); }

Scope* Scope::current() { return current_scope; }

Scope::Entry::Entry(Scope& scope) : scope_(scope), outer_(std::exchange(current_scope, &scope)) {
  scope_.loop_.assert_on_loop();
  ++scope_.entries_;
}

Scope::Entry::~Entry() {
  --scope_.entries_;
  current_scope = outer_;
}

std::function<void()> Scope::bind(std::function<void()> work) const {
  return [gate = gate_, work = std::move(work)] { gate->post(work); };
}

void Scope::post(std::function<void()> work) const { gate_->post(std::move(work)); }

void Scope::submit(std::function<void()> work,
                   std::function<void(std::exception_ptr)> refuse) const {
  gate_->post(std::move(work), std::move(refuse));
}

Timer Scope::after(Duration delay, std::function<void()> work) const {
  return loop_.call_at(later(loop_.now(), delay), [gate = gate_, work = std::move(work)] {
    if (gate->scope) gate->scope->run(work);
  });
}

Future<> Scope::sleep(Duration delay) const {
  const Promise<> woken;
  const Timer timer = after(delay, [woken] { woken.fulfil(); });
  co_await woken.future();
}

void Scope::cancel(std::exception_ptr cause) {
  if (cause_) return;
  loop_.assert_on_loop();
  invariant(entries_ == 0, "no scope is cancelled by its own code");
  cause_ = std::move(cause);
  {
    const std::scoped_lock lock(gate_->mutex);
    gate_->scope = nullptr;
    gate_->cause = cause_;
  }
  // Newest first: a coroutine may refer to the variables of the one that called it.
  while (!frames_.empty()) std::coroutine_handle<>(frames_.back()).destroy();
}

Frame::Frame() : scope_(Scope::current()) {
  if (!scope_) throw UsageError("a coroutine that returns a Future must be called from an actor");
}

void Frame::begin(std::coroutine_handle<> handle, std::shared_ptr<Outcome> outcome) {
  outcome_ = std::move(outcome);
  place_ = scope_->frames_.insert(scope_->frames_.end(), handle);
}

void Frame::resume_after(Outcome& awaited) {
  awaited.subscribe(scope_->bind([handle = *place_] { handle.resume(); }));
}

Frame::~Frame() {
  if (!outcome_) return;
  scope_->frames_.erase(place_);
  outcome_->settle(scope_->cause_ ? scope_->cause_ : error_);
}

}  // namespace stretto::detail::inline runtime

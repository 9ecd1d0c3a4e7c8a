#include "stretto/runtime/scope.hpp"

#include <optional>
#include <utility>

namespace stretto::detail::inline runtime {
namespace {

// A coroutine finds its scope through this, since the language hands it nothing when it starts.
thread_local Scope* current_scope = nullptr;
thread_local std::optional<std::string> threads_actor;

}  // namespace

// Outlives the scope, so that late callbacks from other threads find it closed.
struct Scope::SharedState : std::enable_shared_from_this<SharedState> {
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

const std::string* current_actor() {
  if (current_scope) return current_scope->actor();
  return threads_actor ? &*threads_actor : nullptr;
}

void dedicate_thread_to(std::string actor) { threads_actor = std::move(actor); }

Scope::Scope(Loop& loop, const std::string* actor)
    : loop_(loop), actor_(actor), shared_(std::make_shared<SharedState>()) {
  shared_->scope = this;
}

Scope::~Scope() { cancel(std::make_exception_ptr(Error("the rank has shut down"))); }

Scope* Scope::current() { return current_scope; }

Scope::Activation::Activation(Scope& scope)
    : scope_(scope), outer_(std::exchange(current_scope, &scope)) {
  scope_.loop_.assert_on_loop();
  ++scope_.activations_;
  if (!scope_.actor_) return;
  // Only this thread writes them, so neither needs a locked instruction.
  auto& [actor, entries] = scope_.loop_.occupancy;
  outer_actor_ = actor.load(std::memory_order_relaxed);
  entries.store(entries.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  actor.store(scope_.actor_, std::memory_order_release);
}

Scope::Activation::~Activation() {
  --scope_.activations_;
  if (scope_.actor_) scope_.loop_.occupancy.actor.store(outer_actor_, std::memory_order_release);
  current_scope = outer_;
}

std::function<void()> Scope::bind(std::function<void()> work) const {
  return [shared = shared_, work = std::move(work)] { shared->post(work); };
}

void Scope::post(std::function<void()> work) const { shared_->post(std::move(work)); }

void Scope::submit(std::function<void()> work,
                   std::function<void(std::exception_ptr)> refuse) const {
  shared_->post(std::move(work), std::move(refuse));
}

Timer Scope::after(Duration delay, std::function<void()> work) const {
  return loop_.call_at(later(loop_.now(), delay), [shared = shared_, work = std::move(work)] {
    if (shared->scope) shared->scope->run(work);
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
  invariant(activations_ == 0, "no scope is cancelled by its own code");
  cause_ = std::move(cause);
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->scope = nullptr;
    shared_->cause = cause_;
  }
  // Newest first: a coroutine may refer to the variables of the one that called it.
  while (!frames_.empty()) std::coroutine_handle<>(frames_.back()).destroy();
}

Frame::Frame() : scope_(Scope::current()) {
  if (!scope_) throw UsageError("a coroutine that returns a Future must be called from an actor");
}

void Frame::begin(std::coroutine_handle<> handle, std::shared_ptr<FutureState> state) {
  state_ = std::move(state);
  place_ = scope_->frames_.insert(scope_->frames_.end(), handle);
}

void Frame::resume_after(FutureState& awaited) {
  awaited.subscribe(scope_->bind([handle = *place_] { handle.resume(); }));
}

Frame::~Frame() {
  if (!state_) return;
  scope_->frames_.erase(place_);
  state_->settle(scope_->cause_ ? scope_->cause_ : error_);
}

}  // namespace stretto::detail::inline runtime

#include "stretto/runtime/mailbox/actor_cell.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "stretto/runtime/mailbox/registry.hpp"

namespace stretto::detail {
namespace {

// Stretto's own errors already say who; they also keep their type, which decides the exit status.
std::exception_ptr with_name(const Failure& failure) {
  if (is_a<Error>(failure.cause)) return failure.cause;
  return std::make_exception_ptr(
      Error(fmt::format("actor {:?} failed: {}", failure.actor.name, describe(failure.cause))));
}

}  // namespace

Cell::Cell(Registry& registry, Address address)
    : registry_(registry), address_(std::move(address)) {}

const Delivery* Cell::unclaimed() const {
  return state_ == State::unborn && !mailbox_.empty() ? &std::get<Delivery>(mailbox_.front())
                                                      : nullptr;
}

void Cell::start(Recruit recruit, Cell* supervisor) {
  recruit_ = std::move(recruit);
  recruit_.actor->cell_ = this;
  scope_.emplace(registry_.loop());
  supervisor_ = supervisor;
  if (supervisor) supervisor->children_.push_back(this);
  state_ = State::running;
  gone_ = {};
  mailbox_.emplace_front(Notice([this] { guard([this] { recruit_.actor->on_start(); }); }));
  // Not now: the supervisor is in the middle of its own handler.
  registry_.scope().post([this] { pump(); });
}

void Cell::deliver(Delivery&& delivery) {
  if (state_ == State::gone) return finish(delivery, end_cause_);
  if (state_ == State::running && pauses_ == 0 && !pumping_ && mailbox_.empty()) {
    pumping_ = true;
    handle(std::move(delivery));
    pumping_ = false;
  } else {
    mailbox_.emplace_back(std::move(delivery));
  }
  if (!mailbox_.empty()) pump();
}

void Cell::report_lost(Rank peer, const std::string& reason) {
  if (state_ != State::running) return;
  mailbox_.emplace_back(
      Notice([this, peer, reason] { guard([&] { recruit_.actor->on_peer_lost(peer, reason); }); }));
  pump();
}

void Cell::pump() {
  if (std::exchange(pumping_, true)) return;
  while (state_ == State::running && pauses_ == 0 && !mailbox_.empty()) {
    auto item = std::move(mailbox_.front());
    mailbox_.pop_front();
    if (auto* delivery = std::get_if<Delivery>(&item)) {
      handle(std::move(*delivery));
    } else {
      std::get<Notice>(item)();
    }
  }
  pumping_ = false;
}

void Cell::handle(Delivery&& delivery) {
  Future<> done;
  std::exception_ptr error;
  try {
    const auto handler = std::ranges::find(recruit_.handlers, delivery.letter.type, &Handler::type);
    if (handler == recruit_.handlers.end()) {
      throw UsageError(fmt::format("rank {} sent {:?} on rank {} a message that it does not accept",
                                   delivery.from, address_.name, address_.rank));
    }
    sender_ = delivery.from;
    const bool remote = delivery.from != address_.rank;
    done = scope_->run([&] { return handler->call(*recruit_.actor, delivery.letter, remote); });
  } catch (...) {
    error = std::current_exception();
  }

  auto conclude = [this, generation = generation_](const Delivery& handled,
                                                   const std::exception_ptr& cause) {
    const bool refused = cause && handled.letter.reply && is_a<Refusal>(cause);
    if (cause && !refused && generation == generation_) fail({address_, cause});
    finish(handled, cause);
  };
  if (done.ready()) return conclude(delivery, error ? error : done.error());
  delivery.letter.payload = {};
  done.on_ready(registry_.scope().bind(
      [conclude, done, delivery = std::move(delivery)] { conclude(delivery, done.error()); }));
}

void Cell::finish(const Delivery& delivery, const std::exception_ptr& error) {
  if (delivery.letter.reply) {
    error ? delivery.letter.reply->fail(error) : delivery.letter.reply->fulfil();
  }
  delivery.return_room();
}

std::function<void()> Cell::while_alive(std::function<void()> work) {
  return registry_.scope().bind([this, generation = generation_, work = std::move(work)] {
    if (generation == generation_) work();
  });
}

void Cell::pause(const Future<>& wait) {
  ++pauses_;
  watch(wait);
  wait.on_ready(while_alive([this] {
    --pauses_;
    pump();
  }));
}

void Cell::watch(const Future<>& task) {
  task.on_ready(while_alive([this, task] {
    if (task.error()) fail({address_, task.error()});
  }));
}

void Cell::guard(const std::function<void()>& work) {
  try {
    scope_->run(work);
  } catch (...) {
    fail({address_, std::current_exception()});
  }
}

Future<> Cell::stop() {
  if (!recruit_.actor) return {};
  Future<> gone = gone_.future();
  mailbox_.emplace_back(Notice([this] {
    state_ = State::ending;
    const Future<> done = scope_->run([this] { return wind_down(); });
    done.on_ready(while_alive([this, done] {
      if (done.error()) return escalate({address_, done.error()});
      kill(std::make_exception_ptr(
          Refusal(fmt::format("actor {:?} on rank {} has stopped", address_.name, address_.rank))));
    }));
  }));
  registry_.scope().post([this] { pump(); });
  return gone;
}

Future<> Cell::wind_down() {
  while (!children_.empty()) co_await children_.back()->stop();
  co_await recruit_.actor->on_stop();
}

// The actor's code may be on the stack, so it is destroyed in a later turn.
void Cell::fail(const Failure& failure) {
  state_ = State::ending;
  while_alive([this, failure] { escalate(failure); })();
}

void Cell::escalate(const Failure& failure) {
  Cell* supervisor = supervisor_;
  if (!supervisor) return registry_.end(with_name(failure));
  destroy_actor(failure.cause);
  supervisor->guard([&] {
    if (!supervisor->recruit_.actor->on_failure(failure)) supervisor->fail(failure);
  });
  if (state_ == State::gone) refuse_mailbox();
}

void Cell::kill(const std::exception_ptr& cause) {
  destroy_actor(cause);
  refuse_mailbox();
}

void Cell::destroy_actor(const std::exception_ptr& cause) {
  while (!children_.empty()) children_.back()->kill(cause);
  if (supervisor_) std::erase(std::exchange(supervisor_, nullptr)->children_, this);
  if (scope_) scope_->cancel(cause);
  recruit_ = {};
  scope_.reset();
  std::erase_if(mailbox_, [](const auto& item) { return std::holds_alternative<Notice>(item); });
  state_ = State::gone;
  end_cause_ = cause;
  pauses_ = 0;
  ++generation_;
  registry_.vacate(*this);
  gone_.fulfil();
}

void Cell::refuse_mailbox() {
  for (const auto& item : std::exchange(mailbox_, {})) finish(std::get<Delivery>(item), end_cause_);
}

}  // namespace stretto::detail

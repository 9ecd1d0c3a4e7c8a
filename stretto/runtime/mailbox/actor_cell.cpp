#include "stretto/runtime/mailbox/actor_cell.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <unistd.h>

#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/runtime/mailbox/registry.hpp"

namespace stretto::detail::inline runtime {
namespace {

// Stretto's own errors already say who; they also keep their type, which decides the exit status.
std::exception_ptr with_name(const Failure& failure) {
  if (is_a<Error>(failure.cause)) return failure.cause;
  return std::make_exception_ptr(
      Error(fmt::format("actor {:?} failed: {}", failure.actor.name, message_of(failure.cause))));
}

}  // namespace

ActorCell::ActorCell(Registry& registry, Address address)
    : registry_(registry), address_(std::move(address)) {}

const Delivery* ActorCell::unclaimed() const {
  return state_ == State::unborn && !mailbox_.empty() ? &std::get<Delivery>(mailbox_.front())
                                                      : nullptr;
}

void ActorCell::start(ActorInstance instance, ActorCell* supervisor) {
  registry_.loop().assert_on_loop();
  instance_ = std::move(instance);
  instance_.actor->cell_ = this;
  scope_.emplace(registry_.loop(), &address_.name);
  supervisor_ = supervisor;
  if (supervisor) supervisor->children_.push_back(this);
  state_ = State::running;
  gone_ = {};
  mailbox_.emplace_front(SystemMessage([this] { guard([this] { instance_.actor->on_start(); }); }));
  // The first message is handled later, since the supervisor is in the middle of its own handler.
  registry_.scope().post([this] { pump(); });
}

void ActorCell::deliver(Delivery&& delivery) {
  registry_.loop().assert_on_loop();
  if (state_ == State::gone) return refuse(delivery);
  if (state_ == State::running && pauses_ == 0 && !pumping_ && mailbox_.empty()) {
    pumping_ = true;
    handle(std::move(delivery));
    pumping_ = false;
  } else {
    mailbox_.emplace_back(std::move(delivery));
  }
  if (!mailbox_.empty()) pump();
}

void ActorCell::report_lost(Rank peer, const std::string& reason) {
  registry_.loop().assert_on_loop();
  if (state_ != State::running) return;
  mailbox_.emplace_back(SystemMessage(
      [this, peer, reason] { guard([&] { instance_.actor->on_peer_lost(peer, reason); }); }));
  pump();
}

void ActorCell::pump() {
  if (std::exchange(pumping_, true)) return;
  while (state_ == State::running && pauses_ == 0 && !mailbox_.empty()) {
    auto item = std::move(mailbox_.front());
    mailbox_.pop_front();
    if (auto* delivery = std::get_if<Delivery>(&item)) {
      handle(std::move(*delivery));
    } else {
      std::get<SystemMessage>(item)();
    }
  }
  pumping_ = false;
}

bool ActorCell::hold_for_verdict(Delivery& delivery) {
  if (!delivery.verdict) delivery.verdict = registry_.interceptor(address_.name);
  const Future<> verdict = *delivery.verdict;
  if (verdict.ready()) {
    delivery.envelope.fault = verdict.error();
    return false;
  }
  const Promise<> known;
  verdict.on_ready([known] { known.fulfil(); });
  mailbox_.emplace_front(std::move(delivery));
  pause(known.future());
  return true;
}

void ActorCell::handle(Delivery&& delivery) {
  if (registry_.interceptor && hold_for_verdict(delivery)) return;
  Future<> done;
  std::exception_ptr error;
  try {
    const auto handler = std::ranges::find_if(instance_.handlers, [&](const Handler& each) {
      return each.type == delivery.envelope.type || each.type == Handler::any_type;
    });
    if (handler == instance_.handlers.end()) {
      throw UsageError(fmt::format("rank {} sent {:?} on rank {} a message that it does not accept",
                                   delivery.from, address_.name, address_.rank));
    }
    sender_ = delivery.from;
    const bool remote = delivery.from != address_.rank;
    done = scope_->run([&] { return handler->call(*instance_.actor, delivery.envelope, remote); });
  } catch (...) {
    error = std::current_exception();
  }

  auto conclude = [this, generation = generation_](const Delivery& handled,
                                                   const std::exception_ptr& cause) {
    const bool refused = cause && handled.envelope.reply && is_a<Refusal>(cause);
    if (cause && !refused && generation == generation_) fail({address_, cause});
    finish(handled, cause);
  };
  if (done.ready()) return conclude(delivery, error ? error : done.error());
  delivery.envelope.payload = {};
  done.on_ready(registry_.scope().bind(
      [conclude, done, delivery = std::move(delivery)] { conclude(delivery, done.error()); }));
}

void ActorCell::finish(const Delivery& delivery, const std::exception_ptr& error) {
  if (delivery.envelope.reply) {
    error ? delivery.envelope.reply->fail(error) : delivery.envelope.reply->fulfil();
  }
  delivery.return_credit();
}

std::function<void()> ActorCell::while_alive(std::function<void()> work) {
  return registry_.scope().bind([this, generation = generation_, work = std::move(work)] {
    if (generation == generation_) work();
  });
}

void ActorCell::pause(const Future<>& wait) {
  registry_.loop().assert_on_loop();
  ++pauses_;
  watch(wait);
  wait.on_ready(while_alive([this] {
    --pauses_;
    pump();
  }));
}

void ActorCell::watch(const Future<>& task) {
  registry_.loop().assert_on_loop();
  task.on_ready(while_alive([this, task] {
    if (task.error()) fail({address_, task.error()});
  }));
}

void ActorCell::guard(const std::function<void()>& work) {
  registry_.loop().assert_on_loop();
  try {
    scope_->run(work);
  } catch (...) {
    fail({address_, std::current_exception()});
  }
}

Future<> ActorCell::stop() {
  registry_.loop().assert_on_loop();
  if (!instance_.actor) return {};
  Future<> gone = gone_.future();
  mailbox_.emplace_back(SystemMessage([this] {
    state_ = State::ending;
    const Future<> done = scope_->run([this] { return stop_with_children(); });
    done.on_ready(while_alive([this, done] {
      if (done.error()) return escalate({address_, done.error()});
      kill(std::make_exception_ptr(
          Refusal(fmt::format("actor {:?} on rank {} has stopped", address_.name, address_.rank))));
    }));
  }));
  registry_.scope().post([this] { pump(); });
  return gone;
}

Future<> ActorCell::stop_with_children() {
  while (!children_.empty()) co_await children_.back()->stop();
  co_await instance_.actor->on_stop();
}

// The actor's code may be on the stack, so it is destroyed in a later turn.
void ActorCell::fail(const Failure& failure) {
  state_ = State::ending;
  while_alive([this, failure] { escalate(failure); })();
}

void ActorCell::escalate(const Failure& failure) {
  ActorCell* supervisor = supervisor_;
  if (!supervisor) return registry_.end(with_name(failure));
  destroy_actor(failure.cause);
  supervisor->guard([&] {
    if (!supervisor->instance_.actor->on_failure(failure)) supervisor->fail(failure);
  });
  if (state_ == State::gone) refuse_mailbox();
}

void ActorCell::kill(const std::exception_ptr& cause) {
  registry_.loop().assert_on_loop();
  destroy_actor(cause);
  refuse_mailbox();
}

void ActorCell::destroy_actor(const std::exception_ptr& cause) {
  while (!children_.empty()) children_.back()->kill(cause);
  if (supervisor_) std::erase(std::exchange(supervisor_, nullptr)->children_, this);
  if (scope_) scope_->cancel(cause);
  instance_ = {};
  scope_.reset();
  std::erase_if(mailbox_,
                [](const auto& item) { return std::holds_alternative<SystemMessage>(item); });
  state_ = State::gone;
  end_cause_ = cause;
  pauses_ = 0;
  ++generation_;
  registry_.release_name(*this);
  gone_.fulfil();
}

void ActorCell::refuse_mailbox() {
  for (const auto& item : std::exchange(mailbox_, {})) refuse(std::get<Delivery>(item));
}

// A program knows of the actors that it has stopped itself, but hardly of the order at its end.
void ActorCell::refuse(const Delivery& delivery) {
  if (registry_.is_draining() && !delivery.envelope.reply &&
      !address_.name.starts_with("stretto.") && !std::exchange(has_warned_of_drops_, true)) {
    write_all(STDERR_FILENO,
              fmt::format("stretto: actor {:?} has stopped with the program, and drops what other "
                          "actors still send it: request their work, and wait for the replies\n",
                          address_.name));
  }
  finish(delivery, end_cause_);
}

}  // namespace stretto::detail::inline runtime

#include "python/native/python_actor.hpp"

#include <set>

#include <fmt/format.h>
#include <sys/eventfd.h>
#include <unistd.h>

namespace stretto::python {

Inbox::Inbox() : wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an actor's inbox") {}

void Inbox::put(Delivered delivered) {
  bool was_empty = false;
  {
    const std::scoped_lock lock(mutex_);
    was_empty = waiting_.empty();
    waiting_.push_back(std::move(delivered));
  }
  if (was_empty) eventfd_write(descriptor(), 1);
}

std::optional<Delivered> Inbox::take() {
  const std::scoped_lock lock(mutex_);
  if (eventfd_t count = 0; waiting_.size() <= 1) eventfd_read(descriptor(), &count);
  if (waiting_.empty()) return std::nullopt;
  Delivered next = std::move(waiting_.front());
  waiting_.pop_front();
  ++taken_;
  if (const auto* message = std::get_if<Delivered::Message>(&next.what)) {
    last_method_ = wire::Reader(message->call).read<std::string>();
  }
  return next;
}

std::optional<std::uint64_t> Inbox::backlog_after() {
  const std::scoped_lock lock(mutex_);
  return waiting_.empty() ? std::nullopt : std::optional(taken_);
}

std::string Inbox::last_method() {
  const std::scoped_lock lock(mutex_);
  return last_method_;
}

namespace {

using detail::Envelope;

class PythonActor final : public Actor {
 public:
  PythonActor(std::shared_ptr<Inbox> inbox, Overrides overrides, Duration patience)
      : inbox_(std::move(inbox)), overrides_(overrides), patience_(patience) {}
  ~PythonActor() override { inbox_->put({Delivered::Closed{}}); }

  static Future<> take_call(Actor& actor, Envelope& envelope, bool /*remote*/) {
    auto& self = static_cast<PythonActor&>(actor);
    if (envelope.payload.object || !is_call(envelope)) {
      throw UsageError(fmt::format(
          "{:?} is an actor of Python's, and takes only the C++ messages that name a `method`",
          self.address().name));
    }
    return self.forward(
        {Delivered::Message{self.sender(), std::move(envelope.payload.packet), envelope.reply},
         envelope.fault});
  }

  // The tensors are moved on, since the loop may not hold one that Python has seen.
  template <class M, bool Overrides::* is_overridden>
  static Future<> take_exchange(Actor& actor, Envelope& envelope, bool /*remote*/) {
    auto& self = static_cast<PythonActor&>(actor);
    M message = detail::unpack_message<M>(envelope.payload);
    if (self.overrides_.*is_overridden || envelope.fault) {
      return self.forward({std::move(message), envelope.fault});
    }
    if constexpr (std::is_base_of_v<FlatExchange, M>) return message.built_in();
    return {};
  }

 private:
  static bool is_call(const Envelope& envelope) try {
    return detail::hash_method(wire::Reader(envelope.payload.packet).read<std::string>()) ==
           envelope.type;
  } catch (const Error&) {
    return false;
  }

  void on_start() override { supervise(watch()); }
  Future<> on_stop() override { return forward({Delivered::Stop{}}); }
  void on_peer_lost(Rank peer, const std::string& reason) override {
    forward({Delivered::PeerLost{peer, reason}});
  }

  Future<> forward(Delivered delivered) {
    Future<> done = delivered.done.future();
    inbox_->put(std::move(delivered));
    return done;
  }

  Future<> watch() {
    std::set<std::string> named;
    for (std::optional<std::uint64_t> before;;) {
      co_await sleep(patience_);
      const std::optional<std::uint64_t> now = inbox_->backlog_after();
      if (std::exchange(before, now) != now || !now) continue;
      const std::string method = inbox_->last_method();
      if (!named.insert(method).second) continue;
      detail::write_all(
          STDERR_FILENO,
          fmt::format(
              "stretto: actor {:?} has blocked its loop for over {:g} s{}, and messages wait: "
              "move long work into asyncio.to_thread\n",
              address().name, detail::to_seconds(patience_),
              method.empty() ? "" : fmt::format(", since it began {}()", method)));
    }
  }

  std::shared_ptr<Inbox> inbox_;
  Overrides overrides_;
  Duration patience_;
};

}  // namespace

detail::ActorInstance make_python_actor(std::shared_ptr<Inbox> inbox, Overrides overrides,
                                        Duration patience) {
  using detail::type_id;
  static const std::array<detail::Handler, 4> handlers{
      {{type_id<GradientExchange>(),
        &PythonActor::take_exchange<GradientExchange, &Overrides::reduce_gradient>},
       {type_id<WeightGather>(),
        &PythonActor::take_exchange<WeightGather, &Overrides::gather_weights>},
       {type_id<WeightUpdate>(),
        &PythonActor::take_exchange<WeightUpdate, &Overrides::after_update>},
       {detail::Handler::any_type, &PythonActor::take_call}}};
  return {std::make_unique<PythonActor>(std::move(inbox), overrides, patience), handlers};
}

}  // namespace stretto::python

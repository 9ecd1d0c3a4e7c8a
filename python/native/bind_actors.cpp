// Actors, the futures that asyncio awaits, and publishing weights. stretto/_actors/ uses these.
#include "python/native/portable_values.hpp"
#include "python/native/python_actor.hpp"
#include "stretto/actors/diagnosis/loop_watcher.hpp"
#include "stretto/runtime/loop/inline_progress.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/training/publishing/subscriber.hpp"

namespace stretto::python {
namespace {

using detail::Packet;
using detail::Payload;
using detail::SystemAccess;
using detail::ValueTag;
using Seconds = std::optional<double>;

detail::RankRuntime& runtime_of(const World& world) {
  return detail::WorldAccess::rank_context(world)->runtime();
}

std::optional<Duration> duration_of(Seconds seconds) {
  if (!seconds) return std::nullopt;
  if (!(*seconds >= 0)) throw UsageError("a timeout is a number of seconds, and 0 or more");
  const std::chrono::duration<double> given(*seconds);
  return given >= Duration::max() / 2 ? Duration::max()
                                      : std::chrono::duration_cast<Duration>(given);
}

/// What a request or an exchange will give.
struct Reply {
  /// Whether the handler has raised, and its value or what it raised.
  py::tuple read() const {
    const Packet packet = payload.get().packet;
    wire::Reader in(packet);
    const ValueTag tag = packet.bytes.empty() ? ValueTag::none : in.read<ValueTag>();
    if (tag != ValueTag::raised) return py::make_tuple(false, read_value(tag, in));
    const py::bytes text(in.read<std::string>());
    return py::make_tuple(true, py::make_tuple(text, read_value(in)));
  }

  bool wait(Seconds timeout) const {
    const detail::InlineProgress inline_progress(*loop);
    return payload.wait_for(duration_of(timeout).value_or(Duration::max()));
  }

  Future<Payload> payload;
  detail::Loop* loop;
};

class Port {
 public:
  Port(const World& world, Rank rank, const std::string& name)
      : runtime_(runtime_of(world)), port_(SystemAccess::port(runtime_.system(), {rank, name})) {}

  void send(const std::string& method, const py::tuple& arguments, const py::dict& keywords) const {
    detail::Envelope envelope = envelope_of(method, arguments, keywords);
    const Call call;
    port_->send(std::move(envelope));
  }

  Reply request(const std::string& method, const py::tuple& arguments, const py::dict& keywords,
                Seconds timeout) const {
    detail::Envelope envelope = envelope_of(method, arguments, keywords);
    envelope.timeout = duration_of(timeout).value_or(runtime_.stall_timeout());
    Reply reply{envelope.reply.emplace().future(), &runtime_.scope().loop()};
    const Call call;
    port_->send(std::move(envelope));
    return reply;
  }

 private:
  static detail::Envelope envelope_of(const std::string& method, const py::tuple& arguments,
                                      const py::dict& keywords) {
    Packet packet;
    wire::Writer out(&packet);
    out.write(method);
    // Where the keywords are None, the arguments are the pair of both.
    const py::tuple both = py::make_tuple(arguments, keywords);
    const bool is_one = may_share_parts(both);
    write_value(out, is_one ? both : arguments);
    write_value(out, is_one ? py::object(py::none()) : py::object(keywords));
    return detail::envelope_of_call(method, std::move(packet));
  }

  detail::RankRuntime& runtime_;
  std::shared_ptr<detail::Port> port_;
};

py::tuple fields_of(FlatExchange exchange) {
  std::vector<std::tuple<std::string, std::int64_t, std::vector<std::int64_t>>> members;
  members.reserve(exchange.parameters.size());
  for (auto& [name, offset, shape] : exchange.parameters) members.emplace_back(name, offset, shape);
  const py::cpp_function built_in(
      [run = std::move(exchange.built_in), loop = &runtime_of(exchange.ranks).scope().loop()] {
        return Reply{run().then([] { return Payload{}; }), loop};
      });
  return py::make_tuple(exchange.step, exchange.name, members, exchange.whole, exchange.shard,
                        exchange.offset, exchange.ranks, built_in);
}

/// The values of each kind, in the order of the variant.
struct Reading {
  py::tuple operator()(Delivered::Message& message) const {
    const Packet call = std::move(message.call);
    wire::Reader in(call);
    const py::str method(in.read<std::string>());
    const py::object arguments = read_value(in);
    return py::make_tuple(message.sender, method, arguments, read_value(in));
  }
  py::tuple operator()(Delivered::PeerLost& lost) const {
    return py::make_tuple(lost.peer, py::bytes(lost.reason));
  }
  py::tuple operator()(Delivered::Settled& settled) const { return py::make_tuple(settled.token); }
  py::tuple operator()(GradientExchange& exchange) const { return fields_of(std::move(exchange)); }
  py::tuple operator()(WeightGather& gather) const { return fields_of(std::move(gather)); }
  py::tuple operator()(WeightUpdate& update) const {
    return py::make_tuple(update.step, update.weights);
  }
  py::tuple operator()(Delivered::Stop& /*stop*/) const { return py::make_tuple(); }
  py::tuple operator()(Delivered::Closed& /*closed*/) const { return py::make_tuple(); }
};

const std::optional<Promise<Payload>>& reply_of(const Delivered& delivered) {
  static const std::optional<Promise<Payload>> none;
  const auto* message = std::get_if<Delivered::Message>(&delivered.what);
  return message ? message->reply : none;
}

/// With `raised`, the value is the exception.
void finish(const Delivered& delivered, py::handle value,
            const std::optional<std::string>& raised) {
  Packet packet;
  if (reply_of(delivered)) {
    wire::Writer out(&packet);
    if (raised) out.write(std::pair(ValueTag::raised, *raised));
    write_value(out, value);
  }
  const Call call;
  if (const auto& reply = reply_of(delivered)) reply->fulfil({.packet = std::move(packet)});
  // An engine must not go on with what a strategy has left half done.
  const bool is_exchange = std::holds_alternative<GradientExchange>(delivered.what) ||
                           std::holds_alternative<WeightGather>(delivered.what) ||
                           std::holds_alternative<WeightUpdate>(delivered.what);
  if (raised && is_exchange) delivered.done.fail(std::make_exception_ptr(Error(*raised)));
  delivered.done.fulfil();
}

void bind_inbox(py::module_& module) {
  py::class_<Delivered>(module, "Delivered")
      .def_property_readonly("kind",
                             [](const Delivered& delivered) {
                               constexpr std::array kinds{
                                   "message", "peer_lost",       "stop",           "closed",
                                   "settled", "reduce_gradient", "gather_weights", "after_update"};
                               return kinds.at(delivered.what.index());
                             })
      .def_property_readonly("is_request",
                             [](const Delivered& own) { return reply_of(own).has_value(); })
      .def("read",
           [](Delivered& delivered) {
             if (delivered.fault) std::rethrow_exception(delivered.fault);
             return std::visit(Reading{}, delivered.what);
           })
      .def("finish", &finish);
  const auto notify = [](const std::shared_ptr<Inbox>& inbox, std::uint64_t token) {
    return [inbox, token] { inbox->put({Delivered::Settled{token}}); };
  };
  py::class_<Inbox, std::shared_ptr<Inbox>>(module, "Inbox")
      .def(py::init())
      .def("fileno", &Inbox::descriptor)
      .def("take", &Inbox::take)
      .def("watch", [notify](const std::shared_ptr<Inbox>& inbox, const Reply& reply,
                             std::uint64_t token) { reply.payload.on_ready(notify(inbox, token)); })
      .def("watch",
           [notify](const std::shared_ptr<Inbox>& inbox, const Pending& pending,
                    std::uint64_t token) { pending.awaited().on_ready(notify(inbox, token)); });
}

void bind_publishing(py::module_& module) {
  using Target =
      std::tuple<std::string, at::Tensor, std::optional<std::pair<std::int64_t, std::int64_t>>>;
  py::class_<Publisher, Held<Publisher>>(module, "Publisher")
      .def(py::init<Engine&, const std::string&, std::optional<at::ScalarType>>())
      .def("publish", &Publisher::publish, Released());
  py::class_<Subscriber, Held<Subscriber>>(module, "Subscriber")
      .def(py::init<const World&, const std::string&, Rank>())
      .def("received_bytes", &Subscriber::received_bytes)
      .def(
          "pull_into_engine",
          [](Subscriber& subscriber, Engine& engine, std::int64_t at_least, Seconds timeout) {
            return subscriber.pull(engine, at_least, duration_of(timeout));
          },
          Released())
      .def(
          "pull",
          [](Subscriber& subscriber, const std::vector<Target>& given, std::int64_t at_least,
             Seconds timeout) {
            std::vector<detail::PullTarget> targets;
            targets.reserve(given.size());
            for (const auto& [name, tensor, part] : given) targets.push_back({name, tensor, part});
            return detail::SubscriberAccess::pull(subscriber, targets, at_least,
                                                  duration_of(timeout));
          },
          Released());
}

}  // namespace

void bind_actors(py::module_& module) {
  py::class_<Reply>(module, "Reply")
      .def("is_ready", [](const Reply& reply) { return reply.payload.ready(); })
      .def("wait", &Reply::wait, Released())
      .def("read", &Reply::read);
  py::class_<Port>(module, "Port")
      .def(py::init<const World&, Rank, const std::string&>())
      .def("send", &Port::send)
      .def("request", &Port::request);
  bind_inbox(module);
  bind_publishing(module);
  module.def(
      "spawn",
      [](const World& world, const std::string& name, bool reduces, bool gathers, bool updates) {
        detail::RankRuntime& runtime = runtime_of(world);
        auto inbox = std::make_shared<Inbox>();
        SystemAccess::spawn(
            runtime.system(), name,
            make_python_actor(inbox, {reduces, gathers, updates},
                              detail::blocking_to_warn_of(runtime.stall_timeout())));
        return inbox;
      },
      Released());
  module.def("stop_actor", [](const World& world, const std::string& name) {
    runtime_of(world).system().stop(name);
  });
  module.def("fail_actors", [](const World& world, const std::string& cause) {
    runtime_of(world).system().fail(std::make_exception_ptr(Error(cause)));
  });
  module.def("dedicate_thread", [](const World& world, const std::string& actor) {
    detail::WorldAccess::rank_context(world)->adopt_thread();
    detail::dedicate_thread_to(actor);
  });
}

}  // namespace stretto::python

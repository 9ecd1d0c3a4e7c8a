#include "stretto/runtime/system.hpp"

#include "stretto/runtime/mailbox/registry.hpp"

namespace stretto {

System::System(detail::Loop& loop, detail::Transport* transport, Rank rank, int size,
               detail::SystemOptions options)
    : registry_(std::make_unique<detail::Registry>(loop, transport, rank, size, options)) {}

System::~System() = default;

Rank System::rank() const { return registry_->rank(); }

std::shared_ptr<detail::Port> System::start_actor(const std::string& name,
                                                  detail::ActorInstance instance) {
  registry_->reserve(name);
  auto kept = std::make_shared<detail::ActorInstance>(std::move(instance));
  registry_->scope().post([registry = registry_.get(), name, kept] {
    registry->start(name, std::move(*kept), nullptr);
  });
  return port({rank(), name});
}

std::shared_ptr<detail::Port> System::port(const Address& address) const {
  return registry_->outbox(address);
}

std::shared_ptr<detail::Port> detail::SystemAccess::spawn(System& system, const std::string& name,
                                                          ActorInstance actor) {
  return system.start_actor(name, std::move(actor));
}

std::shared_ptr<detail::Port> detail::SystemAccess::port(const System& system,
                                                         const Address& address) {
  return system.port(address);
}

void detail::SystemAccess::intercept(System& system, Interceptor interceptor) {
  system.registry_->interceptor = std::move(interceptor);
}

Future<> System::stop(const std::string& name) {
  return registry_->scope().submit(
      [registry = registry_.get(), name] { return registry->stop(name); });
}

Future<> detail::shut_down(System& system, Duration timeout) {
  Registry& registry = *system.registry_;
  registry.scope().post([&registry, timeout] { registry.shut_down(timeout); });
  return system.ended();
}

void System::fail(std::exception_ptr cause) { registry_->fail(std::move(cause)); }

Future<> System::ended() const { return registry_->ended(); }

}  // namespace stretto

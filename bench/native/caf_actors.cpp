// Two actors of the C++ Actor Framework, version 0.17, pass messages back and forth. The argument
// is the number of its threads.
#include <cstdint>
#include <cstdlib>

#include <caf/all.hpp>

#include "timing.hpp"

namespace {

// It ends when its last ball is out of play.
caf::behavior player(caf::event_based_actor* self, int balls) {
  return {[self, balls](std::int64_t hits_left) mutable {
    if (hits_left > 0) {
      self->send(caf::actor_cast<caf::actor>(self->current_sender()), hits_left - 1);
    } else if (--balls == 0) {
      self->quit();
    }
  }};
}

}  // namespace

int main(int count, char** arguments) {
  caf::actor_system_config config;
  config.set("scheduler.max-threads", count > 1 ? std::atoi(arguments[1]) : 1);
  caf::actor_system system(config);
  bench::time_volleys([&](int balls) {
    const caf::actor first = system.spawn(player, balls);
    const caf::actor second = system.spawn(player, balls);
    const std::int64_t hits = bench::local_messages / balls;
    for (int ball = 0; ball < balls; ++ball) caf::send_as(first, second, hits - 1);
    caf::scoped_actor(system)->wait_for(first);
    caf::anon_send_exit(second, caf::exit_reason::user_shutdown);
  });
}

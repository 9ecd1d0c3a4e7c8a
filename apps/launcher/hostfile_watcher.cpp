#include "apps/launcher/hostfile_watcher.hpp"

#include "stretto/actors/printer.hpp"

namespace stretto::detail::inline apps {
using namespace control;
namespace {

constexpr Duration between_readings = std::chrono::milliseconds(250);
constexpr int readings_to_settle = 4;

struct HostfileReading {
  std::vector<Host> hosts;
  std::string problem;
};

}  // namespace

Future<> HostfileWatcher::watch() {
  const auto read = [read = read_] {
    try {
      return HostfileReading{read()};
    } catch (const std::runtime_error& error) {
      return HostfileReading{.problem = error.what()};
    }
  };
  std::string told = wire::encode(HostfileReading{first_}).bytes;
  std::string last = told;
  for (int alike = 0;;) {
    co_await sleep(between_readings);
    HostfileReading reading = co_await offload(read);
    const std::string before = std::exchange(last, wire::encode(reading).bytes);
    alike = last == before ? std::min(alike + 1, readings_to_settle) : 0;
    if (alike < readings_to_settle || std::exchange(told, last) == last) continue;
    if (reading.problem.empty()) {
      find<ToCoordinator>(coordinator_node, coordinator_name)
          .send(OfferHosts{std::move(reading.hosts)});
    } else {
      find<Printer>(coordinator_node, printer_name)
          .send(Printer::Notice{reading.problem + "; the job keeps its hosts"});
    }
  }
}

}  // namespace stretto::detail::inline apps

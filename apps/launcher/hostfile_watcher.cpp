#include "apps/launcher/hostfile_watcher.hpp"

#include <filesystem>

#include "stretto/actors/printer.hpp"

namespace stretto::detail::inline apps {
using namespace control;
namespace {

constexpr Duration between_readings = std::chrono::milliseconds(250);
constexpr int readings_to_settle = 4;

struct HostfileReading {
  std::vector<Host> hosts;
  std::string problem;
  std::filesystem::file_time_type saved_at;

  bool operator==(const HostfileReading&) const = default;
};

HostfileReading read(const HostFlags& flags) try {
  std::error_code ignored;
  return {.hosts = choose_hosts(flags, 0),
          .saved_at = std::filesystem::last_write_time(flags.hostfile, ignored)};
} catch (const std::runtime_error& error) {
  return {.problem = error.what()};
}

/// A coordinator on another host reaches the same hosts in other ways.
bool are_alike(std::vector<Host> one, std::vector<Host> other) {
  for (auto* hosts : {&one, &other}) {
    for (Host& host : *hosts) host.access = {};
  }
  return one == other;
}

}  // namespace

// A successor's host may have its own copy of the file, which no edit has reached. So a file that
// is as it was at the launch is no news. A file server may stall, so another thread reads.
Future<> HostfileWatcher::watch() {
  const auto read_file = [flags = flags_] { return read(flags); };
  HostfileReading last = co_await offload(read_file);
  std::optional<HostfileReading> told;
  if (are_alike(last.hosts, first_)) told = last;
  for (int alike = 0;;) {
    co_await sleep(between_readings);
    HostfileReading reading = co_await offload(read_file);
    alike = std::exchange(last, reading) == reading ? std::min(alike + 1, readings_to_settle) : 0;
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

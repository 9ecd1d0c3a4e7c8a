// `stretto-probe`, which `stretto doctor` runs on each host. Unlike `stretto`, it loads UCX.
#include <cstdio>
#include <string>
#include <vector>

#include "apps/doctor/probe.hpp"
#include "stretto/actors/rank/rank_runtime.hpp"

int main(int argc, char** argv) try {
  using namespace stretto::detail;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() == 1 && arguments[0] == "links") return probe_links();
  if (arguments.size() != 3 || arguments[0] != "host") {
    std::fputs("stretto-probe: it is for `stretto doctor` to run\n", stderr);
    return 2;
  }
  print_facts(probe_host(arguments[1], arguments[2]));
  return 0;
} catch (const stretto::detail::Reported&) {
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "stretto-probe: %s\n", error.what());
  return 1;
}

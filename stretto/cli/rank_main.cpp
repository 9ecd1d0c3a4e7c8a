// `stretto-rank`: one rank of `stretto train`, and the only program of the two that loads LibTorch.
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "stretto/cli/launch_flags.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/tensors/world.hpp"
#include "stretto/training/run/trainer.hpp"

int main(int argc, char** argv) {
  namespace detail = stretto::detail;
  detail::TrainSettings settings;
  try {
    settings = detail::decode_settings(argc == 2 ? argv[1] : "");
  } catch (const stretto::UsageError& error) {
    std::fprintf(stderr, "stretto-rank: %s\n", error.what());
    return 2;
  }
  const char* terminal = std::getenv(detail::terminal_variable);
  const bool on_terminal = terminal != nullptr && std::string_view(terminal) == "1";
  return stretto::run([&](stretto::World& world) { detail::train(world, settings, on_terminal); },
                      {.device = settings.device});
}

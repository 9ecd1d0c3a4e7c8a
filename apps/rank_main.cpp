// `stretto-rank`: one rank of `stretto train` or `eval`. Unlike `stretto`, it loads LibTorch.
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "apps/cli/launch_flags.hpp"
#include "apps/doctor/facts.hpp"
#include "apps/train/evaluator.hpp"
#include "apps/train/trainer.hpp"
#include "stretto/launch/rank_info.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/tensors/host_memory.hpp"
#include "stretto/tensors/versions.hpp"
#include "stretto/tensors/world.hpp"
#include "stretto/transports/cuda/nvrtc.hpp"
#include "stretto/transports/versions.hpp"

int main(int argc, char** argv) {
  namespace detail = stretto::detail;
  if (argc == 2 && std::string_view(argv[1]) == "--versions") {
    detail::print_facts(detail::own_profile(detail::libtorch_versions(), true).versions);
    detail::print_facts({{detail::fact::nvrtc, detail::load_nvrtc().value_or(detail::no_version)}});
    return 0;
  }
  detail::TrainSettings settings;
  try {
    settings = detail::decode_settings(argc >= 2 ? argv[1] : "");
  } catch (const stretto::UsageError& error) {
    std::fprintf(stderr, "stretto-rank: %s\n", error.what());
    return 2;
  }
  stretto::pool_host_memory();
  const stretto::WorldOptions options{.device = settings.device, .is_only_nccl_user = true};
  if (argc == 3) {
    const bool prints_json = std::string_view(argv[2]) == "eval-json";
    return stretto::run(
        [&](stretto::World& world) { detail::evaluate_model(world, settings, prints_json); },
        options);
  }
  const char* terminal = std::getenv(detail::terminal_variable);
  const bool on_terminal = terminal != nullptr && std::string_view(terminal) == "1";
  return stretto::run([&](stretto::World& world) { detail::train(world, settings, on_terminal); },
                      options);
}

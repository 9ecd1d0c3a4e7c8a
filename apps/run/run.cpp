// `stretto run`, and the hidden `stretto agent` that it starts on each host.
#include <memory>

#include <CLI/CLI.hpp>

#include "apps/cli/commands.hpp"
#include "apps/cli/config_file.hpp"
#include "apps/cli/launch_flags.hpp"
#include "apps/cli/nearest.hpp"
#include "apps/launcher/launcher.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/training/checkpoints/format/rescue.hpp"

namespace stretto::detail::inline apps {

Action define_run(CLI::App& command) {
  auto flags = std::make_shared<LaunchFlags>();
  add_launch_flags(command, *flags);
  add_long_job_flags(command, *flags);
  command
      .add_option("--independent", flags->independent, "Ranks that fail and are restarted alone")
      ->type_name("R,R,...")
      ->allow_extra_args(false)
      ->group("Launching");
  command
      .add_flag("--cold-restarts", flags->restarts_cold,
                "Keep no spare Python process that has done its imports")
      ->group("Launching");
  CLI::Option* const dashed = command.add_flag(
      "--local-rank", "Add --local-rank=N to each rank's arguments, for scripts that expect it");
  CLI::Option* const underscored =
      command.add_flag("--local_rank", "The same, as DeepSpeed spells it")->excludes(dashed);
  add_config_flag(command);
  command.usage("stretto run [OPTIONS] -- PROGRAM [ARGS...]");
  command.footer("Example: stretto run -n 4 -- ./my_trainer --epochs 3");
  // A positional option would interpret the program's arguments, splitting "[a,b]" for one.
  command.prefix_command();

  return [flags, &command, dashed, underscored] {
    std::vector<std::string> arguments = command.remaining();
    if (!arguments.empty() && arguments.front() == "--") {
      arguments.erase(arguments.begin());
    } else if (!arguments.empty() && arguments.front().starts_with('-')) {
      refuse_argument(command, arguments.front());
    }
    if (arguments.empty()) throw UsageError("name a program: stretto run -n 2 -- PROGRAM ARGS...");
    Program program{.arguments = std::move(arguments)};
    for (const CLI::Option* spelling : {dashed, underscored}) {
      if (spelling->count() > 0) program.local_rank_flag = spelling->get_name();
    }
    return launch_job(*flags, std::move(program));
  };
}

Action define_agent(CLI::App& /*command*/) {
  return [] { return run_agent(rescue_snapshot); };
}

}  // namespace stretto::detail::inline apps

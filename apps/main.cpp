// The `stretto` command. It links no LibTorch, so that it starts at once.
#include <array>
#include <cstdio>
#include <map>

#include <CLI/CLI.hpp>

#include "apps/cli/commands.hpp"
#include "apps/cli/nearest.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline apps {
namespace {

struct Subcommand {
  const char* name;
  /// Null hides it from the help.
  const char* summary;
  Action (*define)(CLI::App&);
};

constexpr std::array subcommands{
    Subcommand{"run", "Start a program as the ranks of a job", define_run},
    Subcommand{"train", "Train a language model", define_train},
    Subcommand{"status", "Show how a detached job is doing", define_status},
    Subcommand{"attach", "Follow a detached job's output", define_attach},
    Subcommand{"stop", "Have a detached job save and end", define_stop},
    Subcommand{"eval", "Measure a language model's loss and perplexity", define_eval},
    Subcommand{"tokenize", "Turn text into tokens, with a model's own tokenizer", define_tokenize},
    Subcommand{"plan", "Find the layouts that fit a cluster, without starting anything",
               define_plan},
    Subcommand{"demo", "Train a small GPT on 2 ranks, with no file of yours", define_demo},
    Subcommand{"export", "Write a checkpoint's weights for other programs", define_export},
    Subcommand{"inspect", "List what a checkpoint holds, and check every checksum", define_inspect},
    Subcommand{"doctor", "Check that the hosts can run a job together", define_doctor},
    Subcommand{"agent", nullptr, define_agent},
};

void refuse_leftovers(const CLI::App& command) {
  for (const std::string& argument : command.remaining()) {
    if (argument != "--" && !command.get_prefix_command()) refuse_argument(command, argument);
  }
  for (const CLI::App* inner : command.get_subcommands()) refuse_leftovers(*inner);
}

int dispatch(int argc, char** argv) {
  CLI::App app("Stretto trains one model on many ranks.", "stretto");
  app.set_version_flag("--version", "stretto " STRETTO_VERSION);
  app.require_subcommand(0, 1);
  app.footer(
      "Examples:\n"
      "stretto demo\n"
      "stretto train --help\n"
      "stretto train --config my.toml --out run\n"
      "stretto run -n 4 -- ./my_trainer");
  // Wrapping would break an example in two.
  app.get_formatter()->enable_footer_formatting(false);
  std::map<const CLI::App*, Action> actions;
  for (const auto& [name, summary, define] : subcommands) {
    CLI::App* command = app.add_subcommand(name, summary != nullptr ? summary : "");
    if (summary == nullptr) command->group("");
    actions[command] = define(*command);
  }
  if (argc > 1 && argv[1][0] != '-' && app.get_subcommand_no_throw(argv[1]) == nullptr) {
    refuse_argument(app, argv[1]);
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    // A mistyped flag is the likely cause of a missing one, which CLI11 reports first.
    refuse_leftovers(app);
    throw UsageError(error.what());
  }
  if (app.get_subcommands().empty()) throw UsageError("name a command; see stretto --help");
  return actions.at(app.get_subcommands().front())();
}

}  // namespace
}  // namespace stretto::detail::inline apps

int main(int argc, char** argv) {
  try {
    return stretto::detail::dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "stretto: %s\n", error.what());
    return dynamic_cast<const stretto::UsageError*>(&error) != nullptr ? 2 : 1;
  }
}

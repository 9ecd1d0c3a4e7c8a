#include "apps/plan/plan_flags.hpp"

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "apps/settings/quantity.hpp"
#include "apps/settings/train_flags.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr Quantity count{"", 1, 1e7, "a whole number from 1 to 10,000,000"};
constexpr Quantity parameters{"", 1, 1e15, "a whole number up to 1e15, such as 124M or 7.5B"};
constexpr Quantity bandwidth{"B/s", 1e3, 1e18, "bytes a second, such as 25GB/s"};
constexpr Quantity flops{"FLOP/s", 1e6, 1e21, "operations a second, such as 400T"};

/// Declares those flags of `train` that bear on a plan.
void borrow_flags(CLI::App& command, PlanFlags& flags) {
  const std::set<std::string> kept{
      "--hostfile",  "--hosts",       "--include",           "--exclude",     "--model",
      "--dropout",   "--seq-len",     "--global-batch",      "--micro-batch", "--sharding",
      "--wire",      "--shard-group", "--pipeline",          "--schedule",    "--chunks",
      "--stages",    "--tensor",      "--sequence-parallel", "--precision",   "--tf32",
      "--recompute", "--device",      "--optimizer",         "--momentum",    "--offload"};
  add_launch_flags(command, flags.launch);
  for (CLI::Option* option : command.get_options()) {
    if (option->get_group() == "Launching") option->group("Cluster");
  }
  borrow_train_flags(command, flags.training, kept);
}

}  // namespace

void add_plan_flags(CLI::App& command, PlanFlags& flags) {
  borrow_flags(command, flags);
  const auto add = [&](const char* heading, const std::string& names, std::optional<double>& value,
                       const Quantity& quantity, const char* type, const char* help) {
    const auto store = [&value, quantity,
                        flag = names.substr(0, names.find(','))](const std::string& text) {
      value = parse_quantity(flag, text, quantity);
    };
    return command.add_option_function<std::string>(names, store, help)
        ->type_name(type)
        ->group(heading)
        ->take_last();
  };
  const char* cluster = "Cluster";
  add(cluster, "-n,--ranks", flags.ranks, count, "N", "Ranks in all (as for train)");
  add(cluster, "--ranks-per-host", flags.ranks_per_host, count, "N",
      "Describes hosts that are not named (8)");
  add(cluster, "--memory", flags.memory_bytes, memory_size, "SIZE",
      "Of one rank, as in 80GB (no limit)");
  add(cluster, "--flops", flags.flops, flops, "RATE", "What one rank computes, as in 400T");
  add(cluster, "--host-bandwidth", flags.host_bytes, bandwidth, "RATE",
      "What one rank sends within its host, as in 300GB/s");
  add(cluster, "--network-bandwidth", flags.network_bytes, bandwidth, "RATE",
      "One rank's share of its host's network, as in 25GB/s");

  CLI::Option* model = command.get_option("--model");
  add(model->get_group().c_str(), "--parameters", flags.parameters, parameters, "N",
      "Instead of a model, only its size, as in 7.5B")
      ->excludes(model);
  for (const char* name :
       {"--seq-len", "--dropout", "--stages", "--recompute", "--sequence-parallel"}) {
    command.get_option(name)->needs(model);
  }
  add("Optimizer", "--gradient-bytes", flags.gradient_bytes, count, "2|4",
      "2 compares with trainers that keep 16-bit gradients; Stretto's have 4");

  for (const auto& [name, value] : {std::pair{"recompute", &flags.no_recompute},
                                    std::pair{"sequence-parallel", &flags.no_sequence_parallel}}) {
    CLI::Option* opposite = command.get_option(fmt::format("--{}", name));
    command.add_flag(fmt::format("--no-{}", name), *value, "Keep the plan from choosing it")
        ->group(opposite->get_group())
        ->excludes(opposite);
  }

  const char* output = "Output";
  add(output, "--top", flags.top, count, "N", "Layouts in the table (10)");
  command.add_flag("--timeline", flags.timeline, "Draw the best layout's schedule")->group(output);
  command.add_flag("--json", flags.json, "Print every layout, as JSON")->group(output);
}

}  // namespace stretto::detail::inline apps

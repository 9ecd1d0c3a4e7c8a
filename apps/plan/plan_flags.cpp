#include "apps/plan/plan_flags.hpp"

#include <charconv>
#include <cmath>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "apps/settings/train_flags.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

struct Quantity {
  /// What may follow the number, and be left out.
  std::string_view unit;
  double least = 1;
  double most = 0;
  const char* wanted = "";
};

constexpr Quantity count{"", 1, 1e7, "a whole number from 1 to 10,000,000"};
constexpr Quantity parameters{"", 1, 1e15, "a whole number up to 1e15, such as 124M or 7.5B"};
constexpr Quantity size{"B", 1e6, 1e18, "a size of 1MB or more, such as 80GB or 24GiB"};
constexpr Quantity bandwidth{"B/s", 1e3, 1e18, "bytes a second, such as 25GB/s"};
constexpr Quantity flops{"FLOP/s", 1e6, 1e21, "operations a second, such as 400T"};

/// NaN if it is no prefix. In a count, B is a billion.
double scale_of(std::string_view prefix, const Quantity& quantity) {
  if (prefix.empty()) return 1;
  if (prefix == "B" && quantity.unit.empty()) return 1e9;
  const std::size_t power = std::string_view("KMGTP").find(prefix[0] == 'k' ? 'K' : prefix[0]);
  const bool is_binary = prefix.substr(1) == "i";
  if (power == std::string_view::npos || (prefix.size() > 1 && !is_binary)) return NAN;
  return std::pow(is_binary ? 1024 : 1000, power + 1);
}

double parse(const std::string& flag, const std::string& text, const Quantity& quantity) {
  double value = NAN;
  const char* end = text.data() + text.size();
  std::string_view rest(std::from_chars(text.data(), end, value).ptr, end);
  if (rest.starts_with(' ')) rest.remove_prefix(1);
  // The unit may stop short of its "/s".
  for (const auto unit : {quantity.unit, quantity.unit.substr(0, quantity.unit.find('/'))}) {
    if (!rest.ends_with(unit)) continue;
    rest.remove_suffix(unit.size());
    break;
  }
  value *= scale_of(rest, quantity);
  const bool is_whole = std::abs(value - std::round(value)) <= value * 1e-12;
  if (value >= quantity.least && value <= quantity.most && (is_whole || !quantity.unit.empty())) {
    return std::round(value);
  }
  throw UsageError(fmt::format("{} is {}: it must be {}", flag, shown(text), quantity.wanted));
}

/// Declares those flags of `train` that bear on a plan.
void borrow_flags(CLI::App& command, PlanFlags& flags) {
  const std::set<std::string> kept{"--hostfile",
                                   "--hosts",
                                   "--include",
                                   "--exclude",
                                   "--model",
                                   "--dropout",
                                   "--seq-len",
                                   "--global-batch",
                                   "--micro-batch",
                                   "--sharding",
                                   "--shard-group",
                                   "--pipeline",
                                   "--schedule",
                                   "--chunks",
                                   "--stages",
                                   "--tensor",
                                   "--sequence-parallel",
                                   "--precision",
                                   "--tf32",
                                   "--recompute",
                                   "--device",
                                   "--optimizer",
                                   "--momentum",
                                   "--offload"};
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
    const auto store = [&value, quantity, flag = names.substr(0, names.find(','))](
                           const std::string& text) { value = parse(flag, text, quantity); };
    return command.add_option_function<std::string>(names, store, help)
        ->type_name(type)
        ->group(heading)
        ->take_last();
  };
  const char* cluster = "Cluster";
  add(cluster, "-n,--ranks", flags.ranks, count, "N", "Ranks in all (as for train)");
  add(cluster, "--ranks-per-host", flags.ranks_per_host, count, "N",
      "Describes hosts that are not named (8)");
  add(cluster, "--memory", flags.memory_bytes, size, "SIZE", "Of one rank, as in 80GB (no limit)");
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

#include "apps/cli/become_rank.hpp"

#include <algorithm>
#include <array>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "stretto/launch/hosts/resources.hpp"
#include "stretto/launch/process/children.hpp"

namespace stretto::detail::inline apps {
namespace {

struct Setting {
  const char* flag;
  const char* variable;
};

constexpr std::array settings{Setting{"--heartbeat-timeout", heartbeat_timeout_variable},
                              Setting{"--stall-timeout", stall_timeout_variable},
                              Setting{"--port", port_variable}};

bool suits_a_rank(const std::string& flag) {
  return flag == "--ranks" || flag == "-x" || flag == "--threads" || flag == "--dry-run" ||
         flag == "--bind-numa" ||
         std::ranges::any_of(settings, [&](const Setting& known) { return known.flag == flag; });
}

std::optional<std::string> objection(const ExternalRank& external_rank, const CLI::App& command,
                                     int ranks) {
  if (command.count("--ranks") > 0 && ranks != external_rank.size)
    return fmt::format("-n {}", ranks);
  for (const CLI::Option* option : command.get_options()) {
    const bool given = option->get_group() == "Launching" && option->count() > 0;
    if (given && !suits_a_rank(option->get_name())) return option->get_name();
  }
  return std::nullopt;
}

// Left alone, OpenMP would give every rank all the cores. A launcher that binds each rank to cores
// of its own has divided them already, and then this errs on the low side.
int threads_for(const ExternalRank& external_rank) {
  return external_rank.cores.value_or(std::max(usable_cores() / external_rank.ranks_per_host, 1));
}

}  // namespace

std::optional<ExternalRank> external_rank_of(const CLI::App& command, const LaunchFlags& flags) {
  std::optional<ExternalRank> external_rank = find_external_rank();
  const auto flag = external_rank ? objection(*external_rank, command, flags.ranks) : std::nullopt;
  if (!flag) return external_rank;
  if (external_rank->size == 1) return std::nullopt;
  throw UsageError(
      fmt::format("{} has started this as rank {} of {}, so it launches nothing: drop {}",
                  external_rank->launcher, external_rank->rank, external_rank->size, *flag));
}

int become_rank(const ExternalRank& external_rank, const CLI::App& command,
                const LaunchFlags& flags, Program program) {
  if (flags.dry_run) {
    fmt::print("{} {} {}\n", external_rank.rank, host_name(), external_rank.local_rank.value_or(0));
    return 0;
  }
  Job job = make_job({.variables = flags.variables,
                      .threads = flags.threads,
                      .hosts = {.list = "localhost"},
                      .bind_numa = flags.bind_numa},
                     std::move(program));
  auto& variables = job.command.variables;
  for (const auto& [flag, variable] : settings) {
    if (command.count(flag) > 0) variables[variable] = command[flag]->as<std::string>();
  }
  for (const char* name : {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}) {
    variables.try_emplace(
        name, std::to_string(job.threads > 0 ? job.threads : threads_for(external_rank)));
  }
  replace_process(job.command);
}

}  // namespace stretto::detail::inline apps

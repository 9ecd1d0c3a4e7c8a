#include "apps/cli/nearest.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr std::size_t most_compared_bytes = 64;

std::string letters_of(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name.substr(0, most_compared_bytes)) {
    if (letter != '-' && letter != '_') letters += static_cast<char>(std::tolower(letter));
  }
  return letters;
}

// What other trainers call the same thing, which no count of edits would find.
std::string canonical_name(const std::string& letters) {
  const std::map<std::string, std::string> own{{"learningrate", "lr"},
                                               {"batchsize", "globalbatch"},
                                               {"batch", "globalbatch"},
                                               {"blocksize", "seqlen"},
                                               {"sequencelength", "seqlen"},
                                               {"maxiters", "steps"},
                                               {"gradclip", "clip"},
                                               {"maxgradnorm", "clip"},
                                               {"dtype", "precision"},
                                               {"numgpus", "ranks"},
                                               {"nprocpernode", "ranks"},
                                               {"worldsize", "ranks"},
                                               {"np", "ranks"},
                                               {"n", "ranks"},
                                               {"saveinterval", "checkpointevery"},
                                               {"evalinterval", "evalevery"},
                                               {"warmupsteps", "warmup"}};
  const auto found = own.find(letters);
  return found == own.end() ? letters : found->second;
}

struct ForeignFlags {
  /// As letters_of() gives them.
  std::vector<std::string_view> names;
  std::string_view advice;
  /// They are about the program, which only `stretto run` is given.
  bool is_for_run = false;
};

// The flags of torchrun and torch.distributed.launch that Stretto spells or does otherwise. The
// nearest name would mislead: --master-port is not --port, nor is --node-rank --ranks.
std::optional<std::string> advice_for_torchrun(const std::string& letters, bool is_run) {
  const std::vector<ForeignFlags> flags{
      {{"masterport"},
       "drop it, since a free port is chosen; to fix the MASTER_PORT that ranks get, pass -x "
       "MASTER_PORT=N"},
      {{"masteraddr"},
       "drop it, since MASTER_ADDR is set to the first host of --hosts or --hostfile"},
      {{"nprocpernode", "nproc"},
       "did you mean --ranks? That counts the ranks of all hosts; give each host's as in --hosts "
       "a:8,b:8"},
      {{"nnodes"},
       "name the hosts with --hosts or --hostfile, and start stretto once; for MIN:MAX, add "
       "--min-ranks and --max-restarts"},
      {{"noderank"},
       "drop it, and start stretto once: it starts the ranks on all of --hosts or --hostfile"},
      {{"rdzvbackend", "rdzvendpoint", "rdzvid", "rdzvconf", "standalone"},
       "drop it, since the launcher is the rendezvous; name other hosts with --hosts or "
       "--hostfile"},
      {{"localaddr"}, "name the hosts by their addresses in --hosts or --hostfile"},
      {{"monitorinterval"}, "drop it, since a rank's exit is noticed at once"},
      {{"numabinding"}, "did you mean --bind-numa? It takes no value"},
      {{"eventloghandler"}, "--events FILE records failures and restarts"},
      {{"redirects", "tee", "logsspecs", "localranksfilter", "duplicatestdoutfilters",
        "duplicatestderrfilters", "loglineprefixtemplate"},
       "every rank's output is shown after its number, and --log-dir DIR also writes it to a file "
       "for each rank"},
      {{"startmethod", "role", "signalstohandle", "shutdowntimeout", "virtuallocalrank",
        "printcompletion", "useenv"},
       "drop it, since Stretto has no such setting"},
      {{"localrank"}, "drop it, since a rank reads LOCAL_RANK"},
      {{"r", "t"}, "--log-dir DIR writes each rank's output to a file, and shows it too", true},
      {{"m", "module"}, "give the whole command, as in stretto run -- python -m MODULE", true},
      {{"nopython", "runpath"},
       "drop it, and give the whole command, as in stretto run -- python train.py",
       true}};
  for (const auto& [names, advice, is_for_run] : flags) {
    if (std::ranges::count(names, letters) > 0 && (is_run || !is_for_run))
      return std::string(advice);
  }
  return std::nullopt;
}

/// The edit distance: how many letters are added, dropped, changed, or swapped with the next.
std::size_t edits_between(std::string_view from, std::string_view to) {
  std::vector edits(from.size() + 1, std::vector<std::size_t>(to.size() + 1));
  for (std::size_t i = 0; i <= from.size(); ++i) {
    for (std::size_t j = 0; j <= to.size(); ++j) {
      std::size_t& least = edits[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      least = std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1,
                        edits[i - 1][j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        least = std::min(least, edits[i - 2][j - 2] + 1);
      }
    }
  }
  return edits.back().back();
}

}  // namespace

std::string suggestion(std::string_view typed, const std::vector<std::string>& names,
                       std::string_view otherwise) {
  const auto has = [&](std::string_view letters) {
    return std::ranges::count(names, letters, letters_of) > 0;
  };
  if (has("rsh") && !has(letters_of(typed))) {
    if (const auto advice = advice_for_torchrun(letters_of(typed), has("localrank")))
      return *advice;
  }
  const std::string wanted = canonical_name(letters_of(typed));
  const std::string* nearest = nullptr;
  std::size_t fewest = 0;
  for (const std::string& name : names) {
    const std::string letters = letters_of(name);
    const std::size_t edits = edits_between(wanted, letters);
    const std::size_t shorter = std::min(wanted.size(), letters.size());
    const bool is_part = shorter >= 3 && (wanted.find(letters) != wanted.npos ||
                                          letters.find(wanted) != letters.npos);
    const bool is_near = is_part || edits <= (shorter + 1) / 3;
    if (!is_near || (nearest != nullptr && edits >= fewest)) continue;
    nearest = &name;
    fewest = edits;
  }
  return nearest != nullptr ? fmt::format("did you mean {}?", *nearest) : std::string(otherwise);
}

void refuse_argument(const CLI::App& command, const std::string& argument) {
  const bool is_top = command.get_parent() == nullptr;
  const std::string see =
      fmt::format("see stretto {}--help", is_top ? "" : command.get_name() + " ");
  const bool is_flag = argument.starts_with('-');
  if (!is_flag && !is_top) {
    throw UsageError(fmt::format("no flag takes the argument {:?}; {}", argument, see));
  }
  std::vector<std::string> names;
  for (const CLI::App* each : command.get_subcommands({})) {
    if (!each->get_group().empty()) names.push_back(each->get_name());
  }
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  const std::string typed = argument.substr(0, argument.find('='));
  throw UsageError(fmt::format("unknown {} {:?}; {}", is_flag ? "flag" : "command", typed,
                               suggestion(typed, names, see)));
}

}  // namespace stretto::detail::inline apps

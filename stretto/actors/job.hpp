// What to run and where: the plan that a coordinator carries out. It is plain data.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "stretto/runtime/types.hpp"

namespace stretto::detail {

/// It keeps an agent within the usual limit of 1,024 open files.
constexpr int max_ranks_per_host = 256;

/// A program with its arguments, and the variables to add to those that it inherits.
struct Command {
  std::vector<std::string> arguments;
  std::map<std::string, std::string> variables;
};

struct Host {
  std::string name;
  int ranks = 1;
};

struct Job {
  Command command;
  /// Ranks fill them in order.
  std::vector<Host> hosts;
  /// Compute threads per rank. 0 divides each host's cores among its ranks.
  int threads = 0;
  Duration heartbeat_timeout = std::chrono::seconds(10);
  Duration stall_timeout = std::chrono::minutes(10);
  /// Where each rank's output is kept too. Empty keeps none.
  std::filesystem::path log_folder;
  /// The program is Stretto's own. Rank 0's output then passes through untagged and at once, and
  /// a failed job has status 1 or 2, however its rank ended.
  bool built_in = false;
};

}  // namespace stretto::detail

// --config: a command's flags, from TOML files. A key is a flag's name and is read by that flag, so
// every flag has its key without being listed anywhere.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace stretto::detail::inline apps {

class Configs {
 public:
  explicit Configs(CLI::App& command) : command_(command) {}

  /// Reads a file. The flags, and all files that were read before, take precedence over it.
  void apply(const std::string& path, const std::set<std::string>& skipped_keys = {});
  /// Whether a flag or a file has given it.
  bool is_given(const std::string& flag) const;
  static std::optional<std::int64_t> number_in(const std::string& path, const std::string& key);

 private:
  CLI::App& command_;
  std::set<CLI::Option*> settled_;
};

/// Flags win over files, and a later file over an earlier. The keys of `train` that `command` lacks
/// are passed over, so that one file serves every command.
std::shared_ptr<Configs> add_config_flag(CLI::App& command);

}  // namespace stretto::detail::inline apps

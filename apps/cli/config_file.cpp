#include "apps/cli/config_file.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include <CLI/CLI.hpp>
#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include "apps/cli/nearest.hpp"
#include "apps/settings/settings_file.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/runtime/support/text.hpp"
#include "stretto/training/formats/files.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr std::size_t max_config_bytes = 1 << 18;
/// toml++ frees nested tables by recursion, and sets no limit to those of a dotted key.
constexpr std::ptrdiff_t max_dots = 10'000;

// It may be a pipe, as `--config <(...)` makes it.
toml::table read_toml(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.number() < 0) refuse(path, "cannot be read as a config: " + last_system_error());
  if (std::filesystem::is_directory(path)) refuse(path, "is a folder, not a config");
  const std::string bytes = read_up_to(file.number(), max_config_bytes + 1);
  if (bytes.size() > max_config_bytes || std::ranges::count(bytes, '.') > max_dots) {
    refuse(path, "is too large to be a config");
  }
  const std::string_view text = utf8_text(bytes, shown(path));
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    auto rest = std::views::split(text, '\n') | std::views::drop(error.source().begin.line - 1);
    std::string line = rest.empty() ? "" : std::string(rest.front().begin(), rest.front().end());
    if (line.ends_with('\r')) line.pop_back();
    throw UsageError(fmt::format("{}:{}: {:?} is not TOML, as in model = \"gpt2\": {}", shown(path),
                                 error.source().begin.line, line.substr(0, 100),
                                 shown(error.description())));
  }
}

std::string key_of(const CLI::Option& option) {
  std::string key = option.get_single_name();
  std::ranges::replace(key, '-', '_');
  return key;
}

bool has_key(const CLI::Option* option) {
  return key_of(*option) != "help" && key_of(*option) != "config";
}

CLI::Option* option_for(CLI::App& command, std::string key) {
  std::ranges::replace(key, '-', '_');
  for (CLI::Option* option : command.get_options()) {
    if (has_key(option) && key_of(*option) == key) return option;
  }
  return nullptr;
}

/// Returns the value as it would be typed after the flag.
std::string text_of(const toml::node& value) {
  if (const auto* text = value.as_string()) {
    if (text->get().find('\0') != std::string::npos) throw UsageError("its text holds a NUL");
    return text->get();
  }
  if (const auto* whole = value.as_integer()) return fmt::to_string(whole->get());
  if (const auto* number = value.as_floating_point()) return fmt::to_string(number->get());
  throw UsageError("it takes a number, or text in quotes");
}

void give(CLI::Option& option, const toml::node& value) {
  std::vector<std::string> texts;
  if (option.get_expected_min() == 0) {
    if (!value.is_boolean()) throw UsageError("it takes true or false, without quotes");
    if (value.as_boolean()->get()) texts = {"true"};
  } else if (const toml::array* list = value.as_array()) {
    for (const toml::node& element : *list) texts.push_back(text_of(element));
    if (option.get_items_expected_max() == 1) texts = {fmt::to_string(fmt::join(texts, ","))};
  } else {
    texts = {text_of(value)};
  }
  if (texts.empty()) return;
  option.add_result(texts);
  option.run_callback();
}

class ConfigFile {
 public:
  /// `settled` has the flags that the command line or a file of higher precedence has given. This
  /// file's flags are added to it.
  ConfigFile(CLI::App& command, const std::string& path, std::set<CLI::Option*>& settled,
             const std::set<std::string>& skipped_keys)
      : command_(command), path_(path), settled_(settled), skipped_keys_(skipped_keys) {}

  void apply() {
    apply(read_toml(path_));
    settled_.merge(given_);
  }

 private:
  // A TOML table is only a heading: its keys count as if they stood at the top level.
  void apply(const toml::table& table) {
    for (const auto& [key, value] : table) {
      if (const toml::table* inner = value.as_table()) {
        apply(*inner);
        continue;
      }
      try {
        apply(std::string(key.str()), value);
      } catch (const std::runtime_error& error) {
        throw UsageError(fmt::format("{}:{}: {}: {}", shown(path_), key.source().begin.line,
                                     shown(key.str()), error.what()));
      }
    }
  }

  void apply(const std::string& key, const toml::node& value) {
    if (skipped_keys_.contains(key)) return;
    CLI::Option* option = option_for(command_, key);
    if (option == nullptr) {
      if (option_for(*command_.get_parent()->get_subcommand("train"), key) != nullptr) return;
      std::vector<std::string> keys;
      for (const CLI::Option* each : command_.get_options()) {
        if (has_key(each)) keys.push_back(key_of(*each));
      }
      const std::string see = fmt::format("see stretto {} --help", command_.get_name());
      throw UsageError("unknown key; " + suggestion(key, keys, see));
    }
    if (!given_.insert(option).second) throw UsageError("it is given twice");
    const auto is_settled = [&](CLI::Option* each) { return settled_.contains(each); };
    if (is_settled(option) || std::ranges::any_of(option->get_excludes(), is_settled)) return;
    if (key == "out") check_not_moved(path_, text_of(value));
    give(*option, value);
  }

  CLI::App& command_;
  const std::string& path_;
  std::set<CLI::Option*>& settled_;
  const std::set<std::string>& skipped_keys_;
  std::set<CLI::Option*> given_;
};

}  // namespace

void Configs::apply(const std::string& path, const std::set<std::string>& skipped_keys) {
  for (CLI::Option* option : command_.get_options()) {
    if (option->count() > 0) settled_.insert(option);
  }
  ConfigFile(command_, path, settled_, skipped_keys).apply();
}

bool Configs::is_given(const std::string& flag) const {
  CLI::Option* option = command_.get_option(flag);
  return option->count() > 0 || settled_.contains(option);
}

std::optional<std::int64_t> Configs::number_in(const std::string& path, const std::string& key) {
  return read_toml(path)[key].value<std::int64_t>();
}

std::shared_ptr<Configs> add_config_flag(CLI::App& command) {
  auto configs = std::make_shared<Configs>(command);
  const auto read = [configs](const std::vector<std::string>& paths) {
    for (const std::string& path : std::views::reverse(paths)) configs->apply(path);
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--config", read, "Read flags from a TOML file, with lines such as ranks = 8; flags win")
      ->type_name("FILE")
      ->allow_extra_args(false)
      ->callback_priority(CLI::CallbackPriority::PreRequirementsCheck);
  return configs;
}

}  // namespace stretto::detail::inline apps

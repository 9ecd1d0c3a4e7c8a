#include "stretto/launch/hosts/host_command.hpp"

#include <optional>

#include <fmt/format.h>

#include "stretto/launch/hosts/slurm.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline launch {
namespace {

// Quotes the words in a form that sh, csh and fish all read alike.
std::string for_a_shell(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) {
    line += line.empty() ? "'" : " '";
    for (const char letter : word) {
      const bool is_special = letter == '\'' || letter == '\\' || letter == '!';
      line += is_special ? fmt::format("'\\{}'", letter) : std::string(1, letter);
    }
    line += '\'';
  }
  return line;
}

}  // namespace

std::vector<std::string> split_words(std::string_view text, std::string_view origin) {
  std::vector<std::string> words;
  bool in_word = false;
  std::optional<char> quote;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (!quote && (letter == ' ' || letter == '\t' || letter == '\n')) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    const std::string_view next = text.substr(at + 1, 1);
    const bool escapes = quote ? quote == '"' && (next == "\"" || next == "\\") : !next.empty();
    if (letter == quote) {
      quote.reset();
    } else if (!quote && (letter == '\'' || letter == '"')) {
      quote = letter;
    } else {
      words.back() += letter == '\\' && escapes ? text[++at] : letter;
    }
  }
  if (quote) throw UsageError(fmt::format("{} {:?}: a quote is not closed", origin, text));
  if (words.empty()) throw UsageError(fmt::format("{} names no command", origin));
  return words;
}

std::vector<std::string> command_on(const Host& host, const LaunchOptions& launch_options,
                                    const std::vector<std::string>& words) {
  std::vector<std::string> there = launch_options.prefix;
  there.insert(there.end(), words.begin(), words.end());
  if (host.access == Access::direct) return there;
  if (host.access == Access::srun) {
    std::vector<std::string> here = srun_words(host);
    here.insert(here.end(), there.begin(), there.end());
    return here;
  }
  std::vector<std::string> here = launch_options.remote_shell;
  if (host.port != 0) here.insert(here.end(), {"-p", std::to_string(host.port)});
  here.push_back(host.user.empty() ? host.name : host.user + "@" + host.name);
  here.push_back(for_a_shell(there));
  return here;
}

}  // namespace stretto::detail::inline launch

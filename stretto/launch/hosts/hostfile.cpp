#include "stretto/launch/hosts/hostfile.hpp"

#include <algorithm>
#include <locale>
#include <map>
#include <optional>
#include <set>

#include <boost/algorithm/string/case_conv.hpp>
#include <fmt/format.h>

#include "stretto/launch/hosts/host_names.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/support/text.hpp"

namespace stretto::detail::inline launch {
namespace {

constexpr std::size_t npos = std::string_view::npos;
constexpr std::size_t max_shown_bytes = 100;
constexpr std::size_t max_user_bytes = 255;

std::string excerpt(std::string_view text) {
  return fmt::format("{:?}{}", text.substr(0, max_shown_bytes),
                     text.size() > max_shown_bytes ? "..." : "");
}

// Leaves one space between words, and none beside "=" or ",".
std::string squeeze(std::string_view line) {
  const auto binds = [](char letter) { return letter == '=' || letter == ','; };
  std::string squeezed;
  bool gap = false;
  for (const char letter : line) {
    if (letter == ' ' || letter == '\t') {
      gap = !squeezed.empty();
      continue;
    }
    if (std::exchange(gap, false) && !binds(letter) && !binds(squeezed.back())) squeezed += ' ';
    squeezed += letter;
  }
  return squeezed;
}

// The rule is strict because ssh may put the name in a ProxyCommand, which a shell reads.
std::string parse_user(std::string_view text) {
  const auto is_odd = [](char letter) {
    return letter <= ' ' || letter > '~' || std::string_view("'`\"$;&<>|(){}").find(letter) != npos;
  };
  if (text.empty() || text.size() > max_user_bytes || text.starts_with('-') ||
      std::ranges::any_of(text, is_odd)) {
    throw UsageError(excerpt(text) + " cannot be a user's name");
  }
  return std::string(text);
}

template <class T>
void set_once(std::optional<T>& setting, T value, std::string_view what) {
  if (setting) throw UsageError(fmt::format("{} is given twice", what));
  setting = std::move(value);
}

// What a line says of its hosts.
struct Settings {
  void set_slots(std::string_view text) {
    set_once(slots, parse_number(text, 1, max_ranks_per_host, "the number of slots"), "slots");
  }

  void read(std::string_view word) {
    const std::string_view typed = word.substr(0, word.find('='));
    const std::string key = boost::to_lower_copy(std::string(typed), std::locale::classic());
    if (typed == word) {
      throw UsageError(excerpt(word) + " is not KEY=VALUE; write HOST slots=N, a host to a line");
    }
    const std::string_view value = word.substr(key.size() + 1);
    if (key == "slots" || key == "cpu" || key == "count") {
      set_slots(value);
    } else if (key == "max_slots" || key == "max-slots") {
      set_once(max_slots, parse_number(value, 0, max_ranks, key), key);
    } else if (key == "port") {
      set_once(port, parse_number(value, 1, UINT16_MAX, key), key);
    } else if (key == "user" || key == "username") {
      set_once(user, parse_user(value), "the user");
    } else {
      throw UsageError(fmt::format("unknown key {}; {}", excerpt(typed),
                                   key.starts_with('s')
                                       ? "did you mean \"slots\"?"
                                       : "the keys are slots, max_slots, port and user"));
    }
  }

  // To Open MPI, max_slots=0 means no limit.
  int count() const {
    const int most = max_slots.value_or(0);
    if (most > 0 && slots > most) throw UsageError("slots is greater than max_slots");
    return slots.value_or(std::max(most, 1));
  }

  std::optional<int> slots;
  std::optional<int> max_slots;
  std::optional<int> port;
  std::optional<std::string> user;
};

// Each mention of a host adds at least one slot, so max_ranks also bounds the time to parse.
class HostList {
 public:
  void read(std::string_view line) {
    const std::string squeezed = squeeze(line);
    if (squeezed.empty()) return;
    const std::vector<std::string_view> words = split_list(squeezed, ' ');
    Settings settings;
    for (std::size_t word = 1; word < words.size(); ++word) settings.read(words[word]);
    for (const std::string_view mention : split_list(words.front(), ',')) add(mention, settings);
  }

  std::vector<Host> finish(std::string_view origin) {
    if (hosts_.empty()) throw UsageError(fmt::format("{} names no host", origin));
    return std::move(hosts_);
  }

 private:
  void add(std::string_view mention, Settings settings) {
    const bool is_total = settings.slots.has_value();
    if (const std::size_t at = mention.rfind('@'); at != npos) {
      set_once(settings.user, parse_user(mention.substr(0, at)), "the user");
      mention.remove_prefix(at + 1);
    }
    const auto [pattern, suffix] = split_suffix(mention);
    if (!suffix.empty()) settings.set_slots(suffix.substr(1));
    for (const std::string& name : expand_names(pattern)) {
      // DeepSpeed and Open MPI refuse this too, since it usually means that a name is mistyped.
      if (is_total && !totalled_.insert(name).second) {
        throw UsageError(fmt::format("the slots of {} have been given already", name));
      }
      merge(find_or_add(name), settings);
    }
  }

  Host& find_or_add(const std::string& name) {
    const auto [place, is_new] = places_.try_emplace(name, hosts_.size());
    if (is_new) hosts_.push_back({.name = name, .ranks = 0});
    if (hosts_.size() > max_hosts) {
      throw UsageError(fmt::format("more than {} hosts, which is the limit", max_hosts));
    }
    return hosts_[place->second];
  }

  void merge(Host& host, const Settings& settings) {
    if ((settings.user && !host.user.empty() && settings.user != host.user) ||
        (settings.port && host.port != 0 && settings.port != host.port)) {
      throw UsageError(fmt::format("{} has had another user or port before", host.name));
    }
    host.user = settings.user.value_or(host.user);
    host.port = settings.port.value_or(host.port);
    host.ranks += settings.count();
    slots_ += settings.count();
    if (host.ranks > max_ranks_per_host) {
      throw UsageError(fmt::format("more than {} slots on {}, which is the limit",
                                   max_ranks_per_host, host.name));
    }
    if (slots_ > max_ranks) {
      throw UsageError(fmt::format("more than {} slots in all, which is the limit", max_ranks));
    }
  }

  std::vector<Host> hosts_;
  std::map<std::string, std::size_t> places_;
  std::set<std::string> totalled_;
  int slots_ = 0;
};

}  // namespace

std::vector<Host> parse_hostfile(std::string_view text, std::string_view origin) {
  if (text.size() > max_hostfile_bytes) {
    throw UsageError(
        fmt::format("{} is over {} MiB, which is the limit", origin, max_hostfile_bytes >> 20));
  }
  text = utf8_text(text, origin);

  HostList list;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    if (text.starts_with('\r')) text.remove_prefix(1);
    if (text.starts_with('\n')) text.remove_prefix(1);
    try {
      list.read(line.substr(0, line.find('#')));
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}:{}: {}: {}", origin, number, excerpt(line), error.what()));
    }
  }
  return list.finish(origin);
}

std::vector<Host> parse_host_list(std::string_view text, std::string_view origin) {
  HostList list;
  try {
    list.read(text);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{} {}: {}", origin, excerpt(text), error.what()));
  }
  return list.finish(origin);
}

}  // namespace stretto::detail::inline launch

#include "stretto/actors/faults/parse.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <map>
#include <random>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/launch/hosts/host_names.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline actors {
namespace {

// In the order of FaultKind.
constexpr auto kind_names = std::to_array<std::string_view>(
    {"kill", "freeze", "throw", "slow", "nan", "lose-host", "cut-link", "fill-disk", "flip",
     "delay", "slow-link", "partition"});
// In the order of FaultPoint, from `forward` on.
constexpr auto point_names = std::to_array<std::string_view>(
    {"forward", "backward", "gather", "reduction", "checkpoint", "snapshot", "recovery"});
constexpr std::size_t max_spec_bytes = 512;
constexpr int max_step = 2'000'000'000;
constexpr double max_seconds = 1e6;

using Settings = std::map<std::string_view, std::string_view>;

FaultKind kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kind_names, name);
  if (found == kind_names.end()) {
    throw UsageError(
        fmt::format("unknown fault {:?}; the faults are {}", name, fmt::join(kind_names, ", ")));
  }
  return static_cast<FaultKind>(found - kind_names.begin());
}

std::vector<std::string_view> keys_of(const Fault& fault) {
  using enum FaultKind;
  std::vector<std::string_view> keys{"rank", "host", "step"};
  if (fault.kind == flip) return {"rank", "host", "step", "steps"};
  if (fault.kind != nan) keys.emplace_back("in");
  if (fault.kind != nan && fault.kind != fill_disk) keys.insert(keys.end(), {"actor", "message"});
  if (fault.kind == slow || fault.kind == delay || fault.kind == slow_link)
    keys.emplace_back("seconds");
  if (fault.kind == slow) keys.emplace_back("steps");
  if (fault.impairs_links()) keys.emplace_back("peer");
  return keys;
}

Settings read_settings(std::string_view text, const std::vector<std::string_view>& keys) {
  Settings settings;
  if (text.empty()) return settings;
  for (const std::string_view piece : split_list(text, ',')) {
    const std::size_t equals = piece.find('=');
    if (equals == std::string_view::npos) {
      throw UsageError(fmt::format("{:?} is not KEY=VALUE", piece));
    }
    const std::string_view key = piece.substr(0, equals);
    if (std::ranges::count(keys, key) == 0) {
      throw UsageError(
          fmt::format("unknown key {:?}; this fault takes {}", key, fmt::join(keys, ", ")));
    }
    if (!settings.emplace(key, piece.substr(equals + 1)).second) {
      throw UsageError(fmt::format("{} is given twice", key));
    }
  }
  return settings;
}

Duration read_seconds(std::string_view text) {
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (end == text.data() + text.size() && seconds > 0 && seconds <= max_seconds) {
    return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
  }
  throw UsageError(
      fmt::format("{:?} is not a number of seconds above 0, up to {}", text, max_seconds));
}

FaultPoint point_named(std::string_view name) {
  const auto* found = std::ranges::find(point_names, name);
  if (found == point_names.end()) {
    throw UsageError(fmt::format("in={:?}: write one of {}", name, fmt::join(point_names, ", ")));
  }
  return static_cast<FaultPoint>(1 + (found - point_names.begin()));
}

class FaultReader {
 public:
  FaultReader(const std::vector<Host>& hosts, std::uint64_t seed)
      : hosts_(hosts), seed_(seed), random_(seed) {}

  Fault read(std::string_view spec) {
    if (spec.size() > max_spec_bytes) {
      throw UsageError(fmt::format("it is over {} bytes long", max_spec_bytes));
    }
    const std::string_view name = spec.substr(0, spec.find(':'));
    fault_ = {.spec = std::string(spec), .kind = kind_named(name)};
    settings_ = read_settings(spec.substr(std::min(name.size() + 1, spec.size())), keys_of(fault_));
    read_targets();
    has("actor") ? read_message() : read_step();
    if (has("seconds")) fault_.delay = read_seconds(settings_.at("seconds"));
    if (has("steps")) {
      if (fault_.point != FaultPoint::step) throw UsageError("only a whole step takes steps=N");
      fault_.steps = number("steps", 1, max_step, "the number of steps");
    }
    if (fault_.kind == FaultKind::flip)
      fault_.point = fault_.steps > 1 ? FaultPoint::pass : FaultPoint::compared_pass;
    return fault_;
  }

 private:
  bool has(std::string_view key) const { return settings_.contains(key); }

  /// Reads "3", or draws from "2..9".
  int number(std::string_view key, int least, int most, const char* what) {
    const std::string_view text = settings_.at(key);
    const std::size_t dots = text.find("..");
    const int first = parse_number(text.substr(0, dots), least, most, what);
    if (dots == std::string_view::npos) return first;
    const int last = parse_number(text.substr(dots + 2), first, most, what);
    fault_.seed = seed_;
    return first + static_cast<int>(random_() % (static_cast<std::uint64_t>(last - first) + 1));
  }

  FaultTarget target(std::string_view key, bool is_rank) {
    if (is_rank) return {.rank = number(key, 0, count_ranks(hosts_) - 1, "the rank")};
    const std::string host(settings_.at(key));
    if (std::ranges::count(hosts_, host, &Host::name) == 0) {
      throw UsageError(fmt::format("the job has no host {:?}; --dry-run lists them", host));
    }
    return {.host = host};
  }

  void read_targets() {
    if (has("rank") == has("host")) throw UsageError("give either rank=N or host=NAME");
    fault_.target = target(has("rank") ? "rank" : "host", has("rank"));
    if (!has("peer")) return;
    const FaultTarget& peer = fault_.peer.emplace(target("peer", has("rank")));
    if (std::tie(peer.rank, peer.host) == std::tie(fault_.target.rank, fault_.target.host)) {
      throw UsageError("the peer is the other end of a link, and must differ");
    }
  }

  void read_message() {
    if (has("step") || has("in")) throw UsageError("with actor=NAME, say when by message=N");
    fault_.point = FaultPoint::message;
    fault_.actor = settings_.at("actor");
    if (has("message")) fault_.step = number("message", 1, max_step, "the message");
    // What is delayed is then that message.
    if (fault_.kind == FaultKind::delay && !fault_.peer) fault_.kind = FaultKind::slow;
  }

  void read_step() {
    if (has("message")) throw UsageError("message=N needs actor=NAME");
    if (fault_.kind == FaultKind::fill_disk) fault_.point = FaultPoint::checkpoint;
    if (has("in")) fault_.point = point_named(settings_.at("in"));
    if (fault_.kind == FaultKind::fill_disk && fault_.point != FaultPoint::checkpoint) {
      throw UsageError("only a checkpoint is written to disk");
    }
    if (fault_.point == FaultPoint::recovery) {
      if (has("step")) throw UsageError("a fault inside a recovery takes no step=N");
      return;
    }
    if (!has("step")) throw UsageError("give step=N, or actor=NAME");
    fault_.step = number("step", 1, max_step, "the step");
  }

  const std::vector<Host>& hosts_;
  std::uint64_t seed_;
  std::mt19937_64 random_;
  Fault fault_;
  Settings settings_;
};

}  // namespace

std::vector<Fault> parse_faults(const std::vector<std::string>& specs,
                                const std::vector<Host>& hosts, std::uint64_t seed) {
  if (specs.size() > max_faults) {
    throw UsageError(fmt::format("a job takes up to {} of --fault", max_faults));
  }
  FaultReader reader(hosts, seed);
  std::vector<Fault> faults;
  for (const std::string& spec : specs) {
    try {
      faults.push_back(reader.read(spec));
    } catch (const UsageError& error) {
      throw UsageError(
          fmt::format("--fault {:?}: {}", spec.substr(0, max_spec_bytes), error.what()));
    }
  }
  return faults;
}

std::optional<std::uint64_t> given_seed() {
  const char* value = std::getenv(seed_variable);
  const std::string_view text = value != nullptr ? value : "";
  if (text.empty()) return std::nullopt;
  std::uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw UsageError(fmt::format("{} is {:?}, and must be a whole number", seed_variable, text));
  }
  return seed;
}

}  // namespace stretto::detail::inline actors

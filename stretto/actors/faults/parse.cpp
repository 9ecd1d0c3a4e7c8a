#include "stretto/actors/faults/parse.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "stretto/actors/rank_map.hpp"
#include "stretto/launch/hosts/host_names.hpp"
#include "stretto/runtime/error.hpp"

namespace stretto::detail::inline actors {
namespace {

// In the order of FaultKind.
constexpr std::array<std::string_view, 8> kind_names{"kill", "freeze",    "throw",    "slow",
                                                     "nan",  "lose-host", "cut-link", "fill-disk"};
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

std::vector<std::string_view> keys_of(FaultKind kind) {
  switch (kind) {
    case FaultKind::slow:
      return {"rank", "host", "step", "in", "seconds", "steps"};
    case FaultKind::nan:
      return {"rank", "host", "step"};
    default:
      return {"rank", "host", "step", "in"};
  }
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

FaultPoint read_save(std::string_view text) {
  if (text == "checkpoint") return FaultPoint::checkpoint;
  if (text == "snapshot") return FaultPoint::snapshot;
  throw UsageError(fmt::format("in={:?}: write in=checkpoint or in=snapshot", text));
}

void read_target(Fault& fault, const Settings& settings, const std::vector<Host>& hosts) {
  if (settings.contains("rank") == settings.contains("host")) {
    throw UsageError("give either rank=N or host=NAME");
  }
  if (settings.contains("rank")) {
    fault.rank = parse_number(settings.at("rank"), 0, RankMap(hosts).size() - 1, "the rank");
    return;
  }
  fault.host = settings.at("host");
  if (std::ranges::count(hosts, fault.host, &Host::name) == 0) {
    throw UsageError(fmt::format("the job has no host {:?}; --dry-run lists them", fault.host));
  }
}

Fault parse_fault(std::string_view spec, const std::vector<Host>& hosts) {
  if (spec.size() > max_spec_bytes) {
    throw UsageError(fmt::format("it is over {} bytes long", max_spec_bytes));
  }
  const std::string_view name = spec.substr(0, spec.find(':'));
  Fault fault{.spec = std::string(spec), .kind = kind_named(name)};
  const Settings settings =
      read_settings(spec.substr(std::min(name.size() + 1, spec.size())), keys_of(fault.kind));
  read_target(fault, settings, hosts);

  if (fault.kind == FaultKind::fill_disk) fault.point = FaultPoint::checkpoint;
  if (settings.contains("in")) fault.point = read_save(settings.at("in"));
  if (fault.kind == FaultKind::fill_disk && fault.point != FaultPoint::checkpoint) {
    throw UsageError("only a checkpoint is written to disk");
  }
  if (!settings.contains("step")) throw UsageError("give step=N");
  fault.step = parse_number(settings.at("step"), 1, max_step, "the step");
  if (settings.contains("seconds")) fault.delay = read_seconds(settings.at("seconds"));
  if (settings.contains("steps")) {
    if (fault.point != FaultPoint::step) throw UsageError("a fault inside a save takes no steps=N");
    fault.steps = parse_number(settings.at("steps"), 1, max_step, "the number of steps");
  }
  return fault;
}

}  // namespace

std::vector<Fault> parse_faults(const std::vector<std::string>& specs,
                                const std::vector<Host>& hosts) {
  if (specs.size() > max_faults) {
    throw UsageError(fmt::format("a job takes up to {} of --fault", max_faults));
  }
  std::vector<Fault> faults;
  for (const std::string& spec : specs) {
    try {
      faults.push_back(parse_fault(spec, hosts));
    } catch (const UsageError& error) {
      throw UsageError(
          fmt::format("--fault {:?}: {}", spec.substr(0, max_spec_bytes), error.what()));
    }
  }
  return faults;
}

}  // namespace stretto::detail::inline actors

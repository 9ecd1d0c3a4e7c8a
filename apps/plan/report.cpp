#include "apps/plan/report.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <boost/pfr/core.hpp>
#include <boost/pfr/core_name.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "apps/plan/chart.hpp"
#include "apps/settings/settings.hpp"
#include "stretto/runtime/support/json_text.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr int json_version = 1;

std::string named_amount(std::string_view name, double bytes) {
  if (bytes < 0) return fmt::format("less {} {}", amount(-bytes), name);
  return bytes > 0 ? fmt::format("{} {}", name, amount(bytes)) : "";
}

/// The name and amount of each field that is not 0, with commas between.
template <class Parts>
std::string list_fields(const Parts& parts) {
  std::vector<std::string> items;
  boost::pfr::for_each_field(parts, [&](double bytes, std::size_t index) {
    items.push_back(named_amount(boost::pfr::names_as_array<Parts>().at(index), bytes));
  });
  std::erase(items, "");
  return fmt::to_string(fmt::join(items, ", "));
}

Json whole_bytes(double bytes) { return bytes < 0x1p63 ? Json(std::llrint(bytes)) : Json(bytes); }

template <class Parts>
Json fields_json(const Parts& parts) {
  Json fields;
  boost::pfr::for_each_field(parts, [&](double bytes, std::size_t index) {
    fields[boost::pfr::names_as_array<Parts>().at(index)] = whole_bytes(bytes);
  });
  return fields;
}

std::string heading(const PlanRequest& request) {
  const Hardware& cluster = request.cluster;
  std::string text = fmt::format(
      "{} parameters in {} on {} rank{}, with {}\n",
      fmt::group_digits(request.model.parameter_count()), word_for(request.precision),
      fmt::group_digits(cluster.ranks), cluster.ranks == 1 ? "" : "s",
      cluster.memory_bytes ? amount(*cluster.memory_bytes) + " each" : "no --memory to fit in");
  if (request.has_shapes()) {
    text += fmt::format("Times assume {}, {} to a host: {}, {} within a host and {} between\n",
                        cluster.has_gpus ? "GPUs" : "CPU ranks", cluster.ranks_per_host,
                        amount(cluster.speeds.flops, "FLOP/s"),
                        amount(cluster.speeds.host_bytes, "B/s"),
                        amount(cluster.speeds.network_bytes, "B/s"));
  } else {
    text += "Only weights, gradients and optimizer state count: --model adds the rest\n";
  }
  if (request.gradient_bytes != PlanRequest().gradient_bytes) {
    text += "Gradients count 2 bytes here, but Stretto itself keeps and sums them in fp32\n";
  }
  return text;
}

std::string table(const PlanRequest& request, const std::vector<Estimate>& estimates,
                  std::size_t rows) {
  constexpr std::string_view row = "{:>9} {:>4} {:>9} {:>6} {:>9}  {}\n";
  std::string text = fmt::format(row, "memory", "fits", "sent", "bubble", "step", "flags");
  for (const Estimate& each : estimates | std::views::take(rows)) {
    text +=
        fmt::format(row, amount(each.memory.peak_bytes), each.fits ? "yes" : "no",
                    amount(each.traffic.sent.total()), fmt::format("{:.0f}%", 100 * each.bubble),
                    request.has_shapes() ? fmt::format("{:.3g} s", each.traffic.step_seconds) : "-",
                    flags_of(each.candidate, request));
  }
  if (estimates.size() > rows) {
    text += fmt::format("and {} more: see --top\n", estimates.size() - rows);
  }
  return text;
}

std::string summary(const PlanRequest& request, const Estimate& first) {
  std::string text =
      fmt::format("{}: {}\nA rank holds: {}\n", first.fits ? "Best" : "Nothing fits. The smallest",
                  flags_of(first.candidate, request), parts_text(first.memory.parts));
  if (first.memory.offloaded_bytes > 0) {
    text += fmt::format("It offloads to its host: {}\n", amount(first.memory.offloaded_bytes));
  }
  text += fmt::format("Its host keeps for it, if there is room: {}\n",
                      named_amount("snapshots", first.memory.snapshot_bytes));
  if (first.traffic.sent.total() > 0) {
    text += fmt::format("A rank sends in a step: {}\n", list_fields(first.traffic.sent));
  }
  return text;
}

Json layout_json(const PlanRequest& request, const Estimate& estimate) {
  const auto& [candidate, memory, traffic, bubble, fits] = estimate;
  const RunLayout& layout = candidate.layout;
  return {
      {"flags", flags_of(candidate, request)},
      {"fits", fits},
      {"data", layout.data_ranks()},
      {"pipeline", layout.pipeline.ranks},
      {"tensor", layout.tensor.ranks},
      {"schedule", layout.pipeline.ranks > 1 ? Json(word_for(layout.pipeline.schedule)) : Json()},
      {"sharding", word_for(candidate.sharding)},
      {"shard_group", candidate.shards()},
      {"sequence_parallel", layout.tensor.splits_sequence},
      {"recompute", candidate.recompute},
      {"micro_batch", candidate.micro_batch},
      {"peak_bytes", whole_bytes(memory.peak_bytes)},
      {"training_bytes", whole_bytes(memory.training_bytes)},
      {"snapshot_bytes", whole_bytes(memory.snapshot_bytes)},
      {"offloaded_bytes", whole_bytes(memory.offloaded_bytes)},
      {"memory_bytes", fields_json(memory.parts)},
      {"sent_bytes", fields_json(traffic.sent)},
      {"bubble", bubble},
      {"step_seconds", request.has_shapes() ? Json(traffic.step_seconds) : Json()}};
}

}  // namespace

std::string amount(double value, std::string_view unit) {
  constexpr std::array prefixes{"", "k", "M", "G", "T", "P"};
  std::size_t prefix = 0;
  for (; value >= 999.95 && prefix + 1 < prefixes.size(); ++prefix) value /= 1000;
  return value == 0 ? "0" : fmt::format("{:.1f} {}{}", value, prefixes[prefix], unit);
}

std::string parts_text(const MemoryParts& parts) { return list_fields(parts); }

std::string plan_text(const PlanRequest& request, const std::vector<Estimate>& estimates,
                      const ReportOptions& options) {
  const Estimate& first = estimates.front();
  std::string text = fmt::format("{}\n{}\n{}", heading(request),
                                 table(request, estimates, options.rows), summary(request, first));
  if (options.has_timeline) text += '\n' + chart_text(chart_of(request, first.candidate));
  return text;
}

std::string plan_json(const PlanRequest& request, const std::vector<Estimate>& estimates,
                      const ReportOptions& options) {
  const Estimate& first = estimates.front();
  Json layouts = Json::array();
  for (const Estimate& estimate : estimates) layouts.push_back(layout_json(request, estimate));
  return json_indented(
      {{"version", json_version},
       {"parameters", request.model.parameter_count()},
       {"ranks", request.cluster.ranks},
       {"best", first.fits ? Json(flags_of(first.candidate, request)) : Json()},
       {"layouts", std::move(layouts)},
       {"timeline",
        options.has_timeline ? chart_json(chart_of(request, first.candidate)) : Json()}});
}

}  // namespace stretto::detail::inline apps

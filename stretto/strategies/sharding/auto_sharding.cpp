#include "stretto/strategies/sharding/auto_sharding.hpp"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/tensors/communicator.hpp"
#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/memory/memory_use.hpp"

namespace stretto::detail::inline strategies {
namespace {

/// The shares of what is free that a rank takes unasked. A host also needs room for snapshots.
constexpr double share_of_free_gpu = 0.9;
constexpr double share_of_free_host = 0.5;
constexpr std::int64_t link_probe_bytes = 8 << 20;

void raise(double& most, double value) { most = std::max(most, value); }

/// Makes each the greatest among the data and tensor ranks of this stage.
void agree_on_most(const Mesh& mesh, const std::vector<double*>& values) {
  const at::Tensor all = at::empty({std::ssize(values)}, at::kDouble);
  auto* const numbers = all.mutable_data_ptr<double>();
  for (Index index = 0; index < values.size(); ++index) numbers[index] = *values[index];
  mesh.data.all_reduce(all, Reduction::max);
  mesh.tensor.all_reduce(all, Reduction::max);
  for (Index index = 0; index < values.size(); ++index) *values[index] = numbers[index];
}

double most_of(const World& ranks, double own) {
  const at::Tensor value = at::tensor(own, at::kDouble);
  ranks.all_reduce(value, Reduction::max);
  return value.item<double>();
}

Workload sizes_of(const EngineContext& context, const Weights& weights) {
  Workload units(context.table.units.size());
  const std::vector<GatherPlan> plans = weights.gather_plans();
  for (Index unit = 0; unit < units.size(); ++unit) {
    units[unit].weight_bytes = units[unit].shared_weight_bytes =
        static_cast<double>(plans[unit].bytes);
    for (const GatherPlan::Part& part : plans[unit].parts) {
      units[unit].gathered_bytes +=
          static_cast<double>((part.transfer.shard_group.size() - 1) * part.transfer.shard.bytes);
    }
  }
  for (const FlatParameter& flat : context.table.flats) {
    const DataGroups& groups = *flat.groups;
    if (!flat.trainable || !groups.shards_gradients || groups.sums_in_order) continue;
    const double peers = groups.shards() - 1;
    const auto each = static_cast<double>(c10::elementSize(flat.master_type));
    const double bytes = static_cast<double>(flat.count) * each;
    units[flat.unit].gradient_bytes += bytes;
    if (flat.unit != root_unit && groups.wire == Wire::fp32) {
      raise(units[flat.unit].shared_gradient_bytes, bytes);
    }
    units[flat.unit].reduced_bytes +=
        peers * static_cast<double>(flat.shard.count) * wire_bytes(groups.wire, each);
  }
  return units;
}

}  // namespace

AutoSharding::AutoSharding(const EngineContext& context, Weights& weights, Gradients& gradients,
                           bool units_communicate)
    : context_(context),
      weights_(weights),
      gradients_(gradients),
      budget_bytes_(static_cast<double>(context.options.memory_bytes)),
      seen_(context.table.units.size()),
      units_(sizes_of(context, weights)),
      choices_(units_.size()),
      known_peak_bytes_(peak_held_bytes(context.everyone)),
      has_kept_(units_.size()) {
  if (budget_bytes_ > 0) return;
  const World& world = context.everyone;
  const double share = world.device().is_cpu() ? share_of_free_host : share_of_free_gpu;
  const double room = -most_of(world, -share * share_of_free_bytes(world));
  budget_bytes_ = -most_of(world, -held_bytes(world)) + room;

  Residencies generous;
  for (const UnitCosts& unit : units_) {
    generous.push_back({unit.weight_bytes > 0, unit.gradient_bytes > 0});
  }
  double generous_bytes = extra_bytes(units_, generous).total();
  agree_on_most(context.mesh, {&generous_bytes});
  if (generous_bytes <= room / 4) apply(generous);
  trial_room_bytes_ = units_communicate ? std::numeric_limits<double>::infinity() : room / 4;
}

void AutoSharding::run(Index unit, const std::function<void(bool)>& forward) {
  bool recomputes = choices_[unit].recomputes;
  if (!chosen_for_) {
    double kept = 0;
    for (const Seen& each : seen_) kept += each.kept_bytes * each.open_calls;
    recomputes = kept >= trial_room_bytes_;
    context_.synchronize();
  }
  const TimePoint start = context_.now();
  const double before = live_tensor_bytes(context_.everyone);
  forward(recomputes);
  const double kept = live_tensor_bytes(context_.everyone) - before;

  Seen& seen = seen_[unit];
  raise(seen.kept_bytes, kept);
  if (recomputes || context_.options.recompute) raise(seen.least_kept_bytes, kept);
  if (!recomputes) has_kept_[unit] = true;
  raise(seen.most_open_calls, ++seen.open_calls);
  ++seen.calls_in_step;
  if (chosen_for_) return;
  context_.synchronize();
  const double seconds = to_seconds(context_.now() - start);
  if (seen.shortest_seconds == 0 || seconds < seen.shortest_seconds)
    seen.shortest_seconds = seconds;
}

void AutoSharding::run_again(Index unit, const std::function<void()>& forward) {
  if (context_.options.recompute) return forward();
  // PyTorch ends a second run by an exception, once it has all that backward needs.
  const auto measure = c10::make_scope_exit([&, before = live_tensor_bytes(context_.everyone)] {
    raise(seen_[unit].kept_bytes, live_tensor_bytes(context_.everyone) - before);
  });
  forward();
}

void AutoSharding::on_backward(Index unit) {
  Seen& seen = seen_[unit];
  if (seen.open_calls > 0) --seen.open_calls;
  sample();
}

void AutoSharding::sample() {
  if (!chosen_for_) raise(sampled_bytes_, held_bytes(context_.everyone));
}

void AutoSharding::take_measurements() {
  Residencies as_run = choices_;
  for (Index index = 0; index < units_.size(); ++index) {
    UnitCosts& unit = units_[index];
    Seen& seen = seen_[index];
    for (const Index flat : context_.table.units[index].flats) {
      raise(unit.passes, static_cast<double>(gradients_.timing(flat).passes));
    }
    // Only the calls of innermost units are seen.
    const bool is_seen = context_.table.units[index].is_innermost;
    const double passes = std::ranges::max(units_, {}, &UnitCosts::passes).passes;
    raise(unit.calls, is_seen ? seen.calls_in_step : passes);
    unit.forward_seconds = seen.shortest_seconds * unit.calls;
    raise(unit.activation_bytes, (seen.kept_bytes - seen.least_kept_bytes) * seen.most_open_calls);
    as_run[index].recomputes = !has_kept_[index];
    seen.open_calls = seen.calls_in_step = 0;
  }
  has_kept_.assign(has_kept_.size(), false);

  sample();
  double peak = std::exchange(sampled_bytes_, 0);
  const double ever = peak_held_bytes(context_.everyone);
  if (ever > std::exchange(known_peak_bytes_, ever)) raise(peak, ever);
  raise(base_bytes_, peak - extra_bytes(units_, as_run).total());
}

bool AutoSharding::is_outgrown() const {
  if (!chosen_for_) return true;
  const bool has_more_passes = !std::ranges::equal(units_, *chosen_for_, std::less_equal(),
                                                   &UnitCosts::passes, &UnitCosts::passes);
  const double extra = extra_bytes(units_, choices_).total();
  // The choice may use up its margin, but a choice that takes nothing cannot shrink.
  return has_more_passes || (extra > 0 && base_bytes_ + extra > budget_bytes_);
}

void AutoSharding::after_step(bool is_typical) {
  take_measurements();
  if (!is_typical || most_of(context_.everyone, is_outgrown() ? 1 : 0) == 0) return;
  agree();
  if (!chosen_for_ && context_.options.memory_bytes > 0) {
    const double base = most_of(context_.everyone, base_bytes_);
    if (room_within(budget_bytes_, base) < 0) {
      chosen_for_ = units_;
      apply(leanest(units_));
      throw OverBudget(
          fmt::format("no choice fits in {:.0f}MiB of memory: a rank needs {}, unless the job has "
                      "more ranks or "
                      "smaller microbatches",
                      budget_bytes_ / (1 << 20), least_budget(base)));
    }
  }
  choose();
}

void AutoSharding::agree() {
  std::vector<double*> values{&base_bytes_};
  for (UnitCosts& unit : units_) {
    boost::pfr::for_each_field(unit, [&](double& field) { values.push_back(&field); });
  }
  agree_on_most(context_.mesh, values);
}

void AutoSharding::choose() {
  const double room = room_within(budget_bytes_, base_bytes_);
  // If all fits, the speed of the link makes no difference.
  const bool has_room = extra_bytes(units_, fastest(units_)).total() <= room;
  const Residencies choices =
      choose_residencies(units_, room, has_room ? 1 : measure_link(),
                         std::exchange(is_bound_, false) ? choices_ : Residencies());
  const bool is_news = !std::exchange(chosen_for_, units_) || choices != choices_;
  if (choices != choices_) apply(choices);
  if (most_of(context_.everyone, is_news ? 1 : 0) > 0) report();
}

double AutoSharding::measure_link() const {
  const DataGroups& groups = context_.data_groups;
  if (groups.shards() == 1) return 1;
  const Communicator group(WorldAccess::rank_context(context_.everyone),
                           {groups.shard_group, Lane::gather}, {.label = "measuring the link"});
  const std::int64_t each = link_probe_bytes / groups.shards();
  const at::Tensor whole = at::zeros({each * groups.shards()}, context_.on_device(at::kByte));
  double seconds = 0;
  // The first only brings the ranks together, and lets the gathers under way end.
  for (int round = 0; round < 2; ++round) {
    const TimePoint start = context_.now();
    group.all_gather(whole, whole.narrow(0, groups.shard * each, each)).wait();
    context_.synchronize();
    seconds = to_seconds(context_.now() - start);
  }
  agree_on_most(context_.mesh, {&seconds});
  return static_cast<double>(each * (groups.shards() - 1)) / seconds;
}

void AutoSharding::apply(const Residencies& choices) {
  choices_ = choices;
  weights_.await_idle();
  context_.synchronize();
  if (!context_.rank_context.device().is_cpu()) at::accelerator::emptyCache();
  for (Index flat = 0; flat < context_.table.flats.size(); ++flat) {
    const bool defers = choices[context_.table.flats[flat].unit].defers_reduction;
    gradients_.set_timing(flat, {defers, gradients_.timing(flat).passes});
  }
  std::vector<bool> keeps;
  for (const Residency& choice : choices) keeps.push_back(choice.keeps_weights);
  context_.request_and_wait(ChangeResidency{std::move(keeps), gradients_.pool_sizes()});
}

void AutoSharding::adopt_timings(bool are_chosen) {
  Residencies choices = choices_;
  for (Index flat = 0; flat < context_.table.flats.size() && are_chosen; ++flat) {
    choices[context_.table.flats[flat].unit].defers_reduction = gradients_.timing(flat).defers;
  }
  is_bound_ = are_chosen;
  apply(choices);
}

void AutoSharding::report() const {
  constexpr double mebibyte = 1 << 20;
  const World& stages = context_.mesh.pipeline;
  const std::string own = fmt::format(
      "auto{}: {}; about {:.0f} of {:.0f} MiB, and {:.1f} MiB sent in a step",
      stages.size() > 1 ? fmt::format(", pipeline rank {}", stages.rank()) : "",
      describe(units_, choices_), (base_bytes_ + extra_bytes(units_, choices_).total()) / mebibyte,
      budget_bytes_ / mebibyte, sent_bytes(units_, choices_) / mebibyte);
  for (const std::string& line : gather_values(stages, own)) {
    if (context_.everyone.rank() != 0) continue;
    context_.options.report ? context_.options.report(line)
                            : fmt::print(stderr, "stretto: {}\n", line);
  }
}

}  // namespace stretto::detail::inline strategies

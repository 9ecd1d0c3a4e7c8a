#include "stretto/strategies/dealing/dealer.hpp"

#include <algorithm>

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <unistd.h>

#include "stretto/actors/diagnosis/wrong_result.hpp"
#include "stretto/launch/hosts/resources.hpp"
#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/runtime/support/hash.hpp"
#include "stretto/strategies/dealing/verdict.hpp"
#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline strategies {
namespace {

/// A rank's speed is the median of this many passes, so that a hiccup moves no work.
constexpr std::size_t timed_passes = 9;
/// Enough for one rank that is this many times as quick as another.
constexpr int most_held = 4;
constexpr std::int64_t calls_between_looks_at_memory = 64;

/// The places in a rank's row at the start of a call. Its obstacle counts from 1.
enum Column : std::uint8_t { obstacle, is_check_due, pass_seconds, held_gradients };

}  // namespace

// A pass of a split model needs other ranks.
bool Dealer::adapts() const {
  return context_.options.reproducible && context_.data_groups.size() > 1 &&
         !context_.splits_model();
}

void Dealer::deal(std::int64_t count, std::int64_t dealt, const Pass& pass) {
  const int ranks = context_.data_groups.size();
  Batch batch{.count = count, .dealt = dealt, .pass = pass};
  batch.last.assign(ranks, -1);
  if (!adapts()) return deal_evenly(batch);
  const std::int64_t versions = buffer_versions();
  plan(batch);
  std::optional<Audit> audit;
  if (!is_audited_ && count > 0) audit.emplace(model_);
  batch.rounds.empty() ? deal_evenly(batch) : deal_in_rounds(batch);
  if (audit) hinder(audit->finding());
  is_audited_ |= audit.has_value();
  if (batch.is_checked) check(batch);
  if (buffer_versions() != versions) hinder(Obstacle::changes_buffer);
  hooks_.start_microbatch(dealt + count + context_.data_groups.index);
}

// What ranks decide together.

std::vector<std::vector<double>> Dealer::gather(const std::vector<double>& own) {
  const DataGroups& groups = context_.data_groups;
  const at::Tensor table = at::zeros({groups.size(), std::ssize(own)}, at::kDouble);
  std::ranges::copy(own, table[groups.index].data_ptr<double>());
  const at::Tensor all = model_.sum(table.view(-1));
  std::vector<std::vector<double>> rows;
  for (const auto* next = all.const_data_ptr<double>(); std::ssize(rows) < groups.size();) {
    rows.emplace_back(next, next + own.size());
    next += own.size();
  }
  return rows;
}

// A double holds half of a digest exactly.
std::vector<std::vector<std::uint64_t>> Dealer::gather_digests(
    const std::vector<std::uint64_t>& own) {
  std::vector<double> halves;
  for (const std::uint64_t digest : own) {
    halves.push_back(static_cast<std::uint32_t>(digest >> 32));
    halves.push_back(static_cast<std::uint32_t>(digest));
  }
  join();
  std::vector<std::vector<std::uint64_t>> all;
  for (const std::vector<double>& row : gather(halves)) {
    std::vector<std::uint64_t>& digests = all.emplace_back();
    for (std::size_t at = 0; at < row.size(); at += 2) {
      digests.push_back(static_cast<std::uint64_t>(row[at]) << 32 |
                        static_cast<std::uint64_t>(row[at + 1]));
    }
  }
  return all;
}

void Dealer::plan(Batch& batch) {
  const int ranks = context_.data_groups.size();
  std::vector<double> sorted(seconds_.begin(), seconds_.end());
  std::ranges::sort(sorted);
  const bool is_timed = sorted.size() == timed_passes;
  if (calls_++ % calls_between_looks_at_memory == 1) room_ = room();
  unchecked_ += batch.count;
  const bool is_due = checks_ && unchecked_ >= std::int64_t{context_.options.repeat_every} *
                                                   std::min<std::int64_t>(batch.count, ranks);
  const Obstacle own = is_audited_ ? obstacle_ : Obstacle::unaudited;
  const auto rows = gather({static_cast<double>(own) + 1, is_due ? 1. : 0.,
                            is_timed ? sorted[timed_passes / 2] : 0, static_cast<double>(room_)});
  const auto least = [&](Column column) {
    return std::ranges::min(rows, {}, [&](const auto& row) { return row[column]; })[column];
  };
  const double greatest =
      std::ranges::max(rows, {}, [](auto& row) { return row[obstacle]; })[obstacle];
  const auto found = static_cast<Obstacle>(greatest - 1);
  if (checks_ && found > Obstacle::unaudited)
    give_up_checks(fmt::format("a pass {}", describe(found)));
  if (checks_ && least(obstacle) > 0) tell_checkpointer(CheckNews::unchecked);
  if (least(obstacle) == 0 || found != Obstacle::none || batch.count == 0) return;
  batch.is_checked = least(is_check_due) > 0;
  if (least(pass_seconds) <= 0) return;
  std::vector<double> seconds;
  seconds.reserve(ranks);
  for (const auto& row : rows) seconds.push_back(row[pass_seconds]);
  batch.rounds = deal_by_speed(batch.count, seconds, static_cast<int>(least(held_gradients)));
}

// They may take half of what is free, beside the whole weights. A budget leaves nothing free.
int Dealer::room() {
  if (context_.options.memory_bytes > 0) return 0;
  RankRuntime& runtime = context_.rank_context.runtime();
  const std::uint64_t free = context_.rank_context.device().is_cpu()
                                 ? free_memory_bytes() / runtime.position().local_size
                                 : free_gpu_bytes(runtime.device());
  double spare = static_cast<double>(free) / 2;
  double gradient = 1;
  for (const FlatParameter& flat : context_.table.flats) {
    const auto bytes_in = [&](at::ScalarType type) {
      return static_cast<double>(flat.count * c10::elementSize(type));
    };
    if (flat.trainable) gradient += bytes_in(flat.master_type);
    if (flat.groups->shards_parameters) spare -= bytes_in(flat.compute_type);
  }
  return static_cast<int>(std::clamp<double>(spare / gradient, 0, most_held));
}

std::int64_t Dealer::buffer_versions() const {
  std::int64_t sum = 0;
  for (const auto& [name, buffer] : model_.scan().buffers) {
    if (!buffer.is_inference()) sum += buffer._version();
  }
  return sum;
}

void Dealer::join() { model_.uneven_join().join("Engine::run", Urgency::step); }

// Passes.

// A GPU's work can be timed only where it waits for no other rank.
std::uint64_t Dealer::compute(const Batch& batch, std::int64_t index, bool is_compared) {
  hooks_.start_microbatch(batch.dealt + index);
  if (!adapts()) return batch.pass(index), 0;
  Gradients::Inspection inspection{.digests = is_compared};
  const bool flips = is_compared && context_.reach(FaultPoint::compared_pass).flipped_bit;
  if (context_.reach(FaultPoint::pass).flipped_bit || flips)
    inspection.flip = hash_of(context_.step(), context_.data_groups.index, index, ++flips_);
  model_.gradients().inspect(inspection);
  const auto stop = c10::make_scope_exit([this] { model_.gradients().inspect({}); });

  const bool is_cpu = context_.rank_context.device().is_cpu();
  const bool is_timed = is_cpu || model_.works_alone();
  const auto clock = [&] {
    if (is_timed) context_.synchronize();
    return context_.now() - (is_cpu ? context_.rank_context.waited() : Duration{});
  };
  const TimePoint began = clock();
  batch.pass(index);
  if (is_timed) seconds_.push_back(to_seconds(clock() - began));
  if (seconds_.size() > timed_passes) seconds_.pop_front();
  return is_compared ? model_.gradients().digest() : 0;
}

void Dealer::compute_own(Batch& batch, std::int64_t index) {
  const bool is_compared = batch.is_checked && index == batch.last[context_.data_groups.index];
  const std::uint64_t digest = compute(batch, index, is_compared);
  if (is_compared) batch.own_digest = digest;
}

std::uint64_t Dealer::repeat(const Batch& batch, std::int64_t index) {
  model_.work_alone(Solo::drops);
  const auto stop = c10::make_scope_exit([this] { model_.work_alone(std::nullopt); });
  return compute(batch, index, /*is_compared=*/true);
}

void Dealer::deal_evenly(Batch& batch) {
  const DataGroups& groups = context_.data_groups;
  for (auto index = std::max<std::int64_t>(batch.count - groups.size(), 0); index < batch.count;
       ++index) {
    batch.last[index % groups.size()] = index;
  }
  for (std::int64_t index = groups.index; index < batch.count; index += groups.size()) {
    compute_own(batch, index);
  }
  // Or an idle rank's next microbatch would be summed with this call's last ones.
  if (groups.sums_in_order && batch.count % groups.size() != 0) join();
}

void Dealer::deal_in_rounds(Batch& batch) {
  const DataGroups& groups = context_.data_groups;
  std::vector<std::vector<ops::ReduceHeld>> turns;
  std::vector<std::vector<std::int64_t>> own;
  std::int64_t next = 0;
  for (const Round& round : batch.rounds) {
    turns.emplace_back(std::ranges::max(round));
    own.emplace_back();
    for (int turn = 0; turn < std::ssize(turns.back()); ++turn) {
      for (int rank = 0; rank < groups.size(); ++rank) {
        if (round[rank] <= turn) continue;
        turns.back()[turn].holders.push_back(rank);
        if (rank == groups.index) own.back().push_back(next);
        batch.last[rank] = next++;
      }
    }
  }
  turns.back().back().is_last = true;

  model_.work_alone(Solo::holds);
  const auto stop = c10::make_scope_exit([this] { model_.work_alone(std::nullopt); });
  for (std::size_t round = 0; round < turns.size(); ++round) {
    for (const std::int64_t index : own[round]) {
      model_.gradients().hold_next();
      compute_own(batch, index);
    }
    join();
    for (const ops::ReduceHeld& turn : turns[round]) model_.execute(turn);
  }
}

// Checks.

void Dealer::check(const Batch& batch) {
  const int ranks = context_.data_groups.size();
  const int self = context_.data_groups.index;
  const auto shift = static_cast<int>(1 + (hash_of(context_.step()) % (ranks - 1)));
  const std::int64_t others = batch.last[(self + shift) % ranks];
  const std::uint64_t repeated = others < 0 ? 0 : repeat(batch, others);
  const auto digests = gather_digests({batch.own_digest, repeated});
  unchecked_ = 0;
  for (int checker = 0; checker < ranks; ++checker) {
    const int first = (checker + shift) % ranks;
    if (digests[first][0] == digests[checker][1]) continue;
    const bool is_party = self == first || self == checker;
    return arbitrate(batch, batch.last[first],
                     is_party ? std::optional(digests[self][self == first ? 0 : 1]) : std::nullopt);
  }
  tell_checkpointer(CheckNews::passed);
}

void Dealer::arbitrate(const Batch& batch, std::int64_t index,
                       std::optional<std::uint64_t> earlier) {
  RankRuntime& runtime = context_.rank_context.runtime();
  const std::optional<GpuFacts> gpu = gpu_facts(runtime.device());
  const std::uint64_t processor = hash_of(gpu ? gpu->name : kind_of_cpu());
  const std::uint64_t second = repeat(batch, index);
  auto digests =
      gather_digests({earlier.value_or(second), second, repeat(batch, index), processor});
  bool are_alike = true;
  for (std::vector<std::uint64_t>& own : digests) {
    are_alike &= own.back() == processor;
    own.pop_back();
  }
  if (!are_alike) return give_up_checks("the ranks have different kinds of processor");

  const std::string subject =
      fmt::format("microbatch {} of step {}", batch.dealt + index, context_.step());
  const Verdict verdict = judge(digests);
  if (verdict.kind == Verdict::Kind::random)
    return give_up_checks(subject + " gives another gradient each time");
  tell_checkpointer(CheckNews::failed);
  if (verdict.kind == Verdict::Kind::deadlock) {
    throw UsageError(fmt::format(
        "ranks get different gradients from {}, each the same every time: give all of them the "
        "same microbatches. If they have those, one computes wrongly, and more ranks would tell "
        "which",
        subject));
  }
  const WrongResultError error(
      context_.data_groups.everyone[verdict.rank],
      fmt::format("computes wrongly: the other ranks compute another gradient from {}", subject));
  runtime.fail(std::make_exception_ptr(error));
  throw WrongResultError(error);
}

void Dealer::give_up_checks(std::string_view why) {
  checks_ = false;
  if (context_.data_groups.index != 0) return;
  write_all(STDERR_FILENO, fmt::format("stretto: the result may depend on who computes what, since "
                                       "{}; no microbatch is repeated\n",
                                       why));
}

void Dealer::tell_checkpointer(CheckNews news) const {
  if (const auto& hear = context_.rank_context.hear_of_checks)
    hear(context_.data_groups.everyone, news);
}

}  // namespace stretto::detail::inline strategies

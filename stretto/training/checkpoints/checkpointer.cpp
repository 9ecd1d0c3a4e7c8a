#include "stretto/training/checkpoints/checkpointer.hpp"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "stretto/actors/signal_name.hpp"
#include "stretto/training/checkpoints/background_save.hpp"
#include "stretto/training/checkpoints/stop_signals.hpp"
#include "stretto/training/checkpoints/stores.hpp"

namespace stretto {
namespace {

using Kind = CheckpointEvent::Kind;
using SaveClock = detail::SaveTiming::Clock;

// EX_TEMPFAIL, on which schedulers can be told to queue a job again.
constexpr int status_at_deadline = 75;

/// Holds the process's one place for a checkpointer.
class Only {
 public:
  Only() {
    if (is_taken.exchange(true))
      throw UsageError(
          "this process has a Checkpointer already: add() further engines to that one");
  }
  ~Only() { is_taken = false; }
  Only(const Only&) = delete;
  Only& operator=(const Only&) = delete;

 private:
  static inline std::atomic<bool> is_taken = false;
};

/// The ranks take the greatest of each.
struct Votes {
  int signal;
  bool must_stop;
  bool wants_checkpoint;
  bool cannot_afford_snapshot;
};

detail::SavedState::Value tensor_at(at::Tensor& value) {
  auto set = [&value](const at::Tensor& loaded) {
    const bool fits =
        value.defined() && value.sizes() == loaded.sizes() && value.dtype() == loaded.dtype();
    if (fits) {
      value.variable_data().copy_(loaded);
    } else {
      value = value.defined() ? loaded.to(value.device()) : loaded;
    }
  };
  return {.get = [&value] { return value; }, .set = set};
}

}  // namespace

struct Checkpointer::Parts {
  Parts(const World& world, CheckpointOptions options)
      : world(world),
        node(detail::WorldAccess::site(world)->node()),
        options(std::move(options)),
        state(world) {}

  void report(Kind kind, std::int64_t at, const std::string& text) const {
    if (world.rank() != 0) return;
    if (options.report) return options.report({kind, at, text});
    if (kind == Kind::warning) fmt::print(stderr, "stretto: {}\n", text);
  }

  detail::SavedState& state_to_extend() {
    if (timing) throw UsageError("Checkpointer::add was called after restore(): call it before");
    return state;
  }

  void expect_restored() const {
    if (!timing) throw UsageError("call Checkpointer::restore() before the first step");
  }

  void load_newest() {
    const std::optional<detail::Loaded> loaded = stores->load_newest(state);
    if (!loaded) return;
    step = loaded->step;
    for (const std::string& problem : loaded->problems) {
      report(Kind::warning, step,
             fmt::format("{}; using step {} from {} instead", problem, step,
                         detail::shown(loaded->source)));
    }
    if (stores->disk) stores->disk->set_aside_after(step);
    if (loaded->is_on_disk) on_disk = step;
    report(Kind::restored, step, loaded->source);
  }

  /// Returns the problem of a checkpoint that has failed.
  std::optional<std::string> collect_checkpoint(bool waits) {
    const auto result = checkpoint.collect(waits);
    if (!result) return std::nullopt;
    if (result->problem)
      return fmt::format("step {} could not be saved: {}", result->step, *result->problem);
    on_disk = result->step;
    timing->ended_checkpoint(result->took);
    report(Kind::saved, result->step, stores->disk->path_of(result->step));
    return std::nullopt;
  }

  void check_on_checkpoint(bool waits) {
    if (const auto problem = collect_checkpoint(waits))
      report(Kind::warning, step, *problem + "; training goes on");
  }

  void check_on_snapshot(bool waits) {
    const auto result = snapshot.collect(waits);
    if (!result) return;
    timing->ended_snapshot(result->took, !result->problem);
    if (!result->problem || std::exchange(has_warned_of_snapshots, true)) return;
    report(
        Kind::warning, step,
        fmt::format("no snapshot is kept, since {}; recovery will be from disk", *result->problem));
  }

  void start_checkpoint() {
    check_on_checkpoint(/*waits=*/true);
    if (on_disk == step) return;
    report(Kind::saving, step, stores->disk->path_of(step));
    timing->began_checkpoint();
    checkpoint.start(world, state, step, std::bind_front(&detail::DiskStore::save, &*stores->disk));
  }

  void start_snapshot() {
    check_on_snapshot(/*waits=*/true);
    timing->began_snapshot();
    snapshot.start(world, state, step,
                   std::bind_front(&detail::MemoryStore::save, &*stores->memory));
  }

  Votes vote() const {
    const at::Tensor votes =
        at::tensor({signals ? detail::StopSignals::caught() : 0, timing->must_stop() ? 1 : 0,
                    timing->is_checkpoint_due() ? 1 : 0, timing->is_snapshot_affordable() ? 0 : 1},
                   at::kInt);
    world.all_reduce(votes, Reduction::max);
    const int* all = votes.const_data_ptr<int>();
    return {all[0], all[1] != 0, all[2] != 0, all[3] != 0};
  }

  const Only only;
  const World world;
  detail::Node& node;
  const CheckpointOptions options;
  detail::SavedState state;
  std::optional<detail::StopSignals> signals;
  std::optional<detail::Stores> stores;
  /// Set by restore().
  std::optional<detail::SaveTiming> timing;
  std::int64_t step = 0;
  std::optional<std::int64_t> on_disk;
  bool has_warned_of_snapshots = false;
  // Last, because their threads use the rest.
  detail::BackgroundSave checkpoint;
  detail::BackgroundSave snapshot;
};

Checkpointer::Checkpointer(Engine& engine, const CheckpointOptions& options)
    : parts_(std::make_unique<Parts>(detail::EngineState(engine).world(), options)) {
  const bool is_timed = options.every_steps != 0 || options.every.count() != 0;
  if (options.keep < 1 || options.every_steps < 0 || !(options.every.count() >= 0)) {
    throw UsageError("a Checkpointer keeps 1 or more checkpoints, at intervals of 0 or more");
  }
  if (options.folder.empty() && (is_timed || options.deadline)) {
    throw UsageError("a Checkpointer needs a folder to save at intervals or at a deadline");
  }
  Parts& parts = *parts_;
  parts.state.add("", engine);
  parts.stores.emplace(parts.world, options);
  if (options.folder.empty()) return;
  parts.signals.emplace();
  parts.node.heed_signals();
}

Checkpointer::~Checkpointer() = default;

void detail::CheckpointerAccess::add(Checkpointer& checkpointer, const std::string& name,
                                     SavedState::Value value) {
  checkpointer.parts_->state_to_extend().add(name, std::move(value));
}

void Checkpointer::add(const std::string& name, Engine& engine) {
  parts_->state_to_extend().add(name, engine);
}

void Checkpointer::add(const std::string& name, at::Tensor& value) {
  parts_->state_to_extend().add(name, tensor_at(value));
}

void Checkpointer::add(const std::string& name, std::int64_t& value) {
  parts_->state_to_extend().add(name, detail::number_at(value));
}

void Checkpointer::add(const std::string& name, double& value) {
  parts_->state_to_extend().add(name, detail::number_at(value));
}

void Checkpointer::add(const std::string& name, std::string& value) {
  parts_->state_to_extend().add(name, detail::text_at(value));
}

void Checkpointer::add_per_rank(const std::string& name, at::Tensor& value, Regroup regroup) {
  detail::SavedState::Value own = tensor_at(value);
  own.is_per_rank = true;
  own.regroup = std::move(regroup);
  parts_->state_to_extend().add(name, std::move(own));
}

std::int64_t Checkpointer::restore() {
  Parts& parts = *parts_;
  if (parts.timing) throw UsageError("Checkpointer::restore() may be called only once");
  parts.load_newest();
  // Hosts' clocks may differ, so one rank watches the deadline.
  const bool has_deadline = parts.stores->disk && parts.world.rank() == 0;
  parts.timing.emplace(
      SaveClock::now(), parts.state.bytes(), parts.options.every,
      has_deadline ? detail::within_allocation(parts.options.deadline) : std::nullopt);
  return parts.step;
}

bool Checkpointer::step() {
  Parts& parts = *parts_;
  parts.expect_restored();
  const std::int64_t step = ++parts.step;
  parts.timing->stepped(SaveClock::now());
  parts.check_on_checkpoint(/*waits=*/false);
  parts.check_on_snapshot(/*waits=*/false);
  const Votes votes = parts.vote();
  if (votes.signal != 0 || votes.must_stop) {
    save();
    const int signal = votes.signal;
    parts.node.stopped(
        signal != 0 ? detail::status_of_signal(signal) : status_at_deadline,
        fmt::format("stopped {} after step {}, which is saved in {}",
                    signal != 0 ? "by " + detail::signal_name(signal) : "at the time limit", step,
                    detail::shown(parts.stores->disk->path_of(step).native())));
    return false;
  }
  auto falls_on = [&](std::int64_t interval) { return interval > 0 && step % interval == 0; };
  if (votes.wants_checkpoint || falls_on(parts.options.every_steps)) parts.start_checkpoint();
  const std::int64_t every = parts.node.snapshot_every();
  if (parts.stores->memory && (every == 0 ? !votes.cannot_afford_snapshot : falls_on(every)))
    parts.start_snapshot();
  return true;
}

void Checkpointer::save() {
  Parts& parts = *parts_;
  parts.expect_restored();
  if (!parts.stores->disk) throw UsageError("Checkpointer::save() needs a folder");
  parts.start_checkpoint();
  if (const auto problem = parts.collect_checkpoint(/*waits=*/true)) throw Error(*problem);
}

}  // namespace stretto

#include "stretto/training/checkpointer.hpp"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "stretto/launch/exit_status.hpp"
#include "stretto/training/checkpoints/background_save.hpp"
#include "stretto/training/checkpoints/loss_trend.hpp"
#include "stretto/training/checkpoints/stop_signals.hpp"
#include "stretto/training/checkpoints/stores/stores.hpp"
#include "stretto/training/checkpoints/subset_peers.hpp"

namespace stretto {
namespace {

using namespace std::chrono_literals;
using Kind = CheckpointEvent::Kind;
using SaveClock = detail::SaveTiming::Clock;

// EX_TEMPFAIL, on which schedulers can be told to queue a job again.
constexpr int status_at_deadline = 75;
constexpr detail::Seconds least_wait_for_room = 20s;

/// What a rank knows of its checkpointers.
struct CheckpointerCensus {
  static CheckpointerCensus& of(const World& world) {
    std::shared_ptr<void>& shared = detail::WorldAccess::rank_context(world)->attachment({});
    if (!shared) shared = std::make_shared<CheckpointerCensus>();
    return *static_cast<CheckpointerCensus*>(shared.get());
  }

  std::atomic<bool> has_one = false;
  /// How many each set of ranks has had without a folder.
  std::map<std::vector<Rank>, int> without_folder;
  int on_subsets = 0;
};

/// Ensures that a rank has only one checkpointer at a time.
class SingleInstanceGuard {
 public:
  explicit SingleInstanceGuard(const World& world) : census_(CheckpointerCensus::of(world)) {
    if (census_.has_one.exchange(true))
      throw UsageError(
          "this process has a Checkpointer already: add() further engines to that one");
  }
  ~SingleInstanceGuard() { census_.has_one = false; }
  SingleInstanceGuard(const SingleInstanceGuard&) = delete;
  SingleInstanceGuard& operator=(const SingleInstanceGuard&) = delete;

 private:
  CheckpointerCensus& census_;
};

/// A step is reported for the job's goodput at most this often.
constexpr Duration between_reports = 50ms;

/// Where the ranks are asked to save for a resize, if they are.
enum class Resize : std::uint8_t { none, anywhere, on_disk };

/// Each field is all-reduced with max, so that all ranks decide alike.
struct Votes {
  int signal;
  bool must_stop;
  bool wants_checkpoint;
  bool cannot_afford_snapshot;
  bool is_unsound;
  Resize resize;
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

detail::SavedState::Value trend_at(detail::LossTrend& trend) {
  const auto view = [&trend] {
    return at::from_blob(trend.numbers.data(), {std::ssize(trend.numbers)}, at::kDouble);
  };
  return {.get = view,
          .set = [view](const at::Tensor& loaded) { view().copy_(loaded); },
          .is_optional = true};
}

}  // namespace

struct Checkpointer::Parts {
  Parts(const World& world, CheckpointOptions options)
      : world(world),
        runtime(detail::WorldAccess::rank_context(world)->runtime()),
        options(std::move(options)),
        state(world) {
    detail::WorldAccess::rank_context(world)->hear_of_checks = std::bind_front(&Parts::hear, this);
  }
  ~Parts() { detail::WorldAccess::rank_context(world)->hear_of_checks = nullptr; }

  // A rank that has gone wrong may have spoiled every step since the last check that it passed.
  void hear(const std::vector<Rank>& members, detail::CheckNews news) {
    if (!timing || members != detail::WorldAccess::members(world)) return;
    if (news != detail::CheckNews::failed)
      return void(awaits_check = news != detail::CheckNews::passed);
    discard_after(verified, ".suspect");
    report(
        Kind::suspect, verified,
        fmt::format(
            "the steps after {} are in doubt, so any checkpoints of them are renamed to .suspect",
            verified));
    world.barrier();
  }

  void discard_after(std::int64_t last, std::string_view suffix) {
    check_on_checkpoint(/*waits=*/true);
    check_on_snapshot(/*waits=*/true);
    world.barrier();
    if (stores->memory) stores->memory->forget_after(last);
    if (stores->disk) stores->disk->set_aside_after(last, suffix);
  }

  void report(Kind kind, std::int64_t at, const std::string& text) const {
    if (world.rank() != 0) return;
    if (options.report) return options.report({kind, at, text});
    if (kind == Kind::warning || kind == Kind::suspect) detail::warn(text);
  }

  detail::SavedState& state_to_extend() {
    if (timing) throw UsageError("Checkpointer::add was called after restore(): call it before");
    return state;
  }

  void expect_restored() const {
    if (!timing) throw UsageError("call Checkpointer::restore() before the first step");
  }

  void load_newest() {
    const detail::AgreedStep agreed =
        peers ? peers->agree(*stores, options.every_steps) : detail::AgreedStep{};
    if (runtime.restarts() > 0) runtime.reach(detail::FaultPoint::recovery, 1);
    const std::optional<detail::Loaded> loaded =
        stores->load_newest(state, agreed.step.value_or(INT64_MAX));
    step = in_memory = loaded ? loaded->step : 0;
    verified = step - std::exchange(loaded_unverified, 0);
    if (step < runtime.resized_after()) {
      throw Error(
          fmt::format("the new hosts cannot see step {} in {}: change hosts one at a time, or "
                      "give them a shared folder",
                      runtime.resized_after(), detail::shown(options.folder.native())));
    }
    // A checkpoint from an older release has no loss trend, so its step counts as stable.
    if (std::isnan(trend.numbers.front()) && trend.last_stable_step() == 0)
      trend.numbers.back() = static_cast<double>(step);
    if (stores->memory) stores->memory->forget_after(step);
    if (stores->disk) stores->disk->set_aside_after(step, ".unusable");
    if (agreed.step && agreed.step != step) {
      throw Error(fmt::format(
          "the job's checkpointers go on from step {}, which this one cannot load; when they are "
          "started again, they take an earlier one",
          *agreed.step));
    }
    if (!agreed.warning.empty()) report(Kind::warning, step, agreed.warning);
    if (!loaded) return;
    for (const std::string& problem : loaded->problems) {
      report(Kind::warning, step,
             fmt::format("{}; using step {} from {} instead", problem, step,
                         detail::shown(loaded->source)));
    }
    if (loaded->is_on_disk) on_disk = step;
    if (peers && on_disk) peers->saved(step);
    report(Kind::restored, step, loaded->source);
  }

  /// Returns the problem of a checkpoint that has failed.
  std::optional<detail::FileError> collect_checkpoint(bool waits) {
    const auto result = checkpoint.collect(waits);
    if (!result) return std::nullopt;
    if (result->problem) {
      keeps_spare = false;
      timing->failed_checkpoint();
      return detail::FileError(
          fmt::format("step {} could not be saved: {}", result->step, result->problem->what()),
          result->problem->cause());
    }
    on_disk = result->step;
    if (peers) peers->saved(result->step);
    timing->ended_checkpoint(result->took);
    report(Kind::saved, result->step, stores->disk->path_of(result->step));
    return std::nullopt;
  }

  void check_on_checkpoint(bool waits) {
    if (const auto problem = collect_checkpoint(waits))
      report(Kind::warning, step, fmt::format("{}; training goes on", problem->what()));
  }

  void check_on_snapshot(bool waits) {
    const auto result = snapshot.collect(waits);
    if (!result) return;
    in_memory = result->step;
    is_snapshot_kept = !result->problem;
    timing->ended_snapshot(result->took, !result->problem);
    if (!result->problem || std::exchange(has_warned_of_snapshots, true)) return;
    report(Kind::warning, step,
           fmt::format("no snapshot is kept, since {}; recovery will be from disk",
                       result->problem->what()));
  }

  void start_checkpoint(bool is_last) {
    check_on_checkpoint(/*waits=*/true);
    if (on_disk == step) return is_last ? drop_spare() : void();
    // Only the next step shows whether an update has ruined the weights, so the previous checkpoint
    // stays until then, and for as long as the loss is high, or no rank has been checked.
    keeps_spare = !is_last || std::min(trend.last_stable_step(), verified) < step;
    const std::int64_t trusted = std::min(trend.last_stable_step(), verified + 1);
    report(Kind::saving, step, stores->disk->path_of(step));
    timing->began_checkpoint();
    checkpoint.start(world, state, step,
                     std::bind_front(&detail::DiskStore::save, &*stores->disk,
                                     detail::Retention{kept(), keeps_spare ? trusted : 0}));
  }

  void drop_spare() {
    if (verified >= on_disk.value_or(0) && trend.last_stable_step() == step &&
        !checkpoint.is_under_way() && std::exchange(keeps_spare, false))
      stores->disk->prune({kept()});
  }

  int kept() const { return std::max(options.keep, peers ? peers->checkpoints_needed() : 1); }
  bool is_sound() const { return are_engines_sound && is_program_sound; }

  // Retries `save` while the disk is full. The wait is bounded by the unsaved work, since it is
  // never worth waiting much longer than it would take to do that work again.
  void wait_for_room(const std::function<void()>& save) const {
    const detail::Seconds timeout = std::min<detail::Seconds>(
        std::max(timing->unsaved(), least_wait_for_room), runtime.stall_timeout() / 2);
    const auto began = runtime.now();
    for (bool is_first = true;; is_first = false) {
      try {
        return save();
      } catch (const detail::FileError& error) {
        const bool is_late = runtime.now() - began > timeout;
        const at::Tensor gives_up =
            at::tensor({!error.is_disk_full() || is_late ? 1 : 0}, at::kInt);
        world.all_reduce(gives_up, Reduction::max);
        if (gives_up.item<int>() != 0) throw;
        if (is_first) {
          report(Kind::warning, step,
                 fmt::format("{}; trying again for {:.0f} s", error.what(), timeout.count()));
        }
      }
      detail::sleep_for(std::chrono::duration_cast<Duration>(timeout / 20));
    }
  }

  /// The signal that has asked the job to stop, or 0.
  int signal() const {
    const int caught = signals ? detail::StopSignals::caught() : 0;
    return caught != 0 && runtime.stop_request() != 0 ? runtime.stop_request() : caught;
  }

  void start_snapshot() {
    check_on_snapshot(/*waits=*/true);
    timing->began_snapshot();
    snapshot.start(world, state, step,
                   std::bind_front(&detail::MemoryStore::save, &*stores->memory));
  }

  Votes vote(bool are_steps_sound) const {
    const bool is_asked = resize_request && resize_request->ready() && !resize_request->error();
    const Resize asked = !is_asked               ? Resize::none
                         : resize_request->get() ? Resize::on_disk
                                                 : Resize::anywhere;
    const at::Tensor votes =
        at::tensor({signal(), timing->must_stop() ? 1 : 0, timing->is_checkpoint_due() ? 1 : 0,
                    timing->is_snapshot_affordable() ? 0 : 1, are_steps_sound ? 0 : 1,
                    static_cast<int>(asked)},
                   at::kInt);
    world.all_reduce(votes, Reduction::max);
    const int* all = votes.const_data_ptr<int>();
    return {all[0],      all[1] != 0, all[2] != 0,
            all[3] != 0, all[4] != 0, static_cast<Resize>(all[5])};
  }

  bool falls_on(std::int64_t interval) const { return interval > 0 && step % interval == 0; }

  /// Decides what to save after this step. Every rank gets the same answer.
  detail::Saves due_saves() {
    const detail::SavedState::Steps steps = state.take_steps();
    const Votes votes = vote(steps.are_sound);
    are_engines_sound = !votes.is_unsound;
    due_resize = votes.resize;
    const StepResult result = steps.of_first_engine.value_or(StepResult{.loss = NAN});
    trend.stepped(step, result.loss, result.grad_norm, is_sound());
    const std::int64_t every = runtime.snapshot_every();
    detail::Saves saves{.snapshot = stores->memory &&
                                    (every == 0 ? !votes.cannot_afford_snapshot : falls_on(every)),
                        .checkpoint = votes.wants_checkpoint,
                        .stop = votes.signal != 0 ? detail::status_of_signal(votes.signal)
                                                  : (votes.must_stop ? status_at_deadline : 0)};
    if (peers) {
      // Finish the previous snapshot first. CommonStep plans a new one only once all peers have the
      // last, so at a fixed interval they would otherwise miss this one.
      if (saves.snapshot) check_on_snapshot(/*waits=*/true);
      const bool is_timed = options.every_steps == 0 || options.every;
      saves = peers->reach(
          {.step = step,
           .wanted = saves,
           .in_memory = stores->memory ? std::optional(in_memory) : std::nullopt,
           .on_disk = stores->disk ? std::optional(on_disk.value_or(0)) : std::nullopt});
      saves.snapshot = saves.snapshot && stores->memory;
      saves.checkpoint = saves.checkpoint && stores->disk && is_timed;
    }
    saves.checkpoint = saves.checkpoint || falls_on(options.every_steps);
    return saves;
  }

  bool speaks_for_job() const { return runtime.position().rank == 0; }

  bool hears_of_resize() const {
    return speaks_for_job() && world.size() == runtime.position().size;
  }

  void await_resize(bool has_declined) {
    if (hears_of_resize()) resize_request = runtime.await_resize(has_declined);
  }

  /// Returns only if this step cannot be saved where the next ranks would find it.
  void resize() {
    check_on_checkpoint(/*waits=*/true);
    bool is_saved = false;
    if (stores->memory && due_resize == Resize::anywhere) {
      start_snapshot();
      check_on_snapshot(/*waits=*/true);
      is_saved = is_snapshot_kept;
    }
    if (!is_saved && stores->disk) {
      start_checkpoint(/*is_last=*/false);
      check_on_checkpoint(/*waits=*/true);
      is_saved = on_disk == step;
    }
    if (!is_saved) {
      report(Kind::warning, step,
             stores->disk || due_resize == Resize::anywhere
                 ? "the job is not resized, since this step could not be saved"
                 : "the job is not resized, since a snapshot would leave with its hosts: take them "
                   "away one at a time, or give the Checkpointer a folder");
      return await_resize(/*has_declined=*/true);
    }
    static_cast<void>(std::fflush(nullptr));
    world.barrier();
    speaks_for_job() ? runtime.resize_after(step) : world.barrier();
  }

  /// `began` is when this step's saves did.
  void report_step(TimePoint began) {
    const TimePoint now = runtime.now();
    held_up += now - began;
    if (!speaks_for_job() || now - last_report < between_reports) return;
    runtime.stepped(step, /*is_restored=*/false, std::exchange(held_up, {}));
    last_report = now;
  }

  void stop(int status) {
    const std::string cause =
        status == status_at_deadline
            ? "at the time limit"
            : "by " + detail::signal_name(status - detail::status_of_signal(0));
    std::string line = fmt::format("stopped {} after step {}", cause, step);
    if (stores->disk)
      line += ", which is saved in " + detail::shown(stores->disk->path_of(step).native());
    runtime.stopped(status, line);
  }

  const World world;
  const SingleInstanceGuard single_instance{world};
  detail::RankRuntime& runtime;
  const CheckpointOptions options;
  detail::SavedState state;
  std::optional<detail::StopSignals> signals;
  std::optional<detail::Stores> stores;
  std::optional<detail::SubsetPeers> peers;
  detail::LossTrend trend;
  /// Set by restore().
  std::optional<detail::SaveTiming> timing;
  std::int64_t step = 0;
  std::optional<std::int64_t> on_disk;
  /// The step of the last finished snapshot.
  std::int64_t in_memory = 0;
  /// The last step that no check of repeated microbatches can still put in doubt.
  std::int64_t verified = 0;
  std::int64_t loaded_unverified = 0;
  bool awaits_check = false;
  bool is_snapshot_kept = false;
  bool has_warned_of_snapshots = false;
  /// On rank 0 of an elastic job.
  std::optional<Future<bool>> resize_request;
  Resize due_resize = Resize::none;
  TimePoint last_report;
  /// How long saves have held the steps up since then.
  Duration held_up{};
  bool are_engines_sound = true;
  bool is_program_sound = true;
  /// A checkpoint has fallen due, and waits for a step that has not diverged.
  bool owes_checkpoint = false;
  /// The disk may have one more checkpoint than `keep`, once the last save has ended.
  bool keeps_spare = false;
  // These are declared last, because their threads use the other members.
  detail::BackgroundSave checkpoint;
  detail::BackgroundSave snapshot;
};

Checkpointer::Checkpointer(Engine& engine, const CheckpointOptions& options)
    : parts_(std::make_unique<Parts>(detail::EngineState(engine).world(), options)) {
  const double seconds = options.every.value_or(0s).count();
  const bool is_timed = options.every_steps != 0 || seconds != 0;
  if (options.keep < 1 || options.every_steps < 0 || !(seconds >= 0)) {
    throw UsageError("a Checkpointer keeps 1 or more checkpoints, at intervals of 0 or more");
  }
  if (options.folder.empty() && (is_timed || options.deadline)) {
    throw UsageError("a Checkpointer needs a folder to save at intervals or at a deadline");
  }
  Parts& parts = *parts_;
  parts.state.add("", engine);
  parts.state.add(".trend", trend_at(parts.trend));
  detail::SavedState::Value unverified = detail::number_at(parts.loaded_unverified);
  unverified.get = [&parts] { return at::scalar_tensor(parts.step - parts.verified, at::kLong); };
  parts.state.add(".unverified", detail::optional_value(std::move(unverified)));
  CheckpointerCensus& census = CheckpointerCensus::of(parts.world);
  const std::vector<Rank>& members = detail::WorldAccess::members(parts.world);
  parts.stores.emplace(parts.world, options,
                       options.folder.empty() ? census.without_folder[members]++ : 0);
  if (detail::SubsetPeers::are_possible(parts.world) &&
      (parts.stores->disk || parts.stores->memory))
    parts.peers.emplace(parts.world, parts.state, census.on_subsets++);
  if (options.folder.empty()) return;
  parts.signals.emplace();
  parts.runtime.handle_stop_signals();
}

Checkpointer::~Checkpointer() = default;

void detail::CheckpointerAccess::add(Checkpointer& checkpointer, const std::string& name,
                                     SavedState::Value value) {
  checkpointer.parts_->state_to_extend().add(name, std::move(value));
}

void detail::CheckpointerAccess::restore_again(Checkpointer& checkpointer) {
  checkpointer.parts_->expect_restored();
  checkpointer.parts_->load_newest();
}

void detail::CheckpointerAccess::set_sound(Checkpointer& checkpointer, bool is_sound) {
  checkpointer.parts_->is_program_sound = is_sound;
}

std::int64_t detail::CheckpointerAccess::last_stable_step(const Checkpointer& checkpointer) {
  return checkpointer.parts_->trend.last_stable_step();
}

std::int64_t detail::CheckpointerAccess::discard_after(Checkpointer& checkpointer,
                                                       std::int64_t step) {
  Checkpointer::Parts& parts = *checkpointer.parts_;
  step = std::clamp<std::int64_t>(parts.trend.last_stable_step() - 1, 0, step);
  parts.discard_after(step, ".diverged");
  return step;
}

void detail::CheckpointerAccess::wait_for_room(Checkpointer& checkpointer,
                                               const std::function<void()>& save) {
  checkpointer.parts_->wait_for_room(save);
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
  const bool is_open = parts.stores->disk && parts.options.every_steps == 0;
  parts.timing.emplace(
      SaveClock::now(), parts.state.bytes(),
      parts.options.every.value_or(is_open ? detail::usual_checkpoint_interval : 0s),
      has_deadline ? detail::within_allocation(parts.options.deadline) : std::nullopt);
  // The hosts that a resize has left keep their copies until the new ones have two of their own.
  if (parts.runtime.most_ranks() > 0 && parts.step > 0 && parts.stores->memory && !parts.peers) {
    parts.start_snapshot();
    parts.check_on_snapshot(/*waits=*/true);
  }
  if (parts.speaks_for_job()) parts.runtime.stepped(parts.step, /*is_restored=*/true, {});
  if (parts.hears_of_resize()) parts.runtime.settle();
  parts.await_resize(/*has_declined=*/false);
  return parts.step;
}

bool Checkpointer::step() {
  Parts& parts = *parts_;
  parts.expect_restored();
  const std::int64_t step = ++parts.step;
  if (!std::exchange(parts.awaits_check, false)) parts.verified = step;
  parts.timing->stepped(SaveClock::now());
  parts.check_on_checkpoint(/*waits=*/false);
  parts.check_on_snapshot(/*waits=*/false);
  const detail::Saves due = parts.due_saves();
  const TimePoint began = parts.runtime.now();
  if (due.stop != 0) {
    if (parts.stores->disk) save();
    parts.stop(due.stop);
    return false;
  }
  if (!parts.is_sound()) {
    if (due.checkpoint && !std::exchange(parts.owes_checkpoint, true)) {
      parts.report(
          Kind::warning, step,
          fmt::format("step {} looks diverged, so its save waits for one that does not", step));
    }
    parts.report_step(began);
    return true;
  }
  parts.drop_spare();
  if (std::exchange(parts.owes_checkpoint, false) || due.checkpoint)
    parts.start_checkpoint(/*is_last=*/false);
  if (parts.due_resize != Resize::none) {
    parts.resize();
  } else if (due.snapshot) {
    parts.start_snapshot();
  }
  parts.report_step(began);
  return true;
}

void Checkpointer::save() {
  Parts& parts = *parts_;
  parts.expect_restored();
  if (!parts.stores->disk) throw UsageError("Checkpointer::save() needs a folder");
  parts.wait_for_room([&] {
    parts.start_checkpoint(/*is_last=*/true);
    if (const auto problem = parts.collect_checkpoint(/*waits=*/true))
      throw detail::FileError(*problem);
  });
}

}  // namespace stretto

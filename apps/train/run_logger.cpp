#include "apps/train/run_logger.hpp"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include "apps/plan/report.hpp"
#include "apps/train/summaries.hpp"
#include "stretto/tensors/gather_values.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/training/formats/json.hpp"
#include "stretto/transports/ucx/ucx_fabric.hpp"

namespace stretto::detail::inline apps {
namespace {

using Clock = std::chrono::steady_clock;

// Without --histogram-every. Counting takes about as long as a few updates.
constexpr std::int64_t most_histograms = 20;
constexpr std::int64_t fewest_steps_between_histograms = 100;

RankFacts facts_of(const World& world) {
  RankContext& rank_context = *WorldAccess::rank_context(world);
  RankFacts facts{rank_context.runtime().position().host, at::get_num_threads()};
  if (world.size() == 1) return facts;
  const Rank next = WorldAccess::members(world)[(world.rank() + 1) % world.size()];
  facts.transports = rank_context.wait(rank_context.runtime().scope().submit(
      [&rank_context, next] { return ucx_transports_to(rank_context.runtime().fabric(), next); }));
  return facts;
}

/// Markdown that shows the text as it is.
std::string verbatim(std::string_view text) {
  std::string block = "    ";
  for (const char letter : text) {
    block += letter;
    if (letter == '\n' || letter == '\r') block += "    ";
  }
  return block;
}

// After a restart, the command's start lies before steps that this process has not seen.
TimePoint start_of(const World& world, const TrainSettings& settings) {
  if (WorldAccess::rank_context(world)->runtime().restarts() > 0) return Clock::now();
  const std::chrono::duration<double> since(std::max(unix_time() - settings.start_time, 0.));
  return Clock::now() - std::chrono::duration_cast<Duration>(since);
}

}  // namespace

RunLogger::RunLogger(const World& world, const TrainSettings& settings, Print say)
    : world_(world),
      settings_(settings),
      say_(std::move(say)),
      time_breakdown_(start_of(world, settings)) {}

void RunLogger::say(std::string_view line) const {
  if (world_.rank() == 0) say_(line);
}

void RunLogger::open(const ModelOutline& model, std::int64_t done) {
  last_.step = done_ = done;
  const bool on_gpus = !world_.device().is_cpu();
  say(transport_line(gather_values(world_, facts_of(world_)), on_gpus));
  if (world_.rank() == 0) {
    if (const auto line = memory_line(settings_, model, world_.size(), on_gpus)) say(*line);
  }
  if (!settings_.out) return;
  writer_.emplace(world_, tensorboard_folder(*settings_.out), done + 1);
  writer_->add_text("settings", verbatim(JsonObject::parse(settings_json(settings_), "").dump()),
                    done + 1);
  if (settings_.trace) trace_.emplace(world_);
}

void RunLogger::enter(Activity activity) {
  time_breakdown_.enter(activity, {Clock::now(), WorldAccess::rank_context(world_)->waited()});
  activity_span_.reset();
  if (!trace_) return;
  if (activity == Activity::passes) {
    step_span_.emplace(world_, fmt::format("step {}", last_.step + 1));
  }
  activity_span_.emplace(world_, std::string(name_of(activity)));
}

void RunLogger::stepped(const StepMetrics& metrics, Engine& engine) {
  enter(Activity::other);
  last_ = metrics;
  step_seconds_ += metrics.step_seconds;
  if (writer_) chart(metrics);
  if (writer_ && has_histograms_at(metrics.step)) {
    writer_->add_parameter_histograms("parameters", engine, metrics.step);
  }
  if (trace_ && metrics.step - done_ == settings_.trace_steps) save_trace();
}

void RunLogger::chart(const StepMetrics& metrics) {
  const auto tokens = static_cast<double>(settings_.global_batch * settings_.seq_len);
  const auto add = [&](const char* tag, double value) {
    writer_->add_scalar(tag, value, metrics.step);
  };
  add("loss", metrics.loss);
  add("grad_norm", metrics.grad_norm);
  add("lr", metrics.lr);
  add("tokens_per_second", tokens / metrics.step_seconds);
  add("step_seconds", metrics.step_seconds);
  add("comm_wait_seconds", metrics.comm_wait_seconds);
  add("peak_rss_bytes", static_cast<double>(metrics.peak_rss_bytes));
  if (metrics.peak_gpu_bytes > 0)
    add("peak_gpu_bytes", static_cast<double>(metrics.peak_gpu_bytes));
  if (metrics.mfu) add("mfu", *metrics.mfu);
  if (!metrics.val_loss) return;
  add("val_loss", *metrics.val_loss);
  writer_->add_scalars("losses", {{"training", metrics.loss}, {"validation", *metrics.val_loss}},
                       metrics.step);
}

bool RunLogger::has_histograms_at(std::int64_t step) const {
  const std::int64_t every = settings_.histogram_every.value_or(
      std::max(settings_.steps / most_histograms, fewest_steps_between_histograms));
  return every > 0 && (step % every == 0 || step == settings_.steps);
}

void RunLogger::generated(const std::string& text) {
  if (writer_) writer_->add_text("sample", verbatim(text), last_.step);
}

void RunLogger::save_trace() {
  activity_span_.reset();
  step_span_.reset();
  const std::filesystem::path file = trace_file(*settings_.out);
  attempt([&] {
    trace_->save(file);
    say(fmt::format("traced steps {} to {} in {}", done_ + 1, last_.step, shown(file.native())));
  });
  trace_.reset();
}

void RunLogger::attempt(const std::function<void()>& write) const try {
  write();
} catch (const UsageError& error) {
  warn(error.what());
}

void RunLogger::close() {
  enter(Activity::other);
  if (trace_ && last_.step > done_) save_trace();
  if (writer_) attempt([&] { writer_->export_scalars(scalars_file(*settings_.out)); });
  if (last_.step == done_) return;
  enter(Activity::other);
  const auto tokens = static_cast<double>(last_.step - done_) *
                      static_cast<double>(settings_.global_batch * settings_.seq_len);
  say(fmt::format("steps {} to {}: {:.0f} tokens/s, and at most {} of memory in a rank", done_ + 1,
                  last_.step, tokens / step_seconds_,
                  amount(static_cast<double>(last_.peak_rss_bytes))));
  say(fmt::format("rank 0 spent {}:{}", time_text(time_breakdown_.total()),
                  time_breakdown_.table()));
}

}  // namespace stretto::detail::inline apps

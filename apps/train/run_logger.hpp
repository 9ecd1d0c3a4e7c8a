// All that a run keeps for the person who watches it, beside its progress: the summaries, the
// files for TensorBoard, and the trace. Every rank has one and makes the same calls. A step without
// histograms costs no collective.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "apps/models/outline.hpp"
#include "apps/settings/record.hpp"
#include "apps/train/time_breakdown.hpp"
#include "stretto/training/summary_writer.hpp"
#include "stretto/training/trace.hpp"

namespace stretto::detail::inline apps {

class RunLogger {
 public:
  using Print = std::function<void(std::string_view line)>;

  /// The settings must outlive it. Only the first rank's `say` is called.
  RunLogger(const World& world, const TrainSettings& settings, Print say);

  /// Call it once `done` steps are restored, and the microbatch size is known.
  void open(const ModelOutline& model, std::int64_t done);
  void enter(Activity activity);
  /// Call it before the step can be saved, so that no recovery leaves the step out.
  void stepped(const StepMetrics& metrics, Engine& engine);
  void generated(const std::string& text);
  /// Call it however the run ends, except after a failure.
  void close();

 private:
  void say(std::string_view line) const;
  void chart(const StepMetrics& metrics);
  bool has_histograms_at(std::int64_t step) const;
  void save_trace();
  /// Writes a file that the run can do without, so that a failure does not stop it.
  void attempt(const std::function<void()>& write) const;

  World world_;
  const TrainSettings& settings_;
  Print say_;
  TimeBreakdown time_breakdown_;
  std::optional<SummaryWriter> writer_;
  std::optional<Trace> trace_;
  std::optional<Trace::Span> step_span_;
  std::optional<Trace::Span> activity_span_;
  /// The steps before this start.
  std::int64_t done_ = 0;
  StepMetrics last_;
  double step_seconds_ = 0;
};

}  // namespace stretto::detail::inline apps

// Writes curves, histograms and text for TensorBoard.
//
//   stretto::SummaryWriter writer(world, "tensorboard", checkpointer.restore() + 1);
//   const stretto::StepResult result = engine.step();
//   writer.add_scalar("loss", result.loss, result.step);
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "stretto/strategies/engine.hpp"
#include "stretto/tensors/metrics.hpp"

namespace stretto {

/// Every rank makes one, and the World's first rank writes. On the others, calls do nothing unless
/// they say so. What is added is in the file when the call returns. If a write fails, it warns once
/// and writes no more, and training goes on. One thread uses it at a time.
class SummaryWriter {
 public:
  /// What earlier writers put in the folder at `first_step` or later is dropped, so that curves do
  /// not double back after a resume or a recovery. Throws UsageError if it cannot write there.
  SummaryWriter(const World& world, const std::filesystem::path& folder,
                std::int64_t first_step = 0);
  ~SummaryWriter();
  SummaryWriter(SummaryWriter&&) noexcept;
  SummaryWriter& operator=(SummaryWriter&&) noexcept;

  /// TensorBoard keeps it in single precision.
  void add_scalar(const std::string& tag, double value, std::int64_t step);
  /// Several curves in one chart. Each curve's name becomes a folder, so it has no slash.
  void add_scalars(const std::string& tag, const Metrics& curves, std::int64_t step);
  void add_text(const std::string& tag, const std::string& markdown, std::int64_t step);
  /// A histogram of the first rank's tensor, in 120 bins of equal width. Values that are not finite
  /// are left out.
  void add_histogram(const std::string& tag, const at::Tensor& values, std::int64_t step);
  /// One histogram for each parameter, tagged "TAG/NAME". Every rank of the engine calls it,
  /// between steps. Each counts its own shards, and only the counts travel.
  void add_parameter_histograms(const std::string& tag, Engine& engine, std::int64_t step);

  /// Writes the folder's scalars as JSON, those of earlier writers too. It replaces the file.
  void export_scalars(const std::filesystem::path& file) const;

 private:
  struct Parts;
  /// Null on the ranks that do not write.
  std::unique_ptr<Parts> parts_;
};

}  // namespace stretto

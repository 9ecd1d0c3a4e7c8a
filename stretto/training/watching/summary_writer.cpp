#include "stretto/training/watching/summary_writer.hpp"

#include <cmath>
#include <limits>

#include <ATen/ATen.h>

#include "stretto/strategies/state.hpp"
#include "stretto/training/formats/replace_file.hpp"
#include "stretto/training/formats/tfevents.hpp"
#include "stretto/training/run/record.hpp"
#include "stretto/training/watching/event_folder.hpp"

namespace stretto {
namespace {

namespace tfevents = detail::tfevents;

/// A multiple of the 30 that TensorBoard draws.
constexpr std::int64_t bins = 120;
/// Bounds the memory that counting takes.
constexpr std::int64_t chunk_elements = 1 << 18;

tfevents::Moment now_at(std::int64_t step) { return {step, detail::unix_time()}; }

/// Calls `visit` with the finite values of each chunk that has any.
template <class Visit>
void for_each_chunk(const at::Tensor& values, Visit visit) {
  if (!values.defined() || values.numel() == 0) return;
  for (at::Tensor chunk : values.detach().reshape(-1).split(chunk_elements)) {
    // By way of single precision, so that no sum or width overflows.
    chunk = chunk.to(at::kFloat).to(at::kDouble);
    if (!std::isfinite(chunk.sum().item<double>())) chunk = chunk.masked_select(chunk.isfinite());
    if (chunk.numel() > 0) visit(chunk);
  }
}

/// Of each tensor, of which `own` has this rank's part, if any. The bins are decided by the whole,
/// so the counts do not depend on how it is cut.
std::vector<tfevents::Histogram> histograms_of(const World& world, const Tensors& own) {
  const std::int64_t count = std::ssize(own);
  // The least is negated, so that one reduction finds both ends.
  const at::Tensor ends =
      at::full({count, 2}, -std::numeric_limits<double>::infinity(), at::kDouble);
  auto end = ends.accessor<double, 2>();
  for (std::int64_t index = 0; index < count; ++index) {
    for_each_chunk(own[index], [&](const at::Tensor& chunk) {
      const auto [least, greatest] = chunk.aminmax();
      end[index][0] = std::max(end[index][0], -least.item<double>());
      end[index][1] = std::max(end[index][1], greatest.item<double>());
    });
  }
  world.all_reduce(ends, Reduction::max);

  // The bins, then the sum and the sum of squares.
  const at::Tensor totals = at::zeros({count, bins + 2}, at::kDouble);
  for (std::int64_t index = 0; index < count; ++index) {
    for_each_chunk(own[index], [&](const at::Tensor& chunk) {
      const double least = -end[index][0];
      const double top = least < end[index][1] ? end[index][1] : least + std::abs(least) + 1;
      const at::Tensor counts = chunk.histc(bins, least, top);
      totals[index] += at::hstack({counts, chunk.sum(), chunk.dot(chunk)}).cpu();
    });
  }
  world.all_reduce(totals);

  std::vector<tfevents::Histogram> histograms(count);
  for (std::int64_t index = 0; index < count; ++index) {
    const double least = -end[index][0];
    const double greatest = end[index][1];
    if (least > greatest) continue;
    const auto* row = totals[index].const_data_ptr<double>();
    std::vector<double> counts(row, row + (least < greatest ? bins : 1));
    histograms[index] = {least, greatest, row[bins], row[bins + 1], std::move(counts)};
  }
  return histograms;
}

}  // namespace

struct SummaryWriter::Parts {
  void add(const std::string& tag, const tfevents::Histogram& values, std::int64_t step) {
    if (!values.counts.empty()) folder.add(tfevents::histogram(now_at(step), tag, values));
  }

  World alone;
  detail::EventFolder folder;
};

SummaryWriter::SummaryWriter(const World& world, const std::filesystem::path& folder,
                             std::int64_t first_step) {
  if (world.rank() != 0) return;
  parts_ = std::make_unique<Parts>(Parts{world.subset({0}), {folder, first_step}});
}

SummaryWriter::~SummaryWriter() = default;
SummaryWriter::SummaryWriter(SummaryWriter&&) noexcept = default;
SummaryWriter& SummaryWriter::operator=(SummaryWriter&&) noexcept = default;

void SummaryWriter::add_scalar(const std::string& tag, double value, std::int64_t step) {
  if (parts_) parts_->folder.add(tfevents::scalar(now_at(step), tag, static_cast<float>(value)));
}

void SummaryWriter::add_scalars(const std::string& tag, const Metrics& curves, std::int64_t step) {
  if (!parts_) return;
  for (const auto& [curve, value] : curves) {
    parts_->folder.add_to_curve(curve,
                                tfevents::scalar(now_at(step), tag, static_cast<float>(value)));
  }
}

void SummaryWriter::add_text(const std::string& tag, const std::string& markdown,
                             std::int64_t step) {
  if (parts_) parts_->folder.add(tfevents::text(now_at(step), tag, markdown));
}

void SummaryWriter::add_histogram(const std::string& tag, const at::Tensor& values,
                                  std::int64_t step) {
  if (!values.defined() || values.layout() != at::kStrided || values.is_complex()) {
    throw UsageError("a histogram takes a tensor that is defined, dense and real");
  }
  if (parts_) parts_->add(tag, histograms_of(parts_->alone, {values}).front(), step);
}

void SummaryWriter::add_parameter_histograms(const std::string& tag, Engine& engine,
                                             std::int64_t step) {
  const detail::EngineState state(engine);
  std::map<std::string, at::Tensor> shares = state.own_shares();
  const std::vector<ParameterInfo> parameters = engine.parameters();
  Tensors own;
  own.reserve(parameters.size());
  for (const ParameterInfo& parameter : parameters) own.push_back(shares[parameter.name]);
  const std::vector<tfevents::Histogram> histograms = histograms_of(state.world(), own);
  for (std::size_t index = 0; parts_ && index < parameters.size(); ++index) {
    parts_->add(tag + "/" + parameters[index].name, histograms[index], step);
  }
}

void SummaryWriter::export_scalars(const std::filesystem::path& file) const {
  if (parts_) detail::replace_file(file, parts_->folder.scalars_json());
}

}  // namespace stretto

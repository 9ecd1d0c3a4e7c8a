#include "stretto/training/summary_writer.hpp"

#include <cmath>
#include <limits>

#include <ATen/ATen.h>

#include "stretto/runtime/types.hpp"
#include "stretto/strategies/engine/state.hpp"
#include "stretto/tensors/rank_context.hpp"
#include "stretto/tensors/staging.hpp"
#include "stretto/training/formats/files.hpp"
#include "stretto/training/formats/tfevents.hpp"
#include "stretto/training/metrics/event_folder.hpp"

namespace stretto {
namespace {

namespace tfevents = detail::tfevents;

/// A multiple of the 30 that TensorBoard draws.
constexpr std::int64_t bins = 120;
constexpr double infinity = std::numeric_limits<double>::infinity();

tfevents::Moment now_at(std::int64_t step) { return {step, detail::unix_time()}; }

/// Chunks bound the memory that counting takes. A GPU's are larger, to save launches.
template <class Visit>
void for_each_chunk(const at::Tensor& values, at::Device device, Visit visit) {
  if (!values.defined() || values.numel() == 0) return;
  for (const at::Tensor& chunk :
       values.detach().reshape(-1).split(device.is_cpu() ? 1 << 18 : 1 << 23)) {
    // In single precision, so that no sum or width overflows in double.
    visit(chunk.to(device, at::kFloat));
  }
}

/// Of the finite values of each tensor, of which `own` has this rank's part, if any. The bins are
/// decided by the whole, so the counts do not depend on how it is cut. All is counted on `device`,
/// and the host waits for that once.
std::vector<tfevents::Histogram> histograms_of(const World& world, const Tensors& own,
                                               at::Device device) {
  const std::int64_t count = std::ssize(own);
  const auto options = at::device(device).dtype(at::kDouble);
  // The least is negated, so that one reduction finds both ends.
  const at::Tensor ends = at::full({count, 2}, -infinity, options);
  for (std::int64_t index = 0; index < count; ++index) {
    for_each_chunk(own[index], device, [&](const at::Tensor& chunk) {
      const at::Tensor least = chunk.nan_to_num(infinity, infinity, infinity).amin();
      const at::Tensor greatest = chunk.nan_to_num(-infinity, -infinity, -infinity).amax();
      ends[index].clamp_min_(at::stack({-least, greatest}));
    });
  }
  world.all_reduce(ends, Reduction::max);

  // The bins, then the sum and the sum of squares.
  const at::Tensor totals = at::zeros({count, bins + 2}, options);
  const at::Tensor widths = ends.sum(1).clamp_min(std::numeric_limits<double>::min());
  for (std::int64_t index = 0; index < count; ++index) {
    for_each_chunk(own[index], device, [&](const at::Tensor& chunk) {
      const at::Tensor values = chunk.to(at::kDouble);
      // What is not finite falls in no bin.
      const at::Tensor counts = (values + ends[index][0]).div_(widths[index]).histc(bins, 0, 1);
      values.nan_to_num_(0, 0, 0);
      totals[index] += at::hstack({counts, values.sum(), values.dot(values)});
    });
  }
  world.all_reduce(totals);
  const at::Tensor table =
      detail::download(*detail::WorldAccess::rank_context(world), at::hstack({totals, ends}));

  std::vector<tfevents::Histogram> histograms(count);
  for (std::int64_t index = 0; index < count; ++index) {
    const auto* row = table[index].const_data_ptr<double>();
    const double least = -row[bins + 2];
    const double greatest = row[bins + 3];
    if (least > greatest) continue;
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
  if (!parts_) return;
  const at::Device device = values.device() == parts_->alone.device() ? values.device() : at::kCPU;
  parts_->add(tag, histograms_of(parts_->alone, {values}, device).front(), step);
}

void SummaryWriter::add_parameter_histograms(const std::string& tag, Engine& engine,
                                             std::int64_t step) {
  const detail::EngineState state(engine);
  std::map<std::string, at::Tensor> shares = state.own_shares();
  const std::vector<ParameterInfo> parameters = engine.parameters();
  Tensors own;
  own.reserve(parameters.size());
  for (const ParameterInfo& parameter : parameters) own.push_back(shares[parameter.name]);
  const std::vector<tfevents::Histogram> histograms =
      histograms_of(state.world(), own, state.optimizer_device());
  for (std::size_t index = 0; parts_ && index < parameters.size(); ++index) {
    parts_->add(tag + "/" + parameters[index].name, histograms[index], step);
  }
}

void SummaryWriter::export_scalars(const std::filesystem::path& file) const {
  if (parts_) detail::replace_file(file, parts_->folder.scalars_json());
}

}  // namespace stretto

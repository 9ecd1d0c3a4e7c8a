#include "apps/train/utilisation.hpp"

#include <array>
#include <numeric>

#include "stretto/transports/profiling.hpp"

namespace stretto::detail::inline apps {
namespace {

struct Peak {
  std::string_view words;
  double half_teraflops;
  /// Without TF32, which has half the speed of 16 bits.
  double single_teraflops;
};

// The first that matches counts.
constexpr std::array<Peak, 6> peaks{{{"NVIDIA A100", 312, 19.5},
                                     {"NVIDIA H100 PCIe", 756, 51},
                                     {"NVIDIA H100 NVL", 835, 60},
                                     {"NVIDIA H100", 989, 67},
                                     {"NVIDIA H200 NVL", 835, 60},
                                     {"NVIDIA H200", 989, 67}}};

}  // namespace

std::optional<double> peak_flops_of(std::string_view gpu, Precision precision, bool tf32) {
  if (gpu.find("MIG") != gpu.npos) return std::nullopt;  // It is only a part of that GPU.
  for (const auto& [words, half, single] : peaks) {
    if (gpu.starts_with(words)) {
      if (precision != Precision::fp32) return 1e12 * half;
      return 1e12 * (tf32 ? half / 2 : single);
    }
  }
  return std::nullopt;
}

std::optional<double> utilisation(const ModelOutline& model, const TrainSettings& settings,
                                  const Device& device, double rank_seconds) {
  const std::optional<double> peak =
      settings.peak_tflops ? 1e12 * *settings.peak_tflops
                           : peak_flops_of(gpu_facts(device).value_or(GpuFacts{}).name,
                                           settings.precision.value(), settings.tf32 == true);
  if (!peak) return std::nullopt;
  const std::vector<double> costs = model.costs(settings.seq_len);
  // A multiply-add is two operations, and backward takes twice those of forward.
  const double per_token = 6 * std::reduce(costs.begin(), costs.end());
  return per_token * static_cast<double>(settings.global_batch * settings.seq_len) /
         (*peak * rank_seconds);
}

}  // namespace stretto::detail::inline apps

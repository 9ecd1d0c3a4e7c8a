// Batch normalisation over the inputs of all ranks together.
//
//   stretto::SyncBatchNorm norm{channels};      // was: torch::nn::BatchNorm2d norm{channels};
//
// In training mode, outputs, gradients and running statistics are those of one process on the
// ranks' inputs joined along N. Every working rank must call it, if only on an empty batch. In
// evaluation mode, and without an engine, it is plain BatchNorm and needs no other rank.
#pragma once

#include <torch/nn/modules/batchnorm.h>

#include "stretto/strategies/engine_interface.hpp"

namespace stretto {

/// Has the options, parameters and buffers of torch::nn::BatchNorm1d, 2d and 3d.
class SyncBatchNormImpl : public torch::nn::BatchNormImplBase<1, SyncBatchNormImpl>,
                          public detail::StatsAllReduce {
 public:
  explicit SyncBatchNormImpl(const torch::nn::BatchNormOptions& settings)
      : BatchNormImplBase(settings) {}

  /// `input` is [N, C, ...]. Ranks may differ in every size but C.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): no forward is virtual.
  at::Tensor forward(const at::Tensor& input);

  void pretty_print(std::ostream& stream) const override;

 private:
  void _check_input_dim(const at::Tensor& input) override;
  void on_sum(const at::Tensor& totals) override;
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace stretto

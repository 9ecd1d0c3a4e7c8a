// What the README's example takes for granted. The test copies the example into readme.inc.
#include <cstdio>
#include <vector>

#include <stretto/stretto.hpp>
#include <torch/nn/modules/linear.h>

namespace {

struct Batch {
  std::int64_t size() const { return x.size(0); }
  torch::Tensor x;
  torch::Tensor y;
};

torch::Tensor summed_loss(const torch::Tensor& found, const torch::Tensor& wanted) {
  const torch::Tensor loss = (found - wanted).square().sum();
  std::printf("loss %f\n", loss.item<double>());
  return loss;
}

}  // namespace

int main() {
  torch::nn::Linear net(4, 1);
  const std::vector<Batch> loader(5, {torch::ones({2, 4}), torch::full({2, 1}, 9.0)});
#include "readme.inc"
}

#include "apps/models/language_model.hpp"

#include <algorithm>
#include <cstring>
#include <variant>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>
#include <torch/utils.h>

#include "apps/models/gpt2.hpp"
#include "apps/models/llama.hpp"
#include "stretto/strategies/layers.hpp"
#include "stretto/training/data/batches.hpp"

namespace stretto::detail::inline apps {
namespace {

constexpr std::int64_t byte_values = 256;

void load(const StoredTensor& stored, const at::Tensor& value) {
  const std::string& dtype = stored.layout.dtype;
  const at::ScalarType type = dtype == "F32"   ? at::kFloat
                              : dtype == "F16" ? at::kHalf
                                               : at::kBFloat16;
  // The file's bytes need not be aligned, so no operator may read them where they lie.
  const at::Tensor aligned = at::empty(stored.layout.shape, type);
  std::memcpy(aligned.data_ptr(), stored.bytes.data(), stored.bytes.size());
  stored.file.release_pages();
  const torch::NoGradGuard no_grad;
  value.copy_(aligned);
}

}  // namespace

Blueprint blueprint_of(const ModelSource& source, std::int64_t seq_len) {
  Blueprint model =
      std::visit([](const auto& each) { return blueprint_of(each); }, source.architecture);
  for (std::size_t index = 0; index < model.blocks.size(); ++index) {
    model.blocks[index].cost = source.outline.blocks.at(index).cost(seq_len);
  }
  model.initialisation = Initialisation::any_rank;
  if (!source.weights.empty()) {
    model.initialise = [weights = source.weights](const std::string& name, at::Tensor value) {
      load(weights.at(name), value);
    };
  }
  return model;
}

Loss next_token_loss(const Tensors& outputs, const Tensors& targets) {
  return {outputs.at(0), targets.at(0).numel()};
}

double mean_loss(const World& world, Engine& engine, const Samples& samples, std::int64_t count,
                 std::int64_t micro_batch) {
  // An engine schedules all the microbatches of one call ahead, so their number is bounded.
  constexpr std::int64_t microbatches_per_call = 8192;
  SampleOrder in_turn(count, std::nullopt);
  double mean = 0;
  for (std::int64_t first = 0; first < count;) {
    const std::int64_t size = std::min(microbatches_per_call * micro_batch, count - first);
    std::optional<std::string> problem;
    const Microbatches some =
        microbatches_of(samples, in_turn.slice(first, size), micro_batch, world.device(), problem);
    mean += engine.evaluate(some, next_token_loss) *
            (static_cast<double>(size) / static_cast<double>(count));
    refuse_if_any(world, problem);
    first += size;
  }
  return mean;
}

std::string generate_text(Engine& engine, at::Device device, const TextRequest& request) {
  const torch::NoGradGuard no_grad;
  const bool was_training = engine.module().is_training();
  engine.module().eval();
  const at::Generator generator = at::detail::createCPUGenerator(request.seed);
  std::string text = request.prompt;
  for (std::int64_t made = 0; made < request.bytes; ++made) {
    const std::int64_t seen = std::min(std::ssize(text), request.context);
    const at::Tensor window = at::from_blob(&text[text.size() - seen], {1, seen}, at::kByte);
    // No token attends to those after it, so padding at the end changes nothing.
    const std::int64_t spare =
        (request.length_multiple - (seen % request.length_multiple)) % request.length_multiple;
    const at::Tensor ids = at::constant_pad_nd(window, {0, spare}).to(device, at::kLong);
    const at::Tensor share = engine.forward({ids}).at(0)[0][seen - 1].to(at::kFloat);
    const at::Tensor logits = join_split(engine.mesh().tensor, share, 0)
                                  .slice(0, 0, byte_values)
                                  .to(at::kCPU, at::kDouble);
    // The greatest of the logits plus Gumbel noise is a draw from their softmax. Unlike
    // multinomial, it takes a temperature of 0, and a model that has diverged.
    const at::Tensor noise = -at::empty_like(logits).exponential_(1, generator).log();
    const at::Tensor next = (logits + request.temperature * noise).argmax();
    text.push_back(static_cast<char>(next.item<std::int64_t>()));
  }
  engine.module().train(was_training);
  return text;
}

}  // namespace stretto::detail::inline apps

// Trains an encoder-decoder to write sentences backwards, in batches cut to a token budget.
//
//   stretto run -n 2 -- seq2seq [ddp|zero1|zero2|fsdp [EPOCHS]]
//
// Every step is the same four batches on any number of ranks, and every token in them weighs the
// same. So the losses are those of one process.
#include <iostream>

#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>

#include "examples/arguments.hpp"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t padding = 0;
constexpr std::int64_t boundary = 1;  // Before and after a sentence.
constexpr std::int64_t vocabulary = 24;
constexpr std::int64_t most_words = 10;
constexpr std::int64_t width = 32;
constexpr std::int64_t max_tokens = 128;

// Each is [tokens, sentences].
struct Batch {
  torch::Tensor source;
  torch::Tensor shifted_target;
  torch::Tensor target;
};

// One table embeds the source, embeds the target, and scores the output. It lies outside the units,
// so it is whole wherever it is used.
struct Translator : nn::Module {
  Translator() {
    words = register_parameter("words", torch::randn({vocabulary, width}) * 0.2);
    places = register_parameter("places", torch::randn({most_words + 1, 1, width}) * 0.2);
    register_module("encoder", encoder);
    register_module("decoder", decoder);
  }

  torch::Tensor embed(const torch::Tensor& tokens) const {
    return torch::embedding(words, tokens) + places.slice(0, 0, tokens.size(0));
  }

  torch::Tensor forward(const Batch& batch) {
    const torch::Tensor none;
    const torch::Tensor is_padding = batch.source.eq(padding).t();
    const torch::Tensor is_later =
        nn::TransformerImpl::generate_square_subsequent_mask(batch.target.size(0))
            .to(words.device());
    const torch::Tensor memory = encoder(embed(batch.source), none, is_padding);
    return torch::linear(
        decoder(embed(batch.shifted_target), memory, is_later, none, none, is_padding), words);
  }

  torch::Tensor words;
  torch::Tensor places;
  stretto::Unit<nn::TransformerEncoderLayerImpl> encoder{
      nn::TransformerEncoderLayerOptions(width, 4).dim_feedforward(2 * width).dropout(0)};
  stretto::Unit<nn::TransformerDecoderLayerImpl> decoder{
      nn::TransformerDecoderLayerOptions(width, 4).dim_feedforward(2 * width).dropout(0)};
};

// Random sentences, grouped into batches once. A sampler then shuffles and deals whole batches.
class Corpus {
 public:
  explicit Corpus(int size) {
    std::vector<std::int64_t> lengths;
    while (std::ssize(sentences_) < size) {
      const auto words = torch::randint(2, most_words + 1, {}).item<std::int64_t>();
      sentences_.push_back(torch::randint(boundary + 1, vocabulary, {words}, torch::kLong));
      lengths.push_back(words + 1);
    }
    batches_ = stretto::batch_by_tokens(lengths, max_tokens);
  }

  // For each step, this rank's share of its four batches.
  stretto::Loader<std::vector<Batch>> steps(const stretto::World& world, int epoch) const {
    const stretto::Sampler sampler(world, std::ssize(batches_), {.global_batch = 4});
    auto load = [this, device = world.device()](const stretto::Indices& share) {
      std::vector<Batch> batches;
      for (const std::int64_t batch : share) batches.push_back(pad(batches_[batch], device));
      return batches;
    };
    return {sampler.batches({.epoch = epoch}), load};
  }

 private:
  Batch pad(const stretto::Indices& indices, torch::Device device) const {
    const torch::Tensor edge = torch::tensor({boundary});
    std::vector<torch::Tensor> sources, shifted, targets;
    for (const std::int64_t index : indices) {
      const torch::Tensor backwards = sentences_[index].flip(0);
      sources.push_back(torch::cat({sentences_[index], edge}));
      shifted.push_back(torch::cat({edge, backwards}));
      targets.push_back(torch::cat({backwards, edge}));
    }
    auto padded = [&](const auto& rows) { return torch::pad_sequence(rows).to(device); };
    return {padded(sources), padded(shifted), padded(targets)};
  }

  std::vector<torch::Tensor> sentences_;
  std::vector<stretto::Indices> batches_;
};

void train(stretto::World& world, const Arguments& arguments) {
  torch::manual_seed(0);  // Every rank makes the same sentences.
  const Corpus training(3000);
  const Corpus held_out(200);
  Translator model;
  stretto::Engine engine(world, model, stretto::AdamW{.lr = 5e-3},
                         {.sharding = arguments.sharding(0), .clip = 1});

  for (int epoch = 0; epoch < arguments.count(1, 10); ++epoch) {
    // The loss, its tokens, the held-out sentences that were right, and those that were seen.
    torch::Tensor sums = torch::zeros({4}, torch::dtype(torch::kDouble).device(world.device()));

    for (const std::vector<Batch>& share : training.steps(world, epoch)) {
      for (const Batch& batch : share) {
        const torch::Tensor loss = nn::functional::cross_entropy(
            model.forward(batch).flatten(0, 1), batch.target.flatten(),
            nn::CrossEntropyLossOptions().ignore_index(padding).reduction(torch::kSum));
        const auto tokens = batch.target.ne(padding).sum().item<std::int64_t>();
        if (&batch == &share.back()) {
          engine.backward(loss, tokens);
        } else {
          engine.accumulate(loss, tokens);
        }
        sums[0] += loss.detach();
        sums[1] += tokens;
      }
      engine.step();
    }
    engine.finish();  // Serves the ranks that have one step more.

    for (const std::vector<Batch>& share : held_out.steps(world, 0)) {
      const torch::NoGradGuard no_grad;
      for (const Batch& batch : share) {
        // If every next word is right, greedy decoding would write the whole sentence.
        const torch::Tensor is_right = model.forward(batch).argmax(2).eq(batch.target);
        sums[2] += (is_right | batch.target.eq(padding)).all(0).sum();
        sums[3] += batch.target.size(1);
      }
    }
    engine.finish();

    world.all_reduce(sums);
    if (world.rank() != 0) continue;
    std::cout << fmt::format("epoch {}: loss {:.6f}, {} of {} new sentences right\n", epoch + 1,
                             (sums[0] / sums[1]).item<double>(), sums[2].item<int>(),
                             sums[3].item<int>())
              << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    train(world, Arguments(argc, argv, 0, 2, "seq2seq [ddp|zero1|zero2|fsdp [EPOCHS]]"));
  });
}

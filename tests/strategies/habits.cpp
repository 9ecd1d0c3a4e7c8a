#include "tests/strategies/habits.hpp"

namespace stretto::testing {
namespace {

constexpr int steps = 3;
constexpr int microbatches = 3;
constexpr int rows_each = 2;

/// The calls in which the two runs differ.
struct Trainer {
  std::function<void(const at::Tensor& loss_sum)> backward;
  std::function<void()> step;
  int rank = 0;
  int size = 1;
};

Notes run(Piece& net, const Habits& habits, const Trainer& trainer) {
  Notes notes{.is_first = trainer.rank == 0};
  const at::Device device = net.parameters().front().device();
  for (notes.step = 1; notes.step <= steps; ++notes.step) {
    const int workers = notes.step == steps ? std::max(trainer.size - 1, 1) : trainer.size;
    if (trainer.rank >= workers) break;
    const auto backward = [&](int key) {
      for (int index = trainer.rank; index < microbatches; index += workers) {
        trainer.backward(habits.loss(net, rows(rows_each, key + index).to(device)));
      }
    };
    if (habits.after_dry_run) {
      backward(0);
      habits.after_dry_run(net, notes);
    }
    backward(notes.step * 100);
    if (habits.before_step && trainer.rank < microbatches) habits.before_step(net, notes);
    trainer.step();
    if (habits.after_step) habits.after_step(net, notes);
  }
  return notes;
}

}  // namespace

void clip_and_mask(Piece& net, Notes& notes) {
  notes.values.push_back(torch::tensor(torch::nn::utils::clip_grad_norm_(net.parameters(), 0.1)));
  torch::nn::utils::clip_grad_value_(net.parameters(), 0.005);
  auto parameters = net.named_parameters();
  parameters["a.up.weight"].grad().select(1, 2).zero_();
  parameters["b.down.bias"].mutable_grad() = parameters["b.down.bias"].grad().flip(0);
}

void clamp_and_shrink(Piece& net, Notes& /*notes*/) {
  for (const at::Tensor& each : net.parameters()) each.data().clamp_(-0.2, 0.2);
  const at::NoGradGuard no_grad;
  auto parameters = net.named_parameters();
  parameters["a.up.weight"].t()[1].mul_(0.5);
  parameters["b.up.bias"].lerp_(parameters["c.up.bias"], 0.5);
}

void expect_plain_habits(const World& world, const Habits& habits, const EngineOptions& options) {
  const auto plain = make(habits.build);
  torch::optim::SGD sgd(plain->parameters(), torch::optim::SGDOptions(0.1).weight_decay(0.1));
  const auto add_mean = [](const at::Tensor& sum) {
    (sum / (microbatches * rows_each)).backward();
  };
  const auto step = [&] {
    sgd.step();
    sgd.zero_grad();
  };
  const Notes expected = run(*plain, habits, {add_mean, step});

  const auto net = make(habits.build);
  Engine engine(world, *net, Sgd{.lr = 0.1, .weight_decay = 0.1}, options);
  const Notes notes = run(*net, habits,
                          {[&](const at::Tensor& sum) { engine.backward(sum, rows_each); },
                           [&] { engine.step(); }, world.rank(), world.size()});
  engine.finish();
  for (const auto& each : plain->named_parameters()) {
    EXPECT_TRUE(engine.get_parameter(each.key()).allclose(*each, 1e-5, 1e-5)) << each.key();
    const at::Tensor seen = net->named_parameters()[each.key()].detach().clone().cpu();
    EXPECT_TRUE(seen.allclose(*each, 1e-5, 1e-5)) << each.key();
  }
  if (!notes.is_first) return;
  ASSERT_EQ(notes.values.size(), expected.values.size());
  for (std::size_t index = 0; index < notes.values.size(); ++index) {
    EXPECT_TRUE(notes.values[index].cpu().allclose(expected.values[index], 1e-5, 1e-5)) << index;
  }
}

}  // namespace stretto::testing

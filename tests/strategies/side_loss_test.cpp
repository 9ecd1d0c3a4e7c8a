// What a unit computes has a gradient however it leaves the unit, recomputed or not.
#include "tests/strategies/harness.hpp"

namespace stretto::testing {
namespace {

enum class Side { before_the_output, after_the_output, from_the_output };

// It keeps its side loss where a member would.
Piece::Forward routed(Piece& unit, Side side, const std::shared_ptr<at::Tensor>& kept) {
  return [=, main = unit.linear("main"), gate = unit.linear("gate")](const at::Tensor& x) {
    if (side == Side::before_the_output) *kept = gate(x).sigmoid();
    const at::Tensor output = main(x).tanh();
    if (side == Side::after_the_output) *kept = gate(x).sigmoid();
    if (side == Side::from_the_output) *kept = gate(output).sigmoid();
    return output;
  };
}

Build with_side_losses(Side side) {
  return [=](Piece& net) {
    const std::array kept{std::make_shared<at::Tensor>(), std::make_shared<at::Tensor>()};
    const auto first = net.unit("first", [&](Piece& unit) { return routed(unit, side, kept[0]); });
    const auto last = net.unit("last", [&](Piece& unit) { return routed(unit, side, kept[1]); });
    return [=](const at::Tensor& x) {
      const at::Tensor output = last(first(x));
      return output + *kept[0] + *kept[1];
    };
  };
}

TEST(SideLoss, InAMemberGetsItsGradientWhereverItIsComputed) {
  on_ranks(2, [](World& world) {
    for (const Side side :
         {Side::before_the_output, Side::after_the_output, Side::from_the_output}) {
      for (const Sharding sharding : all_modes) {
        for (const bool recompute : {false, true}) {
          expect_one_process_numbers(world, {.build = with_side_losses(side)},
                                     {.sharding = sharding, .recompute = recompute});
        }
      }
    }
  });
}

struct Collecting : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x, Tensors& by_reference, Tensors* by_pointer) {
    by_reference.push_back(gate(x).sigmoid());
    const at::Tensor output = gate(x).tanh();
    by_pointer->push_back(gate(output).sigmoid());
    return output;
  }
  torch::nn::Linear gate = register_module("gate", torch::nn::Linear(width, width));
};

TEST(SideLoss, InTheCallersVectorGetsItsGradient) {
  const Build build = [](Piece& net) {
    return [unit = net.register_module("unit", Unit<Collecting>())](const at::Tensor& x) {
      Tensors all;
      all.push_back(unit->forward(unit->forward(x, all, &all), all, &all));
      return torch::stack(all).mean(0);
    };
  };
  on_ranks(2, [&](World& world) {
    for (const bool recompute : {false, true}) {
      expect_one_process_numbers(world, {.build = build}, {.recompute = recompute});
    }
  });
}

TEST(Recompute, KeepsNoActivationAndServesAGradientPenalty) {
  on_ranks(1, [](World& world) {
    Tensors weights;
    for (const bool recompute : {false, true}) {
      std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
      const auto net = make([&](Piece& self) {
        return self.unit("unit", [&](Piece& unit) {
          return [&, layer = unit.linear("layer")](const at::Tensor& x) {
            const at::Tensor hidden = layer(x).tanh();
            activation = hidden.storage().getWeakStorageImpl();
            return layer(hidden);
          };
        });
      });
      Engine engine(world, *net, Sgd{.lr = 0.1}, {.recompute = recompute});
      const at::Tensor input = rows(3, 0).requires_grad_();
      const at::Tensor loss = loss_of(net->forward(input));
      EXPECT_EQ(activation.value().expired(), recompute);
      const at::Tensor slope = torch::autograd::grad({loss}, {input}, {}, true, true).front();
      engine.backward(loss + slope.square().sum(), 3);
      engine.step();
      weights.push_back(engine.get_parameter("unit.layer.weight"));
    }
    EXPECT_TRUE(weights[0].equal(weights[1]));
  });
}

TEST(Recompute, WhatCannotBeRepeatedIsRefused) {
  on_ranks(1, [](World& world) {
    const auto expect_refusal = [&](const char* cause, bool recompute, const Build& build) {
      const auto net = make([&](Piece& self) { return self.unit("unit", build); });
      Engine engine(world, *net, Sgd{}, {.recompute = recompute});
      EXPECT_THAT([&] { engine.backward(loss_of(net->forward(rows(2, 0))), 2); },
                  ThrowsMessage<UsageError>(HasSubstr(cause)));
    };
    expect_refusal("did something else", true, [](Piece& unit) {
      return [layer = unit.linear("layer"), calls = 0](const at::Tensor& x) mutable {
        return ++calls == 1 ? layer(x) : layer(x).tanh();
      };
    });
    for (const bool recompute : {false, true}) {
      expect_refusal("modified by an inplace operation", recompute, [](Piece& unit) {
        return
            [layer = unit.linear("layer")](const at::Tensor& x) { return layer(x).tanh().add_(1); };
      });
    }
  });
}

}  // namespace
}  // namespace stretto::testing

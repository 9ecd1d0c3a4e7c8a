// Trains small models both on an engine and in one plain LibTorch process, and compares them.
#pragma once

#include <torch/torch.h>

#include "stretto/strategies/engine.hpp"
#include "stretto/strategies/unit.hpp"
#include "tests/support/ranks.hpp"

namespace stretto::testing {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr std::array all_modes{Sharding::ddp, Sharding::zero1, Sharding::zero2, Sharding::fsdp};
constexpr std::int64_t width = 12;

/// A module that a test puts together in place, with a lambda for its forward.
class Piece : public torch::nn::Module {
 public:
  using Forward = std::function<at::Tensor(at::Tensor)>;
  explicit Piece(const std::function<Forward(Piece&)>& build) : forward_(build(*this)) {}

  at::Tensor forward(const at::Tensor& input) { return forward_(input); }

  /// These register a part, and return its forward.
  Forward linear(const std::string& name, std::int64_t in = width, std::int64_t out = width);
  Forward unit(const std::string& name, const std::function<Forward(Piece&)>& build);
  /// A unit of two linear layers, with a skip connection.
  Forward block(const std::string& name, std::int64_t features = width);

 private:
  Forward forward_;
};

using Build = std::function<Piece::Forward(Piece&)>;

Piece::Forward in_turn(std::vector<Piece::Forward> parts);
/// A stem and a head outside every unit, around three blocks.
Piece::Forward three_blocks(Piece& net);
/// Eight blocks, wide enough that their padding and a step's totals count for little.
Piece::Forward wide_blocks(Piece& net);
/// With the same weights on every call.
std::shared_ptr<Piece> make(const Build& build);

/// The same rows for the same key. Their loss is a sum over them.
at::Tensor rows(std::int64_t count, std::uint64_t key, std::int64_t features = width);
at::Tensor loss_of(const at::Tensor& outputs);

struct Case {
  Build build = three_blocks;
  /// The rows of each microbatch of a step. They are dealt to the ranks in turn.
  std::vector<std::int64_t> microbatches{3, 1, 2, 4, 2};
  int steps = 3;
  Optimizer optimizer = Sgd{.lr = 0.1, .momentum = 0.5, .weight_decay = 0.05};
  /// Changes a microbatch, given its step and index.
  std::function<at::Tensor(at::Tensor, int, int)> prepare = [](at::Tensor x, int, int) {
    return x;
  };
  /// Calls accumulate() for all but a rank's last microbatch.
  bool accumulates = false;
  double tolerance = 1e-5;
  std::function<void(Engine&)> after_step;
};

struct History {
  std::vector<StepResult> steps;
  std::map<std::string, at::Tensor> weights;
};

History train_alone(const Case& test, const EngineOptions& options);
History train(const World& world, const Case& test, const EngineOptions& options);
/// A tolerance of 0 asks for the same bits.
void expect_same(const History& actual, const History& expected, double tolerance);
void expect_one_process_numbers(const World& world, const Case& test, const EngineOptions& options);

/// The payload that this rank has sent so far.
double sent_bytes(const World& world);
/// That of the third step of wide_blocks, with that many microbatches on each rank.
double bytes_of_a_step(const World& world, const EngineOptions& options, int microbatches);
/// For Case::after_step under automatic sharding: gives each unit a residency at random.
std::function<void(Engine&)> shuffling_residencies(std::uint64_t seed);
/// For EngineOptions::report.
inline void quietly(const std::string& /*line*/) {}

/// Runs the body in all four modes on 1, 2, 3 and 4 real ranks, and in shard groups of 2 on 4.
void on_every_layout(const std::function<void(const World&, EngineOptions)>& body);
void expect_one_process_numbers_on_every_layout(const Case& test,
                                                const EngineOptions& options = {});

}  // namespace stretto::testing

#include "apps/settings/layouts.hpp"

#include "apps/models/source.hpp"
#include "stretto/strategies/mesh/partition.hpp"
#include "tests/training/scratch.hpp"

namespace stretto::detail {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;

ModelOutline preset(const std::string& name) { return open_model(name, {}).outline; }

TEST(Layouts, NameWhatCannotWork) {
  const auto fault = [](const RunLayout& layout) {
    return fault_of(layout, preset("llama-tiny"), 6);
  };
  const auto says = [](const char* words) { return Optional(HasSubstr(words)); };
  EXPECT_EQ(fault({.ranks = 24, .pipeline = {.ranks = 6}, .tensor = {4}}), std::nullopt);
  EXPECT_THAT(fault({.ranks = 3, .tensor = {3}}), says("8 attention heads"));
  EXPECT_THAT(fault({.ranks = 8, .tensor = {8}}), says("4 key-value heads"));
  EXPECT_THAT(fault({.ranks = 4, .tensor = {4, true}}), says("--seq-len 6"));
  EXPECT_THAT(fault({.ranks = 7, .pipeline = {.ranks = 7}}), says("only 6 blocks"));
  EXPECT_THAT(fault({.ranks = 4, .pipeline = {4, PipelineSchedule::interleaved}}),
              says("makes 8 stages"));
  EXPECT_THAT(fault({.ranks = 2, .pipeline = {.ranks = 2, .blocks_per_stage = {7, -1}}}),
              says("--stages is 7,-1"));
  EXPECT_THAT(fault({.ranks = 6, .pipeline = {.ranks = 2}, .tensor = {2}}), says("divide -n 6"));
  EXPECT_THAT(fault({.ranks = 4, .tensor = {2}, .shard_group = 4}), says("the 2 data ranks"));
}

TEST(Layouts, ThatWorkComeNearestFirstAndKeepWhatTheyCan) {
  const RunLayout wanted{.ranks = 4,
                         .pipeline = {2, PipelineSchedule::interleaved, 5},
                         .tensor = {2, true},
                         .shard_group = 2};
  std::vector<std::string> found;
  for (const RunLayout& layout : working_layouts(wanted, preset("llama-tiny"), 6)) {
    found.push_back(flags_of(layout));
  }
  EXPECT_THAT(
      found,
      ElementsAre(
          "-n 4 --pipeline 2 --schedule interleaved --chunks 3 --tensor 2 --sequence-parallel",
          "-n 4 --tensor 2 --sequence-parallel --shard-group 2",
          "-n 4 --pipeline 2 --schedule interleaved --chunks 3 --shard-group 2",
          "-n 4 --shard-group 2", "-n 4 --tensor 4", "-n 4 --pipeline 4"));
}

TEST(Layouts, GiveTheHeadsStageFewerLayers) {
  // GPT-2's head costs as much as five of its layers, and its embeddings next to nothing.
  EXPECT_THAT(split_into_stages(preset("gpt2").costs(1024), {.ranks = 2}), ElementsAre(9, 5));
}

}  // namespace
}  // namespace stretto::detail

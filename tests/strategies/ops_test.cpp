// What an engine logs is compared as bytes, and reads as these words in a report.
#include "stretto/strategies/ordering/ops.hpp"

#include <gtest/gtest.h>

namespace stretto::detail {
namespace {

std::string words_for(const LoggedValue& value) { return describe_logged(encode_logged(value)); }

TEST(Ops, AreDescribedFromTheirEncodingAlone) {
  EXPECT_EQ(words_for(LoggedOp{0, ops::Unshard{3, Phase::inference}, "h.2"}),
            "called unit \"h.2\" without gradients");
  EXPECT_EQ(words_for(LoggedOp{1, ops::ReduceGrad{7}, "h.2"}),
            "had the whole gradient of \"h.2\" in engine 2");
  EXPECT_EQ(words_for(LoggedOp{0, ops::Step{0.001}}), "called Engine::step with lr 0.001");
  EXPECT_EQ(words_for(checks::HasParameter{"w", c10::kFloat, {2, 3}, false, "h.2"}),
            "built a model with the frozen parameter \"w\", Float[2, 3], in unit \"h.2\"");
  EXPECT_EQ(
      words_for(checks::EngineSettings{.optimizer = 2, .optimizer_fields = {0.1, 0.9, 0.0, true}}),
      "made an engine with Sgd(0.1, 0.9, 0, true), groups [], fsdp, shard_group 0, pipeline "
      "(1, 1, 2, []), tensor (1, false), Float, clip 0, seed unset, overlap true, offload "
      "false, memory 0 and wire fp32");
}

}  // namespace
}  // namespace stretto::detail

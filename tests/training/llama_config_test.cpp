#include "apps/models/llama_config.hpp"

#include <fmt/format.h>

#include "tests/training/scratch.hpp"

namespace stretto::detail {
namespace {

LlamaConfig read(std::string_view members) {
  return read_llama_config(JsonObject::parse(fmt::format("{{{}}}", members), "config.json"), {});
}

TEST(LlamaConfig, DerivesWhatOldFilesLeaveOut) {
  const LlamaConfig config = read(R"("hidden_size": 48, "num_attention_heads": 6, "head_dim": null,
                                     "rope_scaling": null, "pad_token_id": -1)");
  EXPECT_EQ(config.key_value_heads, 6);
  EXPECT_EQ(config.head_width, 8);
  EXPECT_EQ(config.rotary.base, 10'000);
  EXPECT_EQ(config.padding, 31'999);
}

TEST(LlamaConfig, ReadsRotaryPositionsInBothFormsAndPrefersAsTransformersDoes) {
  const std::string scaling =
      R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4)";
  for (const std::string& members :
       {R"("rope_theta": 5e5, "rope_scaling": {)" + scaling + "}",
        R"("rope_theta": 1, "rope_parameters": {"rope_theta": 5e5, )" + scaling + "}",
        R"("rope_parameters": {"rope_theta": 1}, "rope_scaling": {"rope_theta": 5e5, )" + scaling +
            "}"}) {
    const RotaryConfig rotary = read(members).rotary;
    EXPECT_EQ(rotary.base, 5e5);
    EXPECT_EQ(rotary.slowing, 8);
    EXPECT_THAT(rotary.band, testing::Optional(testing::FieldsAre(2048, 1, 4)));
  }
}

TEST(LlamaConfig, RefusesAValueByName) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("rope_scaling": {"type": "longrope", "factor": 2})", R"("type" is "longrope")"},
      {R"("rope_parameters": {"rope_type": "yarn"})", R"("factor")"},
      {R"("model_type": "qwen2", "layer_types": ["full_attention"])", "must name 32 layers"},
      {R"("model_type": "mistral", "sliding_window": 0)", R"("sliding_window" is 0)"},
      {R"("rope_scaling": {"rope_type": "llama3", "factor": 8})", R"("low_freq_factor")"},
      {R"("rope_scaling": {"type": "linear", "factor": 0})", R"("factor" is 0)"},
      {R"("rope_scaling": "linear")", R"("rope_scaling" is "linear")"},
      {R"("rope_theta": -1)", R"("rope_theta" is -1)"},
      {R"("partial_rotary_factor": 0.5)", R"("partial_rotary_factor" is 0.5)"},
      {R"("num_key_value_heads": 5)", R"("num_key_value_heads" is 5)"},
      {R"("head_dim": 7)", R"("head_dim" is 7)"},
      {R"("hidden_act": "mish")", R"("hidden_act" is "mish")"},
      {R"("pad_token_id": 32000)", R"("pad_token_id" is 32000)"}};
  for (const auto& each : cases) EXPECT_THAT([&] { read(each.first); }, refuses(each.second));
}

}  // namespace
}  // namespace stretto::detail

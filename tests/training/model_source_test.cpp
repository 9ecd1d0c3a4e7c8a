#include <fmt/format.h>

#include "apps/models/hub_cache.hpp"
#include "apps/models/source.hpp"
#include "tests/training/scratch.hpp"

namespace stretto::detail {
namespace {

class ModelFolder : public testing::Test {
 protected:
  ModelFolder() {
    configure("");
    for (const auto& [name, shape] : open().outline.parameters())
      tensors.push_back({name, "F32", shape});
  }

  void configure(std::string_view more) const {
    scratch.put("config.json",
                fmt::format(R"({{"model_type": "gpt2", "vocab_size": 5, "n_positions": 3,
                                               "n_embd": 4, "n_layer": 1, "n_head": 2{}}})",
                            more));
  }

  /// Fills each tensor with the first letter of its name.
  void save(const std::string& file, const std::vector<TensorLayout>& layouts) const {
    std::filesystem::remove(scratch.path() / file);
    SafetensorsWriter writer(scratch.path() / file, layouts);
    for (const auto& [name, dtype, shape] : layouts) {
      std::size_t bytes = 4;
      for (const std::int64_t extent : shape) bytes *= extent;
      writer.append(std::string(bytes, name[0]));
    }
  }

  ModelSource open() const { return open_model(scratch.path(), std::nullopt); }
  auto opening() const {
    return [this] { open(); };
  }

  Scratch scratch;
  std::vector<TensorLayout> tensors;
};

// NOLINTBEGIN(concurrency-mt-unsafe): the test has one thread.
TEST(HubCache, IsFoundAsTheHubsOwnClientFindsIt) {
  const Scratch scratch;
  std::filesystem::create_directories(scratch.path() / "a/$UNSET/models--owner--name/refs");
  scratch.put("a/$UNSET/models--owner--name/refs/main", "abc");
  const auto find = [&] {
    unsetenv("HF_HUB_CACHE");
    setenv("HOME", scratch.path().c_str(), 1);
    setenv("PART", "a", 1);
    bool is_found = true;
    for (const char* value : {"~/a/$UNSET", "$HOME/${PART}/$UNSET"}) {
      setenv("HUGGINGFACE_HUB_CACHE", value, 1);
      is_found &= cached_snapshot("owner/name") ==
                  scratch.path() / "a/$UNSET/models--owner--name/snapshots/abc";
    }
    std::_Exit(is_found ? 0 : 1);
  };
  EXPECT_EXIT(find(), testing::ExitedWithCode(0), "");
}
// NOLINTEND(concurrency-mt-unsafe)

TEST(Presets, HaveThePublishedSizes) {
  EXPECT_EQ(open_model("gpt2", {}).outline.parameter_count(), 124'439'808);
  EXPECT_EQ(open_model("gpt2-medium", {}).outline.parameter_count(), 354'823'168);
  EXPECT_EQ(open_model("gpt2-large", {}).outline.parameter_count(), 774'030'080);
  EXPECT_EQ(open_model("gpt2-xl", {}).outline.parameter_count(), 1'557'611'200);
  EXPECT_EQ(open_model("llama-1b", {}).outline.parameter_count(), 1'235'814'400);
  EXPECT_EQ(open_model("llama-8b", {}).outline.parameter_count(), 8'030'261'248);
  EXPECT_THAT([] { open_model("gpt-2", {}); }, refuses("gpt2-tiny, gpt2-nano"));
}

TEST_F(ModelFolder, TakesDefaultsAliasesAndTheDropoutFlag) {
  configure(R"(, "num_hidden_layers": 3, "n_inner": null, "attn_pdrop": 0, "pruned_heads": {})");
  const auto config = std::get<Gpt2Config>(open().architecture);
  EXPECT_EQ(config.layers, 3);
  EXPECT_EQ(config.mlp_width, 16);
  EXPECT_EQ(config.attention_dropout, 0);
  EXPECT_EQ(config.residual_dropout, 0.1);
  const auto overridden = std::get<Gpt2Config>(open_model(scratch.path(), 0.5).architecture);
  EXPECT_EQ(overridden.attention_dropout, 0.5);
  EXPECT_EQ(overridden.residual_dropout, 0.5);
  EXPECT_EQ(overridden.embedding_dropout, 0.5);
}

TEST_F(ModelFolder, RefusesAConfigValueByName) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"activation_function", R"("mish")"},
      {"add_cross_attention", "true"},
      {"pruned_heads", R"({"0":[1]})"},
      {"quantization_config", R"({"bits":4})"},
      {"is_causal", "false"},
      {"num_attention_heads", "3"},
      {"n_inner", "0"},
      {"n_inner", R"("16")"},
      {"n_inner", "18446744073709551615"},
      {"attn_pdrop", "1.5"},
      {"tie_word_embeddings", R"("no")"},
      {"num_hidden_layers", "1000000000"}};
  for (const auto& [key, value] : cases) {
    configure(fmt::format(R"(, "{}": {})", key, value));
    EXPECT_THAT(opening(), refuses(fmt::format(R"(config.json: "{}" is {})", key, value)));
  }
}

TEST_F(ModelFolder, ReadsAConfigAsWindowsSavesIt) {
  scratch.put("config.json", "\xef\xbb\xbf{\r\n\t\"model_type\": \"gpt2\"\r\n}\r\n");
  EXPECT_EQ(open().outline.vocabulary, 50257);
}

TEST_F(ModelFolder, TakesOldNamesAndIgnoresOldBuffers) {
  for (TensorLayout& tensor : tensors)
    tensor.name.erase(0, std::string_view("transformer.").size());
  tensors.push_back({"h.0.attn.bias", "I32", {1, 1, 3, 3}});
  tensors.push_back({"h.0.attn.masked_bias", "F32", {}});
  save("model.safetensors", tensors);
  const StoredTensors weights = open().weights;
  EXPECT_EQ(weights.size(), tensors.size() - 2);
  EXPECT_EQ(weights.at("transformer.ln_f.bias").bytes, std::string(16, 'l'));
}

TEST_F(ModelFolder, TakesATiedWeightByEitherNameButNotTwoValues) {
  tensors.push_back({"lm_head.weight", "F32", {5, 4}});
  save("model.safetensors", tensors);
  EXPECT_THAT(opening(), refuses("lm_head.weight differs"));
  tensors.erase(tensors.begin());
  save("model.safetensors", tensors);
  EXPECT_EQ(open().weights.at("transformer.wte.weight").bytes, std::string(80, 'l'));
}

TEST_F(ModelFolder, RefusesWeightsThatDoNotFitTheConfig) {
  const auto refused = [&](auto change, const std::string& words) {
    auto changed = tensors;
    change(changed);
    save("model.safetensors", changed);
    EXPECT_THAT(opening(), refuses(words));
  };
  refused([](auto& all) { all.pop_back(); }, "lacks transformer.ln_f.bias");
  refused([](auto& all) { all.push_back({"score.weight", "F32", {1}}); }, "holds score.weight");
  refused([](auto& all) { all[0].shape = {4, 5}; },
          "shape [4, 5], and config.json calls for [5, 4]");
  refused([](auto& all) { all[0].dtype = "I32"; }, "is I32");
}

TEST_F(ModelFolder, FollowsAnIndexWithinTheFolder) {
  const auto write_index = [&](const std::string& home_of_first) {
    std::string map = fmt::format(R"("{}": "{}")", tensors[0].name, home_of_first);
    for (std::size_t i = 1; i < tensors.size(); ++i)
      map += fmt::format(R"(, "{}": "rest")", tensors[i].name);
    scratch.put("model.safetensors.index.json", R"({"weight_map": {)" + map + "}}");
  };
  save("first", {tensors[0]});
  save("rest", {tensors.begin() + 1, tensors.end()});
  write_index("first");
  EXPECT_EQ(open().weights.size(), tensors.size());
  write_index("rest");
  EXPECT_THAT(opening(), refuses("no such tensor"));
  write_index("lost");
  EXPECT_THAT(opening(), refuses("lost: No such file"));
  write_index("../first");
  EXPECT_THAT(opening(), refuses("same folder"));
}

TEST_F(ModelFolder, NeverStartsAtRandomBesideWeightsThatItCannotRead) {
  scratch.put("pytorch_model.bin", "pickle");
  EXPECT_THAT(opening(), refuses("pytorch_model.bin: weights are read only from"));
  std::filesystem::create_symlink("gone", scratch.path() / "model.safetensors");
  EXPECT_THAT(opening(), refuses("model.safetensors: No such file"));
  save("model.safetensors", tensors);
  EXPECT_FALSE(open().weights.empty());
}

}  // namespace
}  // namespace stretto::detail

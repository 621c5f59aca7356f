// Configs, checkpoints and adapters. Agreement with transformers and PEFT is in tests/reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "adapters/adapter.h"
#include "adapters/peft_config.h"
#include "formats/write_safetensors.h"
#include "platform/error.h"
#include "support/helpers.h"

namespace graft {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using testing::refuses;

Architecture architecture_of(std::string_view json) {
  return read_architecture(Config::parse(json, "config.json"));
}

auto reading(const std::string& settings) {
  return [=] { architecture_of(R"({"model_type": "llama", )" + settings + "}"); };
}

TEST(Config, WrongValuesAreRefusedByKey) {
  EXPECT_THAT(reading(R"("hidden_size": "64")"), refuses(R"('hidden_size' is "64")"));
  EXPECT_THAT(reading(R"("hidden_size": 64.5)"), refuses("whole number"));
  EXPECT_THAT(reading(R"("num_attention_heads": 0)"), refuses("'num_attention_heads' is 0"));
  EXPECT_THAT(reading(R"("num_key_value_heads": 5)"), refuses("'num_key_value_heads' is 5"));
  EXPECT_THAT(reading(R"("num_hidden_layers": 1e9)"), refuses("from 1 to 4096"));
  EXPECT_THAT(reading(R"("head_dim": 7)"), refuses("'head_dim' is 7"));
  EXPECT_THAT(reading(R"("rms_norm_eps": -1)"), refuses("'rms_norm_eps' is -1"));
  EXPECT_THAT(reading(R"("mlp_bias": "no")"), refuses("true or false"));
  EXPECT_THAT(reading(R"("rope_scaling": 2)"), refuses("must be an object"));
  EXPECT_THAT(reading(R"("rope_scaling": {"type": "linear"})"),
              refuses("'rope_scaling.factor' is not given"));
  EXPECT_THAT(reading(R"("layer_types": ["full_attention"])"),
              refuses("'num_hidden_layers' is 32"));
}

TEST(Architecture, ListsModulesInForwardOrder) {
  std::vector<std::string> names;
  for (const ModuleSpec& module : architecture_of(R"({"model_type":"gpt2","n_layer":1})").modules) {
    names.emplace_back(bare_name(module.name));
  }
  EXPECT_THAT(names, ElementsAre("wte", "wpe", "h.0.ln_1", "h.0.attn.c_attn", "h.0.attn.c_proj",
                                 "h.0.ln_2", "h.0.mlp.c_fc", "h.0.mlp.c_proj", "ln_f", "lm_head"));
}

TEST(SameValues, ComparesNumbersAcrossTypesToTheLastOne) {
  std::vector<float> values(5000, 1.5F);
  std::vector<std::byte> narrow(2 * values.size());
  encode_values(DType::BF16, values, narrow.data());
  const StoredTensor stored{DType::BF16, {5000}, narrow};
  EXPECT_TRUE(same_values(stored, StoredTensor::of(values, {5000})));
  EXPECT_FALSE(same_values(stored, StoredTensor::of(values, {50, 100})));
  values.back() = 1.5001F;
  EXPECT_FALSE(same_values(stored, StoredTensor::of(values, {5000})));
}

TEST(NamePattern, MatchesWholeNamesAndRefusesWhatItCannotRun) {
  const NamePattern pattern(R"(a|a\.\w+)", "x");
  EXPECT_TRUE(pattern.matches("a.b"));
  EXPECT_FALSE(pattern.matches("a.b.c"));
  EXPECT_THAT([] { NamePattern("(", "x"); }, refuses("malformed"));
  EXPECT_THAT([] { NamePattern("a{,2}", "x"); }, refuses("not supported"));
  EXPECT_THAT([] { NamePattern(R"((.*)*\d)", "x").matches(std::string(60, 'a')); },
              refuses("list the modules"));
}

class TinyModel : public ::testing::Test {
 protected:
  /// Every weight is `value`.
  ModelWeights make_model(float value = 1, double theta = 100) {
    const Path folder = temp.path() / std::to_string(++count);
    const std::string config = fmt::format(
        R"({{"model_type": "llama", "vocab_size": 50, "hidden_size": 64, "intermediate_size": 16,
            "num_hidden_layers": 2, "num_attention_heads": 2, "rope_theta": {}}})",
        theta);
    const std::vector<float> values(std::size_t{64} * 64, value);
    std::vector<OutputTensor> tensors;
    for (const ModuleSpec& module : architecture_of(config).modules) {
      const auto used = std::span(values).first(module.in * module.out);
      tensors.push_back(
          {module.name + ".weight", LazyTensor::of(StoredTensor::of(used, module.weight_shape()))});
    }
    make_folder(folder);
    write_safetensors(folder / "model.safetensors", tensors);
    write_file_atomically(folder / "config.json", config);
    return ModelWeights::open(folder, reporter);
  }

  testing::TempFolder temp;
  testing::RecordingReporter reporter;
  int count = 0;
};

TEST_F(TinyModel, FingerprintFollowsWeightsAndMathematicsButNotThePath) {
  const std::uint64_t fingerprint = make_model().fingerprint();
  EXPECT_EQ(make_model().fingerprint(), fingerprint);
  EXPECT_NE(make_model(2).fingerprint(), fingerprint);
  EXPECT_NE(make_model(1, 200).fingerprint(), fingerprint);
}

double mean_square(const std::vector<float>& values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / values.size();
}

TEST_F(TinyModel, NewAdapterHasPeftsDistributions) {
  const AdapterData adapter = make_adapter(make_model(), {{"embed_tokens", "down_proj"}, 256, 8});
  ASSERT_EQ(adapter.pairs.size(), 3);
  EXPECT_THAT(adapter.pairs[0].a.to_f32(), Each(0));
  EXPECT_NEAR(mean_square(adapter.pairs[0].b.to_f32()), 1, 0.05);

  // Uniform within 1 / sqrt(16).
  const std::vector<float> a = adapter.pairs[1].a.to_f32();
  EXPECT_NEAR(std::ranges::max(a), 0.25, 0.002);
  EXPECT_NEAR(std::ranges::min(a), -0.25, 0.002);
  EXPECT_NEAR(mean_square(a), 0.25 * 0.25 / 3, 0.001);
  EXPECT_THAT(adapter.pairs[1].b.to_f32(), Each(0));
  EXPECT_NE(a, adapter.pairs[2].a.to_f32());
}

TEST_F(TinyModel, NewValuesFollowTheSeedAndNotTheOtherTargets) {
  const ModelWeights model = make_model();
  const auto last = [&](const char* target, std::uint64_t seed) {
    return make_adapter(model, {{target}, 4, 8, false, seed}).pairs.back().a.to_f32();
  };
  EXPECT_EQ(last("all-linear", 1), last("down_proj", 1));
  EXPECT_NE(last("down_proj", 1), last("down_proj", 2));
}

TEST_F(TinyModel, WrongTargetsAndRanksAreRefused) {
  const ModelWeights model = make_model();
  const auto making = [&](const char* target, Index rank) {
    return [&model, target, rank] { make_adapter(model, {{"q_proj", target}, rank, 8}); };
  };
  EXPECT_THAT(making("proj", 4), refuses("choose from all-linear, embed_tokens, q_proj"));
  EXPECT_THAT(making("norm", 4), refuses("'norm' names no linear layer"));
  EXPECT_THAT(making("k_proj", 0), refuses("the rank is 0"));
}

TEST_F(TinyModel, AdapterSurvivesWritingAndReading) {
  const ModelWeights model = make_model();
  AdapterData written = make_adapter(model, {{"q_proj", "layers.1.mlp.up_proj"}, 4, 8, true});
  const AdapterData wide = make_adapter(model, {{"lm_head"}, 9, 1.5});
  written.pairs.push_back(wide.pairs[0]);
  written.dropout = 0.25;
  write_adapter(written, model, "base", temp.path() / "adapter");

  const AdapterData read = read_adapter(temp.path() / "adapter", model, reporter);
  ASSERT_EQ(read.pairs.size(), 4);
  for (std::size_t index = 0; index < read.pairs.size(); ++index) {
    EXPECT_EQ(read.pairs[index].module, written.pairs[index].module);
    EXPECT_EQ(read.pairs[index].a.to_f32(), written.pairs[index].a.to_f32());
    EXPECT_EQ(read.scale(read.pairs[index]), index < 3 ? 8 / 2.0 : 1.5 / 3);
  }
  EXPECT_EQ(read.dropout, 0.25);
  EXPECT_THAT(reporter.warnings, ElementsAre());
}

}  // namespace
}  // namespace graft

// Gemma 4. Beyond Gemma 3: larger heads in the full blocks, which may use their keys
// as values; last blocks that attend to earlier ones' keys; and, but for the unified kind, an input
// for each layer, or experts beside each feed-forward. Norm weights are stored as they are used.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "families/gemma_decoder.h"
#include "families/gguf/expert_rules.h"
#include "families/gguf/gemma_rules.h"
#include "families/routing.h"

namespace graft {
namespace {

constexpr ModuleNames kNames = [] {
  ModuleNames names = kGemma2Names.with({
      {Role::PerLayerEmbedding, "embed_tokens_per_layer"},
      {Role::PerLayerProjection, "per_layer_model_projection"},
      {Role::PerLayerProjectionNorm, "per_layer_projection_norm"},
      {Role::PerLayerGate, "per_layer_input_gate"},
      {Role::PerLayerOutput, "per_layer_projection"},
      {Role::PerLayerOutputNorm, "post_per_layer_input_norm"},
      {Role::StreamScale, "layer_scalar"},
      {Role::Router, "router.proj"},
      {Role::RouterNorm, "router.scale"},
      {Role::ExpertScales, "router.per_expert_scale"},
      {Role::ExpertsNorm, "pre_feedforward_layernorm_2"},
      {Role::ExpertGateUp, "experts.gate_up_proj"},
      {Role::ExpertDown, "experts.down_proj"},
      {Role::DenseOutputNorm, "post_feedforward_layernorm_1"},
      {Role::ExpertsOutputNorm, "post_feedforward_layernorm_2"},
  });
  names.linear_router = true;
  return names;
}();

constexpr std::string_view kDefaultRopes = R"({
  "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
  "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
})";

// 0 for a sliding block, 1 for a full one.
int type_of(const AttentionSpec& attention) { return attention.window > 0 ? 0 : 1; }

// Newer configs list the blocks whose heads differ.
void read_listed_heads(const Config& config, ModelSpec& spec) {
  const Config layers = config.section("per_layer_config");
  const std::vector<std::string> names = layers.keys();
  if (names.size() > spec.blocks.size()) {
    config.refuse("per_layer_config", fmt::format("but there are {} layers", spec.blocks.size()));
  }
  for (const std::string& name : names) {
    std::size_t block = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), block);
    if (error != std::errc() || end != name.data() + name.size() || block >= spec.blocks.size()) {
      layers.refuse(name, fmt::format("but the layers are 0 to {}", spec.blocks.size() - 1));
    }
    const Config own = layers.section(name);
    for (const std::string& key : own.keys()) {
      if (key == "head_dim" || key == "num_key_value_heads") continue;
      own.refuse(key, "but Graft lets only 'head_dim' and 'num_key_value_heads' vary by layer");
    }
    read_head_shape(own, "num_key_value_heads", "head_dim", attention_of(spec.blocks[block]));
  }
  std::array<const AttentionSpec*, 2> last{};
  for (BlockSpec& block : spec.blocks) {
    const AttentionSpec& own = attention_of(block);
    const AttentionSpec* other = std::exchange(last[type_of(own)], &own);
    if (other != nullptr &&
        (other->head_size != own.head_size || other->num_kv_heads != own.num_kv_heads)) {
      config.refuse("per_layer_config", "but the layers of one type must have like heads");
    }
  }
}

void read_heads(const Config& config, ModelSpec& spec) {
  const bool keys_as_values = config.flag("attention_k_eq_v", false);
  const bool listed = config.has("per_layer_config") || config.is_null("per_layer_config");
  for (BlockSpec& block : spec.blocks) {
    AttentionSpec& attention = attention_of(block);
    attention.value_norm = true;
    if (attention.window > 0) continue;
    attention.keys_as_values = keys_as_values;
    if (listed) continue;
    attention.head_size = 512;
    const char* num_kv_heads =
        keys_as_values ? "num_global_key_value_heads" : "num_key_value_heads";
    read_head_shape(config, num_kv_heads, "global_head_dim", attention);
  }
  if (listed) read_listed_heads(config, spec);
}

// Each of the last blocks attends to the last keys that a block of its type made.
void read_shared_keys(const Config& config, ModelSpec& spec) {
  constexpr std::string_view kKey = "num_kv_shared_layers";
  const Index blocks = std::ssize(spec.blocks);
  const Index count = read_size_or_none(config, kKey, 0, blocks - 1);
  const Index widening = config.flag("use_double_wide_mlp", false) ? 2 : 1;
  std::array<AttentionSpec*, kSharedKeySlots> makers{};
  for (Index block = 0; block < blocks; ++block) {
    AttentionSpec& attention = attention_of(spec.blocks[block]);
    const int type = type_of(attention);
    if (block < blocks - count) {
      makers[type] = &attention;
      continue;
    }
    if (makers[type] == nullptr) {
      config.refuse(kKey, fmt::format("but no layer of its type makes keys for layer {}", block));
    }
    attention.shared_slot = makers[type]->shared_slot = type;
    attention.reuses_keys = true;
    attention.keys_as_values = attention.value_norm = false;
    std::get<DenseFeedForwardSpec>(spec.blocks[block].feed_forward).width *= widening;
  }
}

PerLayerInputSpec read_per_layer_input(const Config& config, const ModelSpec& spec) {
  constexpr std::string_view kWidth = "hidden_size_per_layer_input";
  constexpr std::string_view kVocabulary = "vocab_size_per_layer_input";
  if (config.is_null(kWidth) || config.integer(kWidth, 256) == 0) return {};
  const Index vocabulary = config.size(kVocabulary, 262144);
  if (vocabulary < spec.vocabulary)
    config.refuse(kVocabulary, "but must not be below 'vocab_size'");
  return {config.size(kWidth, 256, Config::kMaxSize / kMaxBlocks), vocabulary,
          std::get<DenseFeedForwardSpec>(spec.blocks.front().feed_forward).function};
}

void read_experts(const Config& config, ModelSpec& spec) {
  ExpertsSpec layer{.routing = read_routing(config, {"num_experts"}, {"top_k_experts"}),
                    .width = config.size("moe_intermediate_size", 0)};
  layer.routing.renormalize = true;
  for (BlockSpec& block : spec.blocks) {
    layer.dense = std::get<DenseFeedForwardSpec>(block.feed_forward);
    layer.gate.function = layer.dense->function;
    block.feed_forward = layer;
  }
}

template <bool kUnified>
ModelSpec read_spec(const Config& config) {
  if (kUnified) require_setting(config, "enable_moe_block", "false");
  if (config.is_set("rope_scaling")) {
    config.refuse("rope_scaling", "but this family's RoPE settings belong in 'rope_parameters'");
  }
  RotaryTraits traits = read_gemma2_traits(config, 6, kUnified ? 1024 : 512);
  traits.vocabulary = 262144;
  traits.blocks = 30;
  traits.max_positions = kUnified ? 262144 : 131072;
  traits.score_divisor = 1;
  traits.qk_norm = true;

  ModelSpec spec = read_decoder_without_rope(config, traits);
  // transformers makes the last block a full one, whatever the config says.
  attention_of(spec.blocks.back()).window = 0;
  for (BlockSpec& block : spec.blocks) block.scales_stream = true;
  read_heads(config, spec);
  read_shared_keys(config, spec);
  const Config ropes = config.has("rope_parameters")
                           ? config.section("rope_parameters")
                           : Config::parse(kDefaultRopes, config.source());
  add_layer_ropes(config, traits, {ropes, "sliding_attention"}, {ropes, "full_attention"}, spec);
  if (!kUnified) spec.per_layer_input = read_per_layer_input(config, spec);
  if (config.flag("enable_moe_block", false)) read_experts(config, spec);
  spec.logit_soft_cap = read_soft_cap(config, "final_logit_softcapping", 0);
  finish_gemma(config, spec);
  return spec;
}

// How GGUF holds Gemma 4, whose sizes differ from block to block.

// A size for each block, or one for all if they agree.
template <class SizeOf>
void write_per_block(GgufWriting& out, std::string_view key, bool as_list, const SizeOf& size_of) {
  std::vector<Index> sizes;
  for (std::size_t block = 0; block < out.spec.blocks.size(); ++block)
    sizes.push_back(size_of(block));
  if (as_list || std::ranges::count(sizes, sizes[0]) != std::ssize(sizes)) {
    out.set(key, GgufValue::array(GgufType::I32, sizes));
  }
}

void write_keys(GgufWriting& out) {
  const std::size_t blocks = out.spec.blocks.size();
  write_sizes(out);
  write_windows(out, std::nullopt);
  write_per_block(out, "feed_forward_length", out.config.flag("use_double_wide_mlp", false),
                  [&](std::size_t block) { return out.feed_forward(block).width; });
  write_per_block(out, "attention.head_count_kv", false,
                  [&](std::size_t block) { return out.attention(block).num_kv_heads; });
  out.set_size("embedding_length_per_layer_input", out.spec.per_layer_input.width);

  const Index shared = out.config.integer("num_kv_shared_layers", 0);
  out.set_size("attention.shared_kv_layers", shared);
  const Index own = static_cast<Index>(blocks) - shared;
  if (own < 2 ||
      (shared > 0 && (out.attention(own - 1).window != 0 || out.attention(own - 2).window == 0))) {
    out.config.refuse(
        "num_kv_shared_layers",
        spell_options("but llama.cpp takes shared keys from the last two blocks that have "
                      "their own, one with a window and one without; export it with @format=hf"));
  }

  // The last block never has a window.
  const Index full = out.attention(blocks - 1).head_size;
  for (const std::string key :
       {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    out.set_size(key, full);
    out.set_size(key + "_swa", out.config.size("head_dim", 256));
  }
  // A pair that does not rotate has its frequency divided away.
  std::vector<float>& divisors = out.tables["rope_freqs.weight"];
  for (const float frequency : out.spec.rope_frequencies.at(out.attention(blocks - 1).rope)) {
    if (frequency != 0) divisors.push_back(1);
  }
  divisors.resize(full / 2, 1e30F);
}

void read_partial_rope(GgufReading& in, Index head_size) {
  const std::vector<double> divisors = in.table("rope_freqs.weight", head_size / 2);
  const auto still = std::ranges::find_if(divisors, [](double value) { return value != 1; });
  if (divisors.empty() ||
      std::any_of(still, divisors.end(), [](double value) { return value < 1e20; })) {
    in.refuse("rope.dimension_count", "but rope_freqs.weight does not say which of those rotate");
  }
  in.set("rope_parameters.full_attention.rope_type", "proportional");
  in.set("rope_parameters.full_attention.partial_rotary_factor",
         fraction_of(2 * (still - divisors.begin()), head_size));
}

// Blocks whose sizes differ from these are caught by their tensors' shapes.
void read_keys(GgufReading& in) {
  read_shared_sizes(in);
  const std::vector<Index> slides = read_windows(in, 6, 0);
  const std::size_t first_full =
      std::min<std::size_t>(std::ranges::find(slides, 0) - slides.begin(), slides.size() - 1);
  const std::vector<Index> widths = in.per_block("feed_forward_length");
  in.set("intermediate_size", widths.front());
  in.set("use_double_wide_mlp", widths.back() != widths.front());
  const std::vector<Index> num_kv_heads = in.per_block("attention.head_count_kv");
  in.set("num_key_value_heads", num_kv_heads[std::ranges::max_element(slides) - slides.begin()]);
  in.set("num_global_key_value_heads", num_kv_heads[first_full]);
  in.set("attention_k_eq_v",
         !in.file().contains("blk." + std::to_string(first_full) + ".attn_v.weight"));
  in.set("num_kv_shared_layers", in.size("attention.shared_kv_layers", 0));

  const Index width = in.size("embedding_length_per_layer_input", 0);
  in.set("hidden_size_per_layer_input", width);
  if (width > 0) {
    in.set("vocab_size_per_layer_input",
           in.file().get("per_layer_token_embd.weight").shape.front());
  }

  const Index full = read_head_size(in);
  const Index sliding = in.size("attention.key_length_swa");
  in.set("global_head_dim", full);
  in.set("head_dim", sliding);
  for (const auto& [key, size] : {std::pair{"rope.dimension_count", full},
                                  {"rope.dimension_count_swa", sliding},
                                  {"attention.value_length_swa", sliding}}) {
    if (in.size(key, size) != size) in.refuse(key, "but must be the size of a head");
  }
  read_partial_rope(in, full);
}

void write_experts(GgufWriting& out) {
  if (!has_experts(out.spec)) return;
  write_expert_counts(out);
  write_expert_width(out);
}

// As in llama.cpp, the keys mean nothing without a router.
void read_experts(GgufReading& in) {
  const Index count = in.size("expert_count", 0);
  const Index chosen = in.uniform("expert_used_count", 0);
  const Index width = in.uniform("expert_feed_forward_length", 0);
  if (!in.any_block_has("ffn_gate_inp.weight")) return;
  in.set("enable_moe_block", true);
  in.set("num_experts", count);
  in.set("top_k_experts", chosen);
  in.set("moe_intermediate_size", width);
}

const GgufFamily kGguf{
    .architecture = "gemma4",
    .model_type = "gemma4_text",
    .model_class = "Gemma4ForCausalLM",
    .rules = {kBiases, kTwoRopesAndCap, {write_keys, read_keys}, {write_experts, read_experts}},
    .vocabulary = {.sources = {VocabularySource::JsonAsPiecesWithMerges},
                   .space_prefix = VocabularyRecipe::SpacePrefix::Off,
                   .overrides = {{.adds_begin = true}},
                   .visible_tokens = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
                                      "<|tool_response>", "<tool_response|>", "<|\"|>"}},
    .often_wrapped = true,
    .fuses_experts = true,
};

}  // namespace

extern const Family kGemma4{read_spec<false>, kNames, &kGguf};
extern const Family kGemma4Unified{read_spec<true>, kNames, &kGguf};

}  // namespace graft

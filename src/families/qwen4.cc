// Qwen4: Qwen3.5 with several residual streams, and an indexer that picks attention's keys. The
// kinds with experts may also have hashed n-gram embeddings.
#include <fmt/core.h>

#include <cmath>

#include "families/hybrid_decoder.h"
#include "families/qwen4_ngrams.h"

namespace graft {
namespace {

constexpr Index kMaxStreams = 64;
constexpr Index kMaxIndexHeads = 1024;

constexpr ModuleNames kNames = kHybridNames.with({
    {Role::NgramEmbedding, "ple.ple_embedding.ngram_embedding"},
    {Role::NgramKey, "ple.key_proj"},
    {Role::NgramValue, "ple.value_proj"},
    {Role::NgramKeyNorm, "ple.norm_key"},
    {Role::NgramQueryNorm, "ple.norm_query"},
    {Role::NgramConvolutionNorm, "ple.norm_conv"},
    {Role::NgramConvolution, "ple.conv1d"},
    {Role::MixerNorm, "attn_hyper_connection.hc_norm"},
    {Role::MixerStreamsDown, "attn_hyper_connection.input_mix_weight_down"},
    {Role::MixerStreamsUp, "attn_hyper_connection.input_mix_weight_up"},
    {Role::MixerStreamsWrite, "attn_hyper_connection.block_inject_weight"},
    {Role::IndexProjection, "self_attn.indexer.index_qk_proj"},
    {Role::IndexQueryNorm, "self_attn.indexer.q_layernorm"},
    {Role::IndexKeyNorm, "self_attn.indexer.k_layernorm"},
    {Role::FeedForwardNorm, "mlp_hyper_connection.hc_norm"},
    {Role::FeedForwardStreamsDown, "mlp_hyper_connection.input_mix_weight_down"},
    {Role::FeedForwardStreamsUp, "mlp_hyper_connection.input_mix_weight_up"},
    {Role::FeedForwardStreamsWrite, "mlp_hyper_connection.block_inject_weight"},
    {Role::FinalNorm, "hyper_connection_mixer.hc_norm"},
    {Role::FinalStreamsDown, "hyper_connection_mixer.input_mix_weight_down"},
    {Role::FinalStreamsUp, "hyper_connection_mixer.input_mix_weight_up"},
});

// A default of 0 makes its key required.
IndexerSpec read_indexer(const Config& config, const IndexerSpec& defaults, Index rope_columns) {
  const auto size = [&](std::string_view key, Index fallback, Index limit) {
    if (fallback == 0 && !config.has(key)) config.refuse(key, "but indexed attention needs it");
    return config.size(key, fallback, limit);
  };
  require_setting(config, "indexer_kv_heads", "1");
  const IndexerSpec indexer{
      .heads = size("indexer_n_heads", defaults.heads, kMaxIndexHeads),
      .head_size = size("indexer_head_dim", defaults.head_size, kMaxHeadSize),
      .budget = size("indexer_budget", defaults.budget, Config::kMaxSize),
      .group = size("indexer_compress_ratio", defaults.group, Config::kMaxSize)};
  if (indexer.budget % indexer.group != 0) {
    config.refuse("indexer_budget", fmt::format("but it must be a multiple of "
                                                "indexer_compress_ratio, which is {}",
                                                indexer.group));
  }
  if (indexer.head_size < rope_columns) {
    config.refuse("indexer_head_dim", fmt::format("but RoPE rotates {} columns", rope_columns));
  }
  return indexer;
}

GatedDeltaNetSpec read_gated_delta_rule(const Config& config) {
  constexpr std::string_view kGate = "output_gate_type";
  GatedDeltaNetSpec delta = read_delta_rule(config);
  const std::string_view key = config.is_set(kGate) ? kGate : "hidden_act";
  const std::string name = config.text(key, "silu");
  if (name != "silu" && name != "sigmoid") {
    config.refuse(key, "but this family's Gated DeltaNet uses silu or sigmoid");
  }
  delta.gate_function = name == "silu" ? Nonlinearity::Silu : Nonlinearity::Sigmoid;
  return delta;
}

ModelSpec read_blocks(const Config& config, const IndexerSpec& defaults) {
  RotaryTraits traits = read_hybrid_traits(config);
  traits.vocabulary = 248320;
  traits.width = 12288;
  traits.blocks = 40;
  traits.rope.rotary_fraction = 1;
  ModelSpec spec = read_hybrid_decoder(config, traits, read_gated_delta_rule(config),
                                       {kFullAttention, "indexed_attention"});
  spec.streams = {.count = config.size("hc_count", 4, kMaxStreams),
                  .rank = config.size("hc_lowrank", 320)};
  if (spec.streams.count < 2) config.refuse("hc_count", "but there must be at least 2 streams");
  if (spec.long_rope.trained_length > 0) {
    config.refuse(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters",
                  "but the indexer cannot follow LongRoPE");
  }
  const Index head_size = read_attention(config, traits).head_size;
  const RopeSpec rope = read_rope(config, traits.rope, head_size, spec.max_positions);
  for (BlockSpec& block : spec.blocks) {
    auto* attention = std::get_if<AttentionSpec>(&block.mixer);
    if (attention == nullptr) continue;
    attention->indexer = read_indexer(config, defaults, 2 * std::ssize(rope.frequencies));
    // The indexer's heads may be wider, so RoPE's factor stays on the columns, even if all rotate.
    attention->scale = static_cast<float>(1 / std::sqrt(head_size));
    attention->rope_magnitude = static_cast<float>(rope.magnitude);
  }
  return spec;
}

ModelSpec read_with_experts(const Config& config, const IndexerSpec& defaults) {
  require_setting(config, "decoder_sparse_step", "1");
  require_setting(config, "mlp_only_layers", "[]");
  ModelSpec spec = read_blocks(config, defaults);
  const QwenExpertsTraits experts{
      .experts = 512, .chosen = 10, .width = 512, .shared_width = 512, .renormalize = true};
  add_experts(spec, read_qwen_experts(config, experts));
  add_ngrams(config, spec);
  return spec;
}

ModelSpec read_dense_spec(const Config& config) {
  require_setting(config, "ple_layer_ids", "[]");
  return read_blocks(config, {.heads = 16, .head_size = 256, .budget = 2048, .group = 4});
}

ModelSpec read_experts_spec(const Config& config) {
  return read_with_experts(config, {.heads = 4, .head_size = 256, .budget = 2048, .group = 4});
}

ModelSpec read_experimental_spec(const Config& config) {
  return read_with_experts(config, {.group = 0});
}

}  // namespace

extern const Family kQwen4{read_dense_spec, kNames};
extern const Family kQwen4Moe{read_experts_spec, kNames};
extern const GgufFamily kQwen4ExpGguf;
extern const Family kQwen4Exp{read_experimental_spec, kNames, &kQwen4ExpGguf};

}  // namespace graft

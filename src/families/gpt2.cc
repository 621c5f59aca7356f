// GPT-2: learned positions, LayerNorm, one projection for queries, keys and values, and biases.
#include <fmt/core.h>

#include <cmath>

#include "families/family.h"
#include "families/gguf/rules.h"

namespace graft {
namespace {

constexpr ModuleNames kNames("transformer", "h", true,
                             {
                                 {Role::Embedding, "wte"},
                                 {Role::PositionEmbedding, "wpe"},
                                 {Role::MixerNorm, "ln_1"},
                                 {Role::QueryKeyValue, "attn.c_attn"},
                                 {Role::AttentionOutput, "attn.c_proj"},
                                 {Role::FeedForwardNorm, "ln_2"},
                                 {Role::Up, "mlp.c_fc"},
                                 {Role::Down, "mlp.c_proj"},
                                 {Role::FinalNorm, "ln_f"},
                             });

ModelSpec read_spec(const Config& config) {
  refuse_per_layer_config(config);
  if (config.flag("add_cross_attention", false)) {
    config.refuse("add_cross_attention", "but Graft runs decoders that have no encoder");
  }
  // transformers takes the other families' keys too, and lets them win.
  const Index hidden = config.size("hidden_size", config.size("n_embd", 768));
  const Index heads = config.size("num_attention_heads", config.size("n_head", 12));
  const Index blocks =
      config.size("num_hidden_layers", config.size("n_layer", 12, kMaxBlocks), kMaxBlocks);
  if (hidden % heads != 0) {
    config.refuse("n_head", fmt::format("and {} heads do not divide {} columns", heads, hidden));
  }

  AttentionSpec attention{.heads = heads,
                          .num_kv_heads = heads,
                          .head_size = hidden / heads,
                          .fused_projection = true,
                          .projection_bias = true,
                          .output_bias = true};
  const DenseFeedForwardSpec feed_forward{
      .width = config.size("n_inner", 4 * hidden),
      .function = read_nonlinearity(config, "activation_function", "gelu_new"),
      .gated = false,
      .bias = true};
  ModelSpec spec{
      .vocabulary = config.size("vocab_size", 50257),
      .hidden = hidden,
      .max_positions = config.size("max_position_embeddings", config.size("n_positions", 1024)),
      .learned_positions = true,
      .tied_head = config.flag("tie_word_embeddings", true),
      .norm = {static_cast<float>(config.positive("layer_norm_epsilon", 1e-5)), true}};

  const double scale =
      config.flag("scale_attn_weights", true) ? 1 / std::sqrt(attention.head_size) : 1;
  const bool by_depth = config.flag("scale_attn_by_inverse_layer_idx", false);
  for (Index depth = 1; depth <= blocks; ++depth) {
    attention.scale = static_cast<float>(by_depth ? scale / depth : scale);
    spec.blocks.push_back({attention, feed_forward});
  }
  return spec;
}

void write_keys(GgufWriting& out) {
  out.set_size("block_count", std::ssize(out.spec.blocks));
  out.set_size("context_length", out.spec.max_positions);
  out.set_size("embedding_length", out.spec.hidden);
  out.set_size("feed_forward_length", out.feed_forward().width);
  out.set_size("attention.head_count", out.attention().heads);
  out.set_number("attention.layer_norm_epsilon", out.spec.norm.epsilon);
}

void read_keys(GgufReading& in) {
  in.set("n_layer", in.blocks());
  in.set("n_positions", in.size("context_length"));
  in.set("n_ctx", in.size("context_length"));
  in.set("n_embd", in.size("embedding_length"));
  in.set("n_inner", in.size("feed_forward_length"));
  in.set("n_head", in.size("attention.head_count"));
  in.set("layer_norm_epsilon", in.number("attention.layer_norm_epsilon"));
}

const GgufFamily kGguf{
    .architecture = "gpt2",
    .model_type = "gpt2",
    .model_class = "GPT2LMHeadModel",
    .rules = {{write_keys, read_keys}},
};

}  // namespace

extern const Family kGpt2{read_spec, kNames, &kGguf};

}  // namespace graft

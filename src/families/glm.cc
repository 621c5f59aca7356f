// GLM-4: RoPE on neighbouring columns in half of each head, and a fused feed-forward. The later
// releases, `glm4`, also normalise each sublayer's output.
#include "families/gguf/rules.h"
#include "families/rotary_decoder.h"

namespace graft {
namespace {

constexpr ModuleNames kNames = kRotaryNames.with({
    {Role::MixerOutputNorm, "post_self_attn_layernorm"},
    {Role::FeedForwardOutputNorm, "post_mlp_layernorm"},
});

template <bool kOutputNorms>
ModelSpec read_spec(const Config& config) {
  const RotaryTraits traits{
      .vocabulary = 151552,
      .width = 13696,
      .blocks = 40,
      .max_positions = 131072,
      .num_kv_heads = 2,
      .head_size = 128,
      .epsilon = 1.5625e-7,
      .fused_feed_forward = true,
      .projection_bias = config.flag("attention_bias", true),
      .output_bias = false,
      .output_norms = kOutputNorms,
      .interleaved = true,
      .rope = {.rotary_fraction = 0.5},
  };
  return read_rotary_decoder(config, traits);
}

const GgufFamily kGguf{
    .architecture = "glm4",
    .model_type = "glm4",
    .model_class = "Glm4ForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kRope<10000>, kRopeColumns},
    .vocabulary = {.default_tokens = {{"eos", "<|endoftext|>"},
                                      {"eot", "<|user|>"},
                                      {"unk", "<|endoftext|>"},
                                      {"bos", "<|endoftext|>"}},
                   .preferred_pre_tokenizers = {"glm4", "chatglm-bpe"}},
};

}  // namespace

extern const Family kGlm{read_spec<false>, kNames};
extern const Family kGlm4{read_spec<true>, kNames, &kGguf};

}  // namespace graft

// How GGUF holds Llama 4. It has no keys for most of what is special about the attention, since
// llama.cpp assumes the releases' settings.
#include <algorithm>

#include "families/gguf/expert_rules.h"

namespace graft {
namespace {

constexpr std::string_view kWindow = "attention.sliding_window";
constexpr std::string_view kStep = "interleave_moe_layer_step";
constexpr Index kChunk = 8192;

void write_keys(GgufWriting& out) {
  write_shared_sizes(out);
  write_head_counts(out);
  out.set_size("feed_forward_length", out.config.size("intermediate_size_mlp", 16384));
  out.set_size(kStep, out.config.size(kStep, 1));
  write_expert_width(out);
  const auto is_chunked = [](const BlockSpec& block) {
    return std::get<AttentionSpec>(block.mixer).chunk > 0;
  };
  if (std::ranges::none_of(out.spec.blocks, is_chunked)) out.set_size(kWindow, 0);
}

void read_keys(GgufReading& in) {
  read_shared_sizes(in);
  read_kv_heads(in);
  in.set_size("intermediate_size_mlp", in.uniform("feed_forward_length"));
  in.set_size("intermediate_size", in.uniform("expert_feed_forward_length"));
  in.set_size(kStep, in.size(kStep));
  // llama.cpp knows Maverick, which has no such norms, by its number of experts.
  in.set_flag("use_qk_norm", in.size("expert_count") != 128);

  const Index chunk = in.size(kWindow, kChunk);
  if (chunk != 0 && chunk != kChunk) in.refuse(kWindow, "but must be 0 or 8192 in this family");
  in.set_size("attention_chunk_size", kChunk);
  in.set_flag("attn_temperature_tuning", chunk != 0);
  in.set_size("floor_scale", kChunk);
  in.set_number("attn_scale", 0.1);
  if (chunk == 0) {
    in.set_texts("layer_types", std::vector<std::string>(in.blocks(), "full_attention"));
  }
}

}  // namespace

extern const GgufFamily kLlama4Gguf{
    .architecture = "llama4",
    .model_type = "llama4_text",
    .model_class = "Llama4ForCausalLM",
    .rules = {{write_keys, read_keys},
              kHeadSize,
              kVocabularySize,
              kBiases,
              kRope<500000>,
              kRopeColumns,
              kRopeDivisors,
              kRopeBlocks,
              kLocalExperts},
    .vocabulary = {.preferred_pre_tokenizers = {"llama4"}},
    .often_wrapped = true,
};

}  // namespace graft

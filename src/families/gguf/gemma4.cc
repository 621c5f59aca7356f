// How GGUF holds Gemma 4, whose sizes differ from block to block.
#include <algorithm>

#include "families/gguf/expert_rules.h"
#include "families/gguf/gemma_rules.h"

namespace graft {
namespace {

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
  in.set_text("rope_parameters.full_attention.rope_type", "proportional");
  in.set_number("rope_parameters.full_attention.partial_rotary_factor",
                fraction_of(2 * (still - divisors.begin()), head_size));
}

// Blocks whose sizes differ from these are caught by their tensors' shapes.
void read_keys(GgufReading& in) {
  read_shared_sizes(in);
  const std::vector<Index> slides = read_windows(in, 6, 0);
  const std::size_t first_full =
      std::min<std::size_t>(std::ranges::find(slides, 0) - slides.begin(), slides.size() - 1);
  const std::vector<Index> widths = in.per_block("feed_forward_length");
  in.set_size("intermediate_size", widths.front());
  in.set_flag("use_double_wide_mlp", widths.back() != widths.front());
  const std::vector<Index> num_kv_heads = in.per_block("attention.head_count_kv");
  in.set_size("num_key_value_heads",
              num_kv_heads[std::ranges::max_element(slides) - slides.begin()]);
  in.set_size("num_global_key_value_heads", num_kv_heads[first_full]);
  in.set_flag("attention_k_eq_v",
              !in.file().contains("blk." + std::to_string(first_full) + ".attn_v.weight"));
  in.set_size("num_kv_shared_layers", in.size("attention.shared_kv_layers", 0));

  const Index width = in.size("embedding_length_per_layer_input", 0);
  in.set_size("hidden_size_per_layer_input", width);
  if (width > 0) {
    in.set_size("vocab_size_per_layer_input",
                in.file().get("per_layer_token_embd.weight").shape.front());
  }

  const Index full = read_head_size(in);
  const Index sliding = in.size("attention.key_length_swa");
  in.set_size("global_head_dim", full);
  in.set_size("head_dim", sliding);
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
  in.set_flag("enable_moe_block", true);
  in.set_size("num_experts", count);
  in.set_size("top_k_experts", chosen);
  in.set_size("moe_intermediate_size", width);
}

}  // namespace

extern const GgufFamily kGemma4Gguf{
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

}  // namespace graft

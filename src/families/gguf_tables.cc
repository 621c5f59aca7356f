#include <algorithm>

#include "families/gguf_family.h"
#include "families/gguf_rules.h"

namespace graft {

using namespace gguf_rules;
using enum VocabularyRecipe::Source;
using enum VocabularyRecipe::SpacePrefix;

//// llama
extern const GgufFamily kLlamaGguf{
    .architecture = "llama",
    .model_types = {"llama", "mistral", "ministral"},
    .model_class = "LlamaForCausalLM",
    .rules = {kSizes, kHeadSize, kVocabularySize, kBiases, kRope<10000>, kRopeColumns,
              kRopeDivisors},
    .vocabulary = llama_vocabulary(),
    .pairs_neighbours = true,
    .named_wrapper = "mistral3",
};

//// qwen2
extern const GgufFamily kQwen2Gguf{
    .architecture = "qwen2",
    .model_types = {"qwen2"},
    .model_class = "Qwen2ForCausalLM",
    .rules = {kSizes, kStatedHeadSize, kRope<10000>, kReadRopeColumns},
    .vocabulary = {.sources = {Pieces, Merges}},
};

//// qwen3
extern const GgufFamily kQwen3Gguf{
    .architecture = "qwen3",
    .model_types = {"qwen3"},
    .model_class = "Qwen3ForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kRope<10000>, kReadRopeColumns},
    .vocabulary = {.sources = {Pieces, Merges}},
};

//// gpt2
namespace {

void write_gpt2_keys(GgufWriting& out) {
  out.set_size("block_count", std::ssize(out.spec.blocks));
  out.set_size("context_length", out.spec.max_positions);
  out.set_size("embedding_length", out.spec.hidden);
  out.set_size("feed_forward_length", out.feed_forward().width);
  out.set_size("attention.head_count", out.attention().heads);
  out.set_number("attention.layer_norm_epsilon", out.spec.norm.epsilon);
}

void read_gpt2_keys(GgufReading& in) {
  in.set_size("n_layer", in.blocks());
  in.set_size("n_positions", in.size("context_length"));
  in.set_size("n_ctx", in.size("context_length"));
  in.set_size("n_embd", in.size("embedding_length"));
  in.set_size("n_inner", in.size("feed_forward_length"));
  in.set_size("n_head", in.size("attention.head_count"));
  in.set_number("layer_norm_epsilon", in.number("attention.layer_norm_epsilon"));
}

}  // namespace

extern const GgufFamily kGpt2Gguf{
    .architecture = "gpt2",
    .model_types = {"gpt2"},
    .model_class = "GPT2LMHeadModel",
    .rules = {{write_gpt2_keys, read_gpt2_keys}},
};

//// smollm3
namespace {

constexpr std::string_view kRopePattern = "attention.rope_pattern";

// What llama.cpp runs, whatever the file says.
std::vector<Index> usual_rope_pattern(Index blocks) {
  std::vector<Index> turns;
  for (Index block = 1; block <= blocks; ++block) turns.push_back(block % 4 != 0 ? 1 : 0);
  return turns;
}

void write_rope_pattern(GgufWriting& out) {
  std::vector<Index> turns;
  for (std::size_t block = 0; block < out.spec.blocks.size(); ++block) {
    turns.push_back(out.attention(block).rope >= 0 ? 1 : 0);
  }
  if (turns != usual_rope_pattern(std::ssize(turns))) {
    out.ignored.emplace_back("'no_rope_layers', and leaves RoPE out of every fourth block");
  }
  out.set(kRopePattern, GgufValue::array(GgufType::Bool, turns));
}

void read_rope_pattern(GgufReading& in) {
  in.set_sizes("no_rope_layers",
               in.has(kRopePattern) ? in.per_block(kRopePattern) : usual_rope_pattern(in.blocks()));
}

}  // namespace

extern const GgufFamily kSmolLm3Gguf{
    .architecture = "smollm3",
    .model_types = {"smollm3"},
    .model_class = "SmolLM3ForCausalLM",
    .rules = {kSizes,
              kStatedHeadSize,
              kVocabularySize,
              kBiases,
              kRope<2000000>,
              kRopeColumns,
              {write_rope_pattern, read_rope_pattern}},
    .vocabulary = llama_vocabulary(),
    .pairs_neighbours = true,
};

//// phi3
namespace {

void write_phi3_keys(GgufWriting& out) {
  out.set_number("rope.freq_base", rope_base(out.config, 10000));
  const Index window = out.attention().window;
  out.set_size("attention.sliding_window", window);
  if (window > 0 && window < out.spec.max_positions) {
    out.ignored.push_back("'sliding_window', which tells beyond " + std::to_string(window) +
                          " tokens");
  }
}

void read_phi3_keys(GgufReading& in) {
  in.set_text("rope_parameters.rope_type", "default");
  in.set_number("rope_parameters.rope_theta", in.number("rope.freq_base", 10000));
  if (const Index window = in.size("attention.sliding_window", 0); window > 0) {
    in.set_size("sliding_window", window);
  }
}

}  // namespace

extern const GgufFamily kPhi3Gguf{
    .architecture = "phi3",
    .model_types = {"phi3"},
    .model_class = "Phi3ForCausalLM",
    .rules = {kSizes, kStatedHeadSize, {write_phi3_keys, read_phi3_keys}, kRopeColumns, kLongRope},
    .vocabulary = {.sources = {MergesIfByteLevelClass, PiecesAndJsonTokens}},
};

//// glm4
extern const GgufFamily kGlm4Gguf{
    .architecture = "glm4",
    .model_types = {"glm4"},
    .model_class = "Glm4ForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kRope<10000>, kRopeColumns},
    .vocabulary = {.default_tokens = {{"eos", "<|endoftext|>"},
                                      {"eot", "<|user|>"},
                                      {"unk", "<|endoftext|>"},
                                      {"bos", "<|endoftext|>"}},
                   .preferred_pre_tokenizers = {"glm4", "chatglm-bpe"}},
};

//// gemma
namespace {

constexpr std::string_view kWindow = "attention.sliding_window";
constexpr std::string_view kWindowPattern = "attention.sliding_window_pattern";

// The converter takes the base for granted, so it is written only where that would be wrong.
constexpr GgufRule kUnusualRope = {
    [](GgufWriting& out) {
      const Config settings = rope_settings(out.config);
      if (rope_base(out.config, 10000) != 10000 || settings.has("factor")) {
        write_rope(out, 10000);
      }
    },
    [](GgufReading& in) { read_rope(in); }};

// Every `period`th block has no window.
std::vector<Index> window_pattern(Index blocks, Index period) {
  std::vector<Index> slides;
  for (Index block = 1; block <= blocks; ++block) {
    slides.push_back(period == 0 || block % period != 0 ? 1 : 0);
  }
  return slides;
}

// The pattern is written unless it has the `usual` period, which llama.cpp assumes.
void write_windows(GgufWriting& out, std::optional<Index> usual) {
  std::vector<Index> slides;
  Index window = 0;
  for (std::size_t block = 0; block < out.spec.blocks.size(); ++block) {
    window = std::max(window, out.attention(block).window);
    slides.push_back(out.attention(block).window > 0 ? 1 : 0);
  }
  out.set_size(kWindow, window > 0 ? window : out.config.size("sliding_window", 4096));
  if (!usual || slides != window_pattern(std::ssize(slides), *usual)) {
    out.set(kWindowPattern, GgufValue::array(GgufType::Bool, slides));
  }
}

std::vector<Index> read_windows(GgufReading& in, Index usual, Index usual_window) {
  const Index window = in.size(kWindow, usual_window);
  std::vector<Index> slides =
      in.is_list(kWindowPattern)
          ? in.per_block(kWindowPattern)
          : window_pattern(in.blocks(), window == 0 ? 1 : in.size(kWindowPattern, usual));
  std::vector<std::string> types;
  types.reserve(slides.size());
  for (const Index block : slides)
    types.emplace_back(block != 0 ? "sliding_attention" : "full_attention");
  in.set_texts("layer_types", types);
  if (window > 0) in.set_size("sliding_window", window);
  return slides;
}

// GGUF has no key for it. llama.cpp knows the one size that is unusual by its number of blocks.
void read_query_scale(GgufReading& in, Index unusual_blocks) {
  const Index heads = std::max<Index>(in.per_block("attention.head_count")[0], 1);
  in.set_size("query_pre_attn_scalar", in.blocks() == unusual_blocks
                                           ? in.size("embedding_length") / heads
                                           : read_head_size(in));
}

// Its key is the same in config.json.
void read_soft_cap(GgufReading& in, std::string_view key, double fallback) {
  in.set_null(key);
  if (const double cap = in.number(key, fallback); cap != 0) in.set_number(key, cap);
}

void write_gemma2_keys(GgufWriting& out) {
  out.set_number("attn_logit_softcapping", out.attention().soft_cap);
  out.set_number("final_logit_softcapping", out.spec.logit_soft_cap);
  if (out.attention().soft_cap == 0 || out.spec.logit_soft_cap == 0) {
    out.config.refuse(
        out.attention().soft_cap == 0 ? "attn_logit_softcapping" : "final_logit_softcapping",
        "but llama.cpp always caps this family's logits; export it with --format hf");
  }
  write_windows(out, 2);
}

void read_gemma2_keys(GgufReading& in) {
  read_soft_cap(in, "attn_logit_softcapping", 50);
  read_soft_cap(in, "final_logit_softcapping", 30);
  read_windows(in, 2, 4096);
  read_query_scale(in, 46);
}

// What Gemma 3 and 4 share: a RoPE for each kind of block, and an optional cap on the logits.
void write_two_ropes_and_cap(GgufWriting& out) {
  write_rope(out, 1e6);
  out.set_number("rope.freq_base_swa",
                 out.config.section("rope_parameters")
                     .section("sliding_attention")
                     .positive("rope_theta", out.config.positive("rope_local_base_freq", 10000)));
  if (out.spec.logit_soft_cap != 0)
    out.set_number("final_logit_softcapping", out.spec.logit_soft_cap);
}

void read_two_ropes_and_cap(GgufReading& in) {
  read_rope(in, "rope_parameters.full_attention");
  in.set_text("rope_parameters.sliding_attention.rope_type", "default");
  in.set_number("rope_parameters.sliding_attention.rope_theta",
                in.number("rope.freq_base_swa", 10000));
  read_soft_cap(in, "final_logit_softcapping", 0);
}

constexpr GgufRule kTwoRopesAndCap = {write_two_ropes_and_cap, read_two_ropes_and_cap};

constexpr GgufRule kGemma3Windows = {[](GgufWriting& out) { write_windows(out, 6); },
                                     [](GgufReading& in) {
                                       read_windows(in, 6, 0);
                                       read_query_scale(in, 62);
                                     }};

//// gemma4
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

void write_gemma4_keys(GgufWriting& out) {
  const std::size_t blocks = out.spec.blocks.size();
  write_sizes(out);
  write_windows(out, std::nullopt);
  write_per_block(out, "feed_forward_length", out.config.flag("use_double_wide_mlp", false),
                  [&](std::size_t block) { return out.feed_forward(block).width; });
  write_per_block(out, "attention.head_count_kv", false,
                  [&](std::size_t block) { return out.attention(block).key_heads; });
  out.set_size("embedding_length_per_layer_input", out.spec.per_layer_input.width);

  const Index shared = out.config.integer("num_kv_shared_layers", 0);
  out.set_size("attention.shared_kv_layers", shared);
  const Index own = static_cast<Index>(blocks) - shared;
  if (own < 2 ||
      (shared > 0 && (out.attention(own - 1).window != 0 || out.attention(own - 2).window == 0))) {
    out.config.refuse(
        "num_kv_shared_layers",
        "but llama.cpp takes shared keys from the last two blocks that have their own, "
        "one with a window and one without; export it with --format hf");
  }

  // The last block never has a window.
  const Index full = out.attention(blocks - 1).head_size;
  for (const std::string key :
       {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    out.set_size(key, full);
    out.set_size(key + "_swa", out.config.size("head_dim", 256));
  }
  // A pair that does not turn has its frequency divided away.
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
    in.refuse("rope.dimension_count", "but rope_freqs.weight does not say which of those turn");
  }
  in.set_text("rope_parameters.full_attention.rope_type", "proportional");
  in.set_number("rope_parameters.full_attention.partial_rotary_factor",
                share_of(2 * (still - divisors.begin()), head_size));
}

// Blocks whose sizes differ from these are caught by their tensors' shapes.
void read_gemma4_keys(GgufReading& in) {
  read_shared_sizes(in);
  const std::vector<Index> slides = read_windows(in, 6, 0);
  const std::size_t first_full =
      std::min<std::size_t>(std::ranges::find(slides, 0) - slides.begin(), slides.size() - 1);
  const std::vector<Index> widths = in.per_block("feed_forward_length");
  in.set_size("intermediate_size", widths.front());
  in.set_flag("use_double_wide_mlp", widths.back() != widths.front());
  const std::vector<Index> key_heads = in.per_block("attention.head_count_kv");
  in.set_size("num_key_value_heads", key_heads[std::ranges::max_element(slides) - slides.begin()]);
  in.set_size("num_global_key_value_heads", key_heads[first_full]);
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

}  // namespace

extern const GgufFamily kGemmaGguf{
    .architecture = "gemma",
    .model_types = {"gemma"},
    .model_class = "GemmaForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kUnusualRope},
    .vocabulary = {.sources = {Pieces}, .space_prefix = Off, .overrides = {{.end_of_turn = 107}}},
    .always_tied = true,
};

extern const GgufFamily kGemma2Gguf{
    .architecture = "gemma2",
    .model_types = {"gemma2"},
    .model_class = "Gemma2ForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kUnusualRope, {write_gemma2_keys, read_gemma2_keys}},
    .vocabulary = {.sources = {Pieces}, .space_prefix = Off},
    .always_tied = true,
};

extern const GgufFamily kGemma3Gguf{
    .architecture = "gemma3",
    .model_types = {"gemma3_text"},
    .model_class = "Gemma3ForCausalLM",
    .rules = {kSizes, kHeadSize, kBiases, kTwoRopesAndCap, kGemma3Windows},
    .vocabulary = {.sources = {Pieces, Merges}, .space_prefix = Off},
};

extern const GgufFamily kGemma4Gguf{
    .architecture = "gemma4",
    .model_types = {"gemma4_text", "gemma4_unified_text"},
    .model_class = "Gemma4ForCausalLM",
    .rules = {kBiases, kTwoRopesAndCap, {write_gemma4_keys, read_gemma4_keys}},
    .vocabulary = {.sources = {JsonAsPiecesWithMerges},
                   .space_prefix = Off,
                   .overrides = {{.adds_begin = true}},
                   .visible_tokens = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
                                      "<|tool_response>", "<tool_response|>", "<|\"|>"}},
};

}  // namespace graft

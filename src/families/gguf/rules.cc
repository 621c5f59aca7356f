#include "families/gguf/rules.h"

#include <algorithm>

namespace graft {
namespace {

void write_head_size(GgufWriting& out) {
  out.set_size("attention.key_length", out.attention().head_size);
  out.set_size("attention.value_length", out.attention().head_size);
}

void set_head_size(GgufReading& in) { in.set("head_dim", read_head_size(in)); }

}  // namespace

void write_shared_sizes(GgufWriting& out) {
  out.set_size("block_count", std::ssize(out.spec.blocks));
  // Not the spec's, which YaRN extends.
  out.set_size("context_length",
               out.config.size("max_position_embeddings", out.spec.max_positions));
  out.set_size("embedding_length", out.spec.hidden);
  out.set_number("attention.layer_norm_rms_epsilon", out.spec.norm.epsilon);
}

void write_head_counts(GgufWriting& out) {
  out.set_size("attention.head_count", out.attention().heads);
  out.set_size("attention.head_count_kv", out.attention().num_kv_heads);
}

void write_sizes(GgufWriting& out) {
  write_shared_sizes(out);
  write_head_counts(out);
  out.set_size("feed_forward_length", out.feed_forward().width);
}

void read_kv_heads(GgufReading& in) {
  in.set("num_key_value_heads",
         in.uniform("attention.head_count_kv", in.uniform("attention.head_count")));
}

void read_shared_sizes(GgufReading& in) {
  in.set("num_hidden_layers", in.blocks());
  in.set("max_position_embeddings", in.size("context_length"));
  in.set("hidden_size", in.size("embedding_length"));
  in.set("num_attention_heads", in.uniform("attention.head_count"));
  in.set("rms_norm_eps", in.number("attention.layer_norm_rms_epsilon"));
}

Index read_head_size(GgufReading& in) {
  const Index heads = std::max<Index>(in.per_block("attention.head_count")[0], 1);
  const Index size = in.size("attention.key_length", in.size("embedding_length") / heads);
  if (in.size("attention.value_length", size) != size) {
    in.refuse("attention.value_length", "but this family's values are as long as its keys");
  }
  // Ollama's converter repeats it.
  if (in.size("attention.head_dim", size) != size)
    in.refuse("attention.head_dim", "but must be the length of a key");
  return size;
}

std::vector<Index> all_but_every(Index blocks, Index period) {
  std::vector<Index> pattern(blocks, 1);
  for (Index block = period; period > 0 && block <= blocks; block += period) pattern[block - 1] = 0;
  return pattern;
}

std::vector<std::string> layer_types(const std::vector<Index>& pattern, const char* type) {
  std::vector<std::string> types;
  for (const Index block : pattern) types.emplace_back(block != 0 ? type : "full_attention");
  return types;
}

VocabularyRecipe llama_vocabulary() {
  using enum VocabularyRecipe::Source;
  // The converter knows Code Llama, and SmolLM2 with the small Granites, by their sizes.
  return {.sources = {Pieces, JsonAsPieces, Merges},
          .space_prefix = VocabularyRecipe::SpacePrefix::FromConfig,
          .overrides = {{.if_size = 32016, .end_of_turn = 32010},
                        {.if_size = 49152, .adds_begin = false}}};
}

const GgufRule kSizes = {write_sizes, [](GgufReading& in) {
                           read_shared_sizes(in);
                           in.set("intermediate_size", in.uniform("feed_forward_length"));
                           read_kv_heads(in);
                         }};

const GgufRule kHeadSize = {write_head_size, set_head_size};

const GgufRule kStatedHeadSize = {[](GgufWriting& out) {
                                    if (out.config.has("head_dim")) write_head_size(out);
                                  },
                                  set_head_size};

// The embedding's shape is what counts.
const GgufRule kVocabularySize = {
    [](GgufWriting& out) { out.set_size("vocab_size", out.spec.vocabulary); }, nullptr};

const GgufRule kBiases = {nullptr, [](GgufReading& in) {
                            in.set("attention_bias", in.any_block_has("attn_q.bias"));
                            if (in.file().contains("blk.0.ffn_up.bias")) in.set("mlp_bias", true);
                          }};

}  // namespace graft

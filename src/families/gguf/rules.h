#pragma once

#include "families/gguf/family.h"

// The rules that several families share.
namespace graft {

/// The sizes and the norm's epsilon of a model that follows Llama.
extern const GgufRule kSizes;
/// Its parts, for a family whose feed-forwards and KV heads differ from block to block.
void write_sizes(GgufWriting& out);
void write_shared_sizes(GgufWriting& out);
void write_head_counts(GgufWriting& out);
void read_shared_sizes(GgufReading& in);
void read_kv_heads(GgufReading& in);

/// The size of a head: always, or only if config.json states it.
extern const GgufRule kHeadSize;
extern const GgufRule kStatedHeadSize;
extern const GgufRule kVocabularySize;
/// `attention_bias` and `mlp_bias`, which show only in the tensors.
extern const GgufRule kBiases;

// RoPE (rope.cc).

/// The base, with linear or YaRN scaling, for a family whose configs may leave it at `Base`.
void write_rope(GgufWriting& out, double default_base);
void read_rope(GgufReading& in, const std::string& section = "rope_parameters");
template <int Base>
inline constexpr GgufRule kRope = {[](GgufWriting& out) { write_rope(out, Base); },
                                   [](GgufReading& in) { read_rope(in); }};

/// How many of a head's columns rotate. The second is for a family whose converter leaves it out.
extern const GgufRule kRopeColumns;
extern const GgufRule kReadRopeColumns;
/// Llama 3's scaling, as a tensor of divisors.
extern const GgufRule kRopeDivisors;
/// LongRoPE's two tensors of divisors.
extern const GgufRule kLongRope;
/// Which blocks have RoPE: `no_rope_layers`.
extern const GgufRule kRopeBlocks;

/// The section of a config that holds the RoPE of its blocks without a window.
Config rope_settings(const Config& config);
double rope_base(const Config& config, double default_base);

/// A factor that, times `whole` and rounded down, gives `part`.
double fraction_of(Index part, Index whole);

Index read_head_size(GgufReading& in);

/// 1 for each block, but 0 for every `period`th, unless that is 0.
std::vector<Index> all_but_every(Index blocks, Index period);

/// `type` where `pattern` is not 0, and "full_attention" elsewhere.
std::vector<std::string> layer_types(const std::vector<Index>& pattern, const char* type);

/// The tokenizer of the converter's class for Llama, which others inherit.
VocabularyRecipe llama_vocabulary();

}  // namespace graft

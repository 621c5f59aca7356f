#pragma once

#include "families/gguf/rules.h"

// What the mixtures of experts share.
namespace graft {

/// "expert_gating_func".
inline constexpr Index kSoftmaxScores = 1;
inline constexpr Index kSigmoidScores = 2;

/// kSizes, for a family whose `intermediate_size` need not be any block's. A config without one has
/// `default_width`, and 0 leaves it out.
void write_sparse_sizes(GgufWriting& out, Index default_width);
void read_sparse_sizes(GgufReading& in);
template <int DefaultWidth>
inline constexpr GgufRule kSparseSizes = {
    [](GgufWriting& out) { write_sparse_sizes(out, DefaultWidth); }, read_sparse_sizes};

/// How many experts there are, and how many a token takes.
void write_expert_counts(GgufWriting& out);
void read_expert_counts(GgufReading& in, std::string_view config_key);
/// With the counts under `num_local_experts`.
extern const GgufRule kLocalExperts;

void write_expert_width(GgufWriting& out);
/// As llama.cpp takes it, also from the files that do not state it.
Index read_expert_width(GgufReading& in);

/// For a family whose experts have the feed-forward length.
void read_repeated_width(GgufReading& in);

/// The routing that DeepSeek began: leading dense blocks, shared experts, groups and a scale.
void write_grouped_experts(GgufWriting& out);
void read_grouped_experts(GgufReading& in);

/// For a family whose scores are always sigmoids.
extern const GgufRule kSigmoidRouting;

/// The second norm of a block has the name that Gemma gives to another.
inline constexpr GgufName kNormAfterAttention = {Role::FeedForwardNorm, "post_attention_norm"};

/// Qwen3.5's table, with or without experts, which later Qwens add to.
GgufFamily qwen35_gguf(std::string_view architecture, std::string_view model_type,
                       std::string_view model_class, bool has_experts);

}  // namespace graft

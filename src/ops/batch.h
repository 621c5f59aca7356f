#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/operations.h"
#include "base/token.h"
#include "ops/module.h"

namespace graft {

/// What one block keeps of the tokens that it has seen. What it has no use for is absent.
struct BlockKvCache {
  /// In pages, with a row for each token, in the compute type.
  Matrix keys;
  Matrix values;
  Matrix index_keys;
  /// With a row for each sequence, in f32: Gated DeltaNet's state, and convolutions' last inputs.
  Matrix memory;
  Matrix mixer_inputs;
  Matrix ngram_inputs;
};

/// Consecutive sequences of a batch that have the same adapter, or none.
struct Segment {
  Range tokens;
  Range outputs;
  /// By the modules' keys.
  std::span<const Lora> loras;

  Lora lora_of(const Module& module) const {
    return module.key < loras.size() ? loras[module.key] : Lora{};
  }
};

/// How many of a sequence's tokens a pass needs: the last labelled one, and any after it, predict
/// nothing.
Index predicting_tokens(std::span<const TokenId> labels);

/// A micro-batch or a step of generation: its tokens, flat and never padded, and which of them are
/// asked about.
struct Batch {
  std::vector<TokenId> tokens;
  std::vector<std::int32_t> positions;
  std::vector<Span> spans;
  /// For each span, the length of its whole sequence, of which the pass may hold only a part.
  std::vector<Index> sequence_lengths;
  /// For each span, its sequence's tokens that are in the KV cache.
  std::vector<std::span<const TokenId>> earlier_tokens;
  /// Without a KV cache: for each span in turn, the row of each of its positions, those of its past
  /// too.
  std::vector<std::int32_t> sequence_rows;

  /// The rows that reach the head, ascending, and for a loss the token that follows each.
  std::vector<std::int32_t> output_rows;
  std::vector<TokenId> labels;

  /// When generating: each block's KV cache, and the row of it that each token fills.
  std::span<const BlockKvCache> cache;
  std::vector<std::int32_t> cache_rows;
  /// They cover all tokens. An adapter that trains has at most one.
  std::vector<Segment> segments;
  /// The adapter of the sequences that are added next.
  std::span<const Lora> adapter;

  /// LoRA's dropout, with a key for each token and each output.
  float dropout = 0;
  std::vector<std::uint64_t> token_keys;
  std::vector<std::uint64_t> output_keys;

  /// Keeps the tokens at a sequence's end that predict nothing, for a loss that counts them.
  bool whole_sequences = false;

  Index size() const { return std::ssize(tokens); }
  /// Whether some span has a past in the rows of others.
  bool has_branches() const { return sequence_rows.size() > tokens.size(); }

  /// Empties it, but keeps its memory and its settings.
  void clear();

  /// Adds a sequence to train or score. `sequence_labels` are unshifted, with kNoLabel for none.
  /// `key` makes its dropout the same wherever in a batch it lands. Its first `shared` tokens,
  /// which predict nothing, are those of the sequence added before it, and get no rows of their
  /// own.
  void add_labelled(std::span<const TokenId> sequence, std::span<const TokenId> sequence_labels,
                    std::uint64_t key = 0, Index shared = 0);

  /// Adds the `count` tokens of a sequence that follow its first `past`, which are in the KV cache.
  /// The sequence's last token is an output. `sequence` and `pages` must outlive the pass.
  void add_cached(std::span<const TokenId> sequence, Index past, Index count, Indices pages,
                  Index state_row = 0);

  /// Makes an output of each of the last span's tokens.
  void output_last_span();

 private:
  void begin_segment();
  void end_segment();
};

}  // namespace graft

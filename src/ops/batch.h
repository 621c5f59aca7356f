#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/operations.h"
#include "base/token.h"

namespace graft {

/// One attention layer's pages of keys and values, each [rows, key_heads * head_size].
struct KeyValueCache {
  Matrix keys;
  Matrix values;
};

/// The tokens of one pass, flat and never padded, and which of them are asked about.
struct Batch {
  std::vector<TokenId> tokens;
  std::vector<std::int32_t> positions;
  std::vector<Span> spans;
  /// For each span, the length of its whole sequence, of which the pass may hold only a part.
  std::vector<Index> sequence_lengths;

  /// The rows that reach the head, ascending, and for a loss the token that follows each.
  std::vector<std::int32_t> output_rows;
  std::vector<TokenId> labels;

  /// When generating: each block's cache, and the row of it that each token fills.
  std::span<const KeyValueCache> cache;
  std::vector<std::int32_t> cache_rows;

  /// LoRA's dropout, with a key for each token and each output.
  float dropout = 0;
  std::vector<std::uint64_t> token_keys;
  std::vector<std::uint64_t> output_keys;

  Index size() const { return std::ssize(tokens); }

  /// Empties it, but keeps its memory and its settings.
  void clear();

  /// Adds a sequence to train or score. `sequence_labels` are unshifted, with kNoLabel for none.
  /// `key` makes its dropout the same wherever in a batch it lands.
  void add_labelled(std::span<const TokenId> sequence, std::span<const TokenId> sequence_labels,
                    std::uint64_t key = 0);

  /// Adds the `count` tokens of a sequence that follow its first `past`, which are in the cache.
  /// The sequence's last token is an output. `pages` must outlive the pass.
  void add_cached(std::span<const TokenId> sequence, Index past, Index count, Indices pages);
};

}  // namespace graft

#pragma once

#include "ops/ops.h"

namespace graft {

/// How the last few tokens pick rows of a table. Each length from 2 on has equally many hashes.
/// The numbers must outlive the pass.
struct NgramHashes {
  /// One for each token of the longest n-gram, the newest first.
  std::span<const std::int64_t> multipliers;
  /// Each hash's number of rows, and its first.
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> offsets;
  /// Nothing before this token counts, and it stands in for what is missing.
  TokenId end_token = 0;
};

/// For each token, the rows that its hashes pick, side by side. The table's parts, if it has any,
/// are runs of its rows.
Value embed_ngrams(Pass& pass, const Module& table, const NgramHashes& hashes);

}  // namespace graft

#pragma once

// One thread's part of attention: blocks of up to kQueryBlock queries that read one KV head. A
// block takes all heads of a token before the next token, which shares the keys among them and
// wastes less above the diagonal.

#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu {

inline Index group_size(const Attention& op) { return op.heads() / op.num_kv_heads(); }

/// What a query has made of some keys. In a row of partial sums these follow the values.
struct Softmax {
  float max = 0;
  float total = 0;
};
inline constexpr Index kSoftmaxCols = 2;

/// A query that saw nothing gives zeros.
void write_output(const Kernels& kernels, const Attention& op, Index row, Index head, Row sums,
                  Softmax softmax);

/// Which of its gradients a task takes from a block of queries. Each sum keeps its order under any
/// such division, so this one may follow the threads.
struct BackwardPart {
  bool queries = true;
  bool keys = true;
  /// Of each `ways` pages, the one at `way`.
  Index way = 0;
  Index ways = 1;

  bool has_page_of(Index key) const { return key / kPageTokens % ways == way; }
};

/// Blocks that meet each page of keys one after the other, so that it is fetched and packed once.
/// No sum depends on which blocks go together.
struct QueryBlocks {
  /// As many as take about half of a second cache of 1 MiB.
  static Index max_count(const Attention& op);
  static Index bytes(const Attention& op);

  const Kernels& kernels;
  const Attention& op;
  const Span& span;
  Index kv_head = 0;
  /// The blocks are `first`, `first + step` and so on, below `end`.
  Index first = 0;
  Index step = 1;
  Index end = 0;
  std::byte* memory = nullptr;

  /// With several parts it writes `partial`, which has a row for each of the span's tokens, heads
  /// and parts.
  void forward(Index part, Index parts, const Matrix& partial) const;

  /// Does the part `work`: writes the queries' gradient, and adds to dk and dv, which are f32 and
  /// one head of the span. `sink_terms`, if given, gets each token's and head's term of the sinks'
  /// gradient.
  void backward(const AttentionBackward& gradients, const BackwardPart& work, const Matrix& dk,
                const Matrix& dv, const Matrix& sink_terms) const;
};

}  // namespace graft::cpu

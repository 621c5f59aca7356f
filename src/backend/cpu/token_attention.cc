#include "backend/cpu/token_attention.h"

#include <limits>

#include "backend/cpu/attention_keys.h"

namespace graft::cpu {

Index TokenAttention::parts(const Attention& op, const Span& span) {
  constexpr Index kMaxParts = 32;
  const Index pages = span.past / kPageTokens + 1 - first_key(op, span.past) / kPageTokens;
  return std::min(pages, kMaxParts);
}

Index TokenAttention::bytes(const Attention& op) {
  return storage_bytes(DType::F32, op.heads() * (kPageTokens + op.head_size));
}

void TokenAttention::run(const Attention& op, const Span& span, Index part, const Matrix& partial,
                         std::byte* memory) const {
  const Index heads = op.heads();
  const Matrix scores = Matrix::dense(memory, DType::F32, heads, kPageTokens);
  const Matrix all_scores = Matrix::dense(memory, DType::F32, 1, scores.size());
  const Matrix q = Matrix::dense(all_scores.at(0, scores.size()), DType::F32, heads, op.head_size);
  const Matrix sums = partial.col_range(0, op.value_size());
  rows_.blend(row_of(op.q, span.begin), 1, row_of(q, 0), 0, q.size());
  for (Index head = 0; head < heads; ++head) {
    std::fill_n(partial.floats(head), partial.cols, 0.0F);
    partial.floats(head)[sums.cols] = std::numeric_limits<float>::lowest();
  }

  VisibleKeys visible(op, span, 1, 0, 1);
  const VisibleKeys::Pages pages = visible.narrow_to(part, parts(op, span));
  for (Index page = pages.begin; page < pages.end; ++page) {
    const KeyTile keys = visible.tile(page);
    if (keys.count == 0) continue;
    const Index row = span.key_row(keys.first);
    kernels_.score(q, op.k.row_range(row, keys.count), scores);
    if (op.soft_cap != 0) {
      rows_.activation({Nonlinearity::SoftCap, all_scores, {}, all_scores, op.soft_cap / op.scale},
                       0);
    }
    for (Index head = 0; head < heads; ++head) {
      float* softmax = sums.floats(head) + sums.cols;
      const float kept =
          kernels_.fold(scores.floats(head), keys.seen_by(0), op.scale, softmax[0], softmax[1]);
      if (kept != 1) rows_.blend(row_of(sums, head), kept, row_of(sums, head), 0, sums.cols);
    }
    kernels_.add_values(scores, op.v.row_range(row, keys.count), sums);
  }
}

}  // namespace graft::cpu

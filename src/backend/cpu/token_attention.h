#pragma once

#include "backend/cpu/kernels/token_attention.h"

namespace graft::cpu {

/// Attention of a span of one token, with all its heads at once, over one run of its pages.
class TokenAttention {
 public:
  TokenAttention(const Kernels& kernels, Isa isa)
      : rows_(kernels.row), kernels_(token_attention_kernels(isa)) {}

  /// With more heads to a KV head, blocks of queries fill their vectors and are quicker.
  static bool suits(const Attention& op, const Span& span) {
    constexpr Index kMaxHeadsToAKeyHead = 8;
    return span.length == 1 && op.heads() <= kMaxHeadsToAKeyHead * op.num_kv_heads();
  }

  static Index parts(const Attention& op, const Span& span);
  static Index bytes(const Attention& op);

  /// Each head's row of `partial` gets its sum of values, and then its softmax's maximum and total.
  void run(const Attention& op, const Span& span, Index part, const Matrix& partial,
           std::byte* memory) const;

 private:
  const RowKernels& rows_;
  TokenAttentionKernels kernels_;
};

}  // namespace graft::cpu

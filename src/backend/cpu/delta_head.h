#pragma once

#include <array>

#include "backend/cpu/kernels/delta.h"
#include "backend/recurrence.h"
#include "tensor/arena.h"

namespace graft::cpu {

/// The gated delta rule for one value head on one span, on the calling thread.
///
/// A chunk of tokens that finds the memory S writes corrections U to it. With K and Q its unit keys
/// and queries, A and P their faded scores against K, and `left` the fraction of S that each sees:
///
///     U = strength * (V - left * K S - A U)      solved row by row, since A is strictly lower
///     out = left * Q S + P U
///     next S = last left * S + (K, faded to the chunk's end)' U
class DeltaHead {
 public:
  struct DecayGradients {
    double log = 0;
    double bias = 0;
  };

  /// Of the `memory` that one head works in.
  static Index bytes(const DeltaRule& op);

  DeltaHead(const DeltaKernels& kernels, const DeltaRule& op, const Span& span, Index head,
            std::byte* memory);

  void forward();

  /// Writes this head's columns of dv, dstrength and ddecay. `dq` and `dk`, [tokens, key_size] in
  /// f32, get its part of the gradients at the unit queries and keys.
  DecayGradients backward(const DeltaRuleBackward& op, const Matrix& dq, const Matrix& dk);

 private:
  using PerToken = std::array<float, kChunkTokens>;

  struct Chunk {
    Index row = 0;
    Index count = 0;
    /// Whether S is zero, and whether nothing follows. Each spares some GEMMs.
    bool first = false;
    bool last = false;
    /// S.
    Matrix memory;
    /// K above Q.
    Matrix units;
    Matrix faded_keys;
    /// See DeltaKernels::fade_scores.
    Matrix shares;
    /// A above P.
    Matrix scores;
    Matrix corrections;
    PerToken strength{};
    /// After the bias.
    PerToken decay{};
    PerToken log_kept{};
    PerToken left{};
  };

  struct Factors {
    Matrix a;  // either layout
    Matrix b;  // from `take`
  };

  Matrix take(Index rows, Index cols);
  Chunk take_chunk(Index row, const Matrix& memory);
  void multiply(std::initializer_list<Factors> terms, const Epilogue& epilogue) const;
  Matrix transpose(const Matrix& from);
  Matrix zeros(Index rows, Index cols);
  void copy(const Matrix& from, const Matrix& to) const;
  void fade_and_add(const Matrix& from, float share, const Factors& term, const Matrix& to);
  float dot(const Matrix& left, const Matrix& right, Index row) const;

  PerToken read_tokens(Chunk& chunk) const;
  void correct(Chunk& chunk, const Matrix& out);
  void advance(const Chunk& chunk, const Matrix& next);
  void step();

  Matrix correct_backward(const DeltaRuleBackward& op, const Chunk& chunk, const Matrix& dmemory);
  PerToken chunk_backward(const DeltaRuleBackward& op, const Chunk& chunk, const Matrix& dmemory,
                          const Matrix& dq, const Matrix& dk);

  const DeltaKernels& kernels_;
  const DeltaRule& op_;
  const Span& span_;
  Index head_;
  Index key_size_;
  Index value_size_;
  Index end_;
  float rate_;
  Arena arena_;
};

}  // namespace graft::cpu

#pragma once

// What is compiled once for each instruction set. Everything here runs on the calling thread.

#include <span>

#include "backend/cpu/isa.h"
#include "backend/cpu/kernels/gemm.h"
#include "backend/operations.h"
#include "platform/arithmetic.h"

namespace graft::cpu {

/// Attention takes this many queries at a time, against at most one page of keys.
inline constexpr Index kQueryBlock = 64;

/// Keys down and queries across, so that a softmax needs no sums across a vector. Every row of a
/// tile, or of what is made from it, has room for kQueryBlock values or words.
struct ScoreTile {
  Matrix scores;  // [keys, whole vectors of queries], f32: q.k
  float scale = 1;
  /// [2, kQueryBlock]: a query sees key k if bit k % 32 of its word in row k / 32 is set. Null if
  /// every query sees every key.
  const std::uint32_t* seen = nullptr;
  /// The cap that the scores went through, in their own unit, before `scale`. 0 for none.
  float soft_cap = 0;
};

/// A query's softmax over the keys so far.
struct RunningSoftmax {
  float* maxima;
  float* totals;
  /// The same of the weights as rounded to bf16. Left alone in f32.
  float* rounded_totals;
  /// Written: they scale what was summed before.
  float* corrections;
};

/// dscores = scale * weights * (dweights - deltas), times the soft cap's slope.
struct ScoreGradient {
  const float* lse;
  const float* deltas;
  const float* dweights;
  /// Written, in the compute type, with a row for each key.
  std::byte* weights;
  std::byte* dscores;
  /// In bf16, the same again as a panel, whose words run along the keys.
  std::byte* dscore_panel;
};

struct SoftmaxKernels {
  /// One step of each query's running softmax. The weights are written as a panel.
  void (*fold_scores)(const ScoreTile& tile, const RunningSoftmax& softmax, std::byte* weights);
  void (*score_gradient)(const ScoreTile& tile, const ScoreGradient& op);
  void (*fold_logits)(const FoldLogits& op, Index row);
  void (*logit_gradient)(const LogitGradient& op, Index row);
};

/// Consecutive values of any stored type, at any address.
struct Row {
  std::byte* data = nullptr;
  DType type = DType::F32;

  explicit operator bool() const { return data != nullptr; }
};

inline Row row_of(const Matrix& matrix, Index row, Index col = 0) {
  return matrix ? Row{matrix.at(row, col), matrix.type} : Row{};
}

struct RowKernels {
  /// to = scale * from + keep * to. With `keep` 0, `to` is not read.
  void (*blend)(Row from, float scale, Row to, float keep, Index count);
  /// sums += left * right
  void (*add_products)(Row left, Row right, Row sums, Index count);
  float (*dot)(Row left, Row right, Index count);
  void (*norm)(const Norm& op, Index row);
  /// Only dx.
  void (*norm_backward)(const NormBackward& op, Index row);
  void (*rope)(const Rope& op, Index row);
  void (*activation)(const Activation& op, Index row);
  void (*activation_backward)(const ActivationBackward& op, Index row);
  void (*dropout)(const Dropout& op, Index row);
  void (*update)(const Update& op, Index first, Index count);
};

SoftmaxKernels softmax_kernels(Isa isa, DType compute);
RowKernels row_kernels(Isa isa);

struct Kernels {
  Kernels(Isa isa, DType compute_type)
      : compute(compute_type),
        gemm(gemm_kernels(isa, compute_type)),
        softmax(softmax_kernels(isa, compute_type)),
        row(row_kernels(isa)) {}

  DType compute;
  GemmKernels gemm;
  SoftmaxKernels softmax;
  RowKernels row;
};

/// Picks among a function's builds. One is null if the compiler's baseline already covers it.
template <class Function>
Function* build_for(Isa isa, Function* baseline, std::type_identity_t<Function*> avx2,
                    std::type_identity_t<Function*> avx512) {
  if (uses_any(isa, kAvx512) && avx512 != nullptr) return avx512;
  return uses_any(isa, kAvx2) && avx2 != nullptr ? avx2 : baseline;
}

#define GRAFT_BUILD_FOR(isa, name) \
  build_for(isa, &HWY_STATIC_DISPATCH(name), HWY_CHOOSE_AVX2(name), HWY_CHOOSE_AVX3(name))

}  // namespace graft::cpu

#pragma once

// The part of catalog.h that only generation uses.

#include "backend/operations.h"
#include "backend/sampling.h"

namespace graft::cuda {

struct LowRankWork {
  std::span<const LowRankUpdate> updates;
  Matrix inner;  // [updates * kMostRows, the largest rank], f32
};

/// A Gemm in bf16 with so few rows that reading its weights is most of the work.
struct SkinnyGemm {
  Matrix out;
  Term layer;
  Term lora;  // optional
  Matrix bias;
  float alpha = 1;
  bool accumulate = false;
};

/// GEMMs whose left factors have one shape. Their tiles of columns are numbered in turn.
struct SkinnyWork {
  /// A warp's columns, and the steps of the sum that it decodes at once.
  static constexpr int kWarpColumns = 16;
  static constexpr int kStep = 128;
  /// The rows of one tensor-core instruction. Up to so many, a block's warps split the sum.
  static constexpr int kFewRows = 8;
  /// Beyond, they share this many rows and each has its own columns, and blocks split the sum.
  static constexpr int kBlockRows = 64;
  static constexpr int kBlockColumns = 128;

  std::array<SkinnyGemm, 3> gemms;
  int count = 0;
  int splits = 1;
  Matrix partials;  // [splits * rows, tiles * kBlockColumns], f32
};

/// How much of each column of weights a warp copies to shared memory at once.
struct WeightStage {
  int values = 0;
  int bytes = 0;
  /// With room for whole lines of 16 bytes around them. An odd number of lines spreads the banks.
  int stride = 0;

  static constexpr WeightStage of(DType type) {
    constexpr int kLongBlock = 256;
    const BlockSize block = block_size(type);
    const int bytes = static_cast<int>(block.bytes) * kLongBlock / static_cast<int>(block.values);
    const int parts = bytes < kLongBlock ? 1 : 2;
    return {kLongBlock / parts, bytes / parts, ((bytes / parts + 30) / 16 | 1) * 16};
  }

  /// One stage is decoded while the next arrives.
  constexpr int warp_bytes() const { return 2 * SkinnyWork::kWarpColumns * stride; }
};

/// Each row is summarised in chunks first, so that a search reads only those that can matter.
struct SampleWork {
  static constexpr int kChunk = 256;
  /// Of a thread's histogram. One more float of shared memory passes on their sums.
  static constexpr int kBins = 32;

  Sample op;
  /// All [draws, chunks], f32. A mass is the sum of exp((logit - the chunk's maximum) / T).
  Matrix maxima;
  Matrix masses;
  Matrix plain_masses;  // with T = 1
};

// clang-format off
#define GRAFT_SERVING_KERNELS(X) \
  X(low_rank_down, LowRankWork) X(low_rank_up, LowRankWork) \
  X(skinny_few_rows, SkinnyWork) X(skinny_partials, SkinnyWork) X(skinny_sums, SkinnyWork) \
  X(grouped_skinny, GroupedGemm) \
  X(summarize_logits, SampleWork) X(sample, SampleWork)
// clang-format on

}  // namespace graft::cuda

#pragma once

// The part of catalog.h that only Hopper (sm_90) runs.

#include "backend/operations.h"

namespace graft::cuda {

/// What Hopper gives a block that asks.
inline constexpr int kHopperSharedBytes = 227 << 10;
/// wgmma and TMA keep matrices in lines of this size.
inline constexpr int kLineBytes = 128;
inline constexpr int kLineValues = kLineBytes / 2;

/// A CUtensorMap, which tells TMA of a matrix and of the boxes that it moves.
struct alignas(64) TensorMap {
  std::array<std::uint64_t, 16> words{};
};

/// A block's part of a GEMM.
struct HopperTile {
  static constexpr int kRows = 128;
  static constexpr int kCols = 256;
  /// Two warpgroups multiply, with the registers that the one which fetches gives up.
  static constexpr int kThreads = 3 * 128;
  /// The lines in a box of the right factor and of the output. The left factor's has kRows.
  static constexpr int kRightLines = 64;
  static constexpr int kOutLines = 16;
};

/// Several GEMMs in one launch, each the sum of its terms, rounded once.
struct HopperMatmul {
  /// Two blocks, one below the other, make a cluster and share the right factor.
  static constexpr int kCluster = 2;

  struct Factors {
    TensorMap a;
    TensorMap b;
  };

  struct Sum {
    TensorMap out;
    const float* bias = nullptr;
    /// For the kernels whose first term is in FP8. They fill whole tiles.
    const float* row_scales = nullptr;
    const float* col_scales = nullptr;
    int cols = 0;
    /// In tiles of a cluster. They are numbered through all sums.
    int down = 0;
    int across = 0;
    int first_term = 0;
    int end_term = 0;
    float alpha = 1;
    bool is_f32 = false;
    bool accumulate = false;
  };

  std::array<Factors, Gemm::kMaxTerms> terms;
  std::array<Sum, 4> sums;
  std::array<int, Gemm::kMaxTerms> depths{};
  int tiles = 0;
};

/// A GroupedGemm in bf16.
struct HopperGrouped {
  struct Factors {
    TensorMap a;
    std::span<const TensorMap> b;  // for each expert
    int depth = 0;
  };

  std::array<Factors, 3> terms;
  int term_count = 0;
  std::span<const std::int32_t> starts;
  Matrix out;
  float alpha = 1;
  Matrix bias;  // optional, [experts, n], f32
};

/// The factors of several terms, joined along their sum. Each row, or each column, becomes a line
/// of FP8 with a scale.
struct Fp8Rounding {
  /// The side of the square that a block turns.
  static constexpr int kPatch = 128;

  /// In bf16, with aligned rows, and whole runs along the sum and along their rows.
  std::array<Matrix, Gemm::kMaxTerms> parts;
  int count = 0;
  std::byte* lines = nullptr;
  Index stride = 0;
  float* scales = nullptr;
  /// For columns: the bits of each one's largest magnitude, which start as zeros.
  unsigned* maxima = nullptr;
};

// clang-format off
#define GRAFT_HOPPER_KERNELS(X) \
  X(hopper_matmul_by_columns, HopperMatmul) X(hopper_matmul_by_rows, HopperMatmul) \
  X(hopper_fp8_by_columns, HopperMatmul) X(hopper_fp8_by_rows, HopperMatmul) \
  X(round_rows_to_fp8, Fp8Rounding) X(round_columns_to_fp8, Fp8Rounding) \
  X(fp8_column_maxima, Fp8Rounding) \
  X(hopper_grouped_by_columns, HopperGrouped) X(hopper_grouped_by_rows, HopperGrouped) \
  X(hopper_flash_64, AttentionWork) X(hopper_flash_128, AttentionWork) \
  X(hopper_flash_256, AttentionWork) \
  X(hopper_flash_queries_64, AttentionGradient) X(hopper_flash_keys_64, AttentionGradient) \
  X(hopper_flash_queries_128, AttentionGradient) X(hopper_flash_keys_128, AttentionGradient) \
  X(hopper_flash_queries_256, AttentionGradient) X(hopper_flash_keys_256, AttentionGradient)
// clang-format on

}  // namespace graft::cuda

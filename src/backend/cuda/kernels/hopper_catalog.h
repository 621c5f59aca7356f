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

/// Several products in one launch, each the sum of its terms, rounded once.
struct HopperMatmul {
  /// A block's tile. Two blocks, one below the other, make a cluster and share the right factor.
  static constexpr int kRows = 128;
  static constexpr int kCols = 256;
  static constexpr int kCluster = 2;
  /// Eight warps multiply, and one fetches.
  static constexpr int kThreads = 9 * 32;
  /// The lines in a box of the right factor and of the output. The left factor's has kRows.
  static constexpr int kRightLines = 64;
  static constexpr int kOutLines = 16;

  struct Factors {
    TensorMap a;
    TensorMap b;
  };

  struct Sum {
    TensorMap out;
    const float* bias = nullptr;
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

  std::array<Factors, Product::kMaxTerms> terms;
  std::array<Sum, 4> sums;
  std::array<int, Product::kMaxTerms> depths{};
  int tiles = 0;
};

// clang-format off
#define GRAFT_HOPPER_KERNELS(X) \
  X(hopper_matmul_by_columns, HopperMatmul) X(hopper_matmul_by_rows, HopperMatmul) \
  X(hopper_flash_64, AttentionWork) X(hopper_flash_128, AttentionWork) \
  X(hopper_flash_256, AttentionWork) \
  X(hopper_flash_queries_64, AttentionGradient) X(hopper_flash_keys_64, AttentionGradient) \
  X(hopper_flash_queries_128, AttentionGradient) X(hopper_flash_keys_128, AttentionGradient) \
  X(hopper_flash_queries_256, AttentionGradient) X(hopper_flash_keys_256, AttentionGradient)
// clang-format on

}  // namespace graft::cuda

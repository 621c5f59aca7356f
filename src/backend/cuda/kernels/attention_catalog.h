#pragma once

// The part of catalog.h for attention.

#include <algorithm>

#include "backend/cuda/kernels/hopper_catalog.h"

namespace graft::cuda {

/// The operation's own, which to a kernel would each cost a long division.
struct HeadCounts {
  int keys = 0;
  /// Query heads for each KV head.
  int group = 0;
  int value_size = 0;

  static constexpr HeadCounts of(const Attention& op) {
    return {static_cast<int>(op.num_kv_heads()), static_cast<int>(op.heads() / op.num_kv_heads()),
            static_cast<int>(op.value_size())};
  }
};

/// Few queries with a long past leave most of a GPU idle, so their keys are dealt out in `splits`.
struct AttentionWork {
  Attention op;
  HeadCounts heads;
  int splits = 1;
  /// With several splits, each one's result, in f32: [tokens, heads * splits * value_size] and
  /// [tokens, heads * splits]. With one, the operation's own.
  Matrix out;
  Matrix lse;
};

/// What a query's softmax leaves for the backward pass. It is the size of an asynchronous copy.
struct alignas(16) QueryTotals {
  float log2_sum;
  /// dout . out
  float mean;
};

struct AttentionGradient {
  AttentionBackward op;
  HeadCounts heads;
  std::byte* totals = nullptr;  // for each token and head
  Matrix dsinks;                // optional, [tokens, heads], f32: each token's part

  constexpr QueryTotals* totals_of(Index token, Index head) const {
    return static_cast<QueryTotals*>(static_cast<void*>(totals)) +
           token * heads.keys * heads.group + head;
  }
};

enum class FlashPass : std::uint8_t { Forward, Queries, Keys };

/// A tensor-core attention kernel, for heads of up to `Width` values.
template <FlashPass Pass, int Width, bool Hopper>
struct FlashShape {
  static constexpr int kWidth = Width;
  static constexpr bool kHopper = Hopper;
  static constexpr bool kForward = Pass == FlashPass::Forward;
  static constexpr bool kWide = Width > 128;

  /// The queries, or the keys, that a block keeps. The backward pass leaves room for only one block
  /// on a multiprocessor, so that has eight warps.
  static constexpr int kKept = Hopper || !(kForward || kWide) ? 128 : 64;
  /// The others pass by this many at a time: as many as registers and shared memory take.
  static constexpr int kPassing = Hopper ? (Pass == FlashPass::Keys ? 64 : 128) /
                                               (kWide ? (Pass == FlashPass::Queries ? 4 : 2) : 1)
                                  : kForward ? (kWide ? 32 : 64)
                                             : 4096 / Width;
  /// Registers hold the keys' and values' gradients for this many columns.
  static constexpr int kGradientColumns = kWide ? Width / 2 : Width;

  static constexpr int kFetchers = Hopper ? 128 : 2 * kKept;
  static constexpr int kThreads = 2 * kKept + (Hopper ? kFetchers : 0);

  static constexpr int kKeptTiles = kForward ? 1 : 2;
  static constexpr int kKeptBytes = kKeptTiles * kKept * Width * 2;
  static constexpr int kStageBytes = 2 * kPassing * Width * 2;
  static constexpr int kStages =
      Hopper ? std::min(4, (kHopperSharedBytes - 2048 - kKeptBytes) / kStageBytes) : 2;
  static constexpr int kTileBytes = kKeptBytes + kStages * kStageBytes;
  static constexpr int kRingOffset =
      kTileBytes + (Pass == FlashPass::Keys ? kStages * kPassing * int{sizeof(QueryTotals)} : 0);
  static constexpr int kBytes = kRingOffset + (Hopper ? 16 * kStages : 0);
};

// clang-format off
#define GRAFT_ATTENTION_KERNELS(X) \
  X(attend, AttentionWork) X(merge_splits, AttentionWork) X(query_totals, AttentionGradient) \
  X(query_gradient, AttentionGradient) X(key_gradient, AttentionGradient) \
  X(flash_64, AttentionWork) X(flash_128, AttentionWork) X(flash_256, AttentionWork) \
  X(flash_queries_64, AttentionGradient) X(flash_keys_64, AttentionGradient) \
  X(flash_queries_128, AttentionGradient) X(flash_keys_128, AttentionGradient) \
  X(flash_queries_256, AttentionGradient) X(flash_keys_256, AttentionGradient)
// clang-format on

}  // namespace graft::cuda

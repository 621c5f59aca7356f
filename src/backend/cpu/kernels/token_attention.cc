#include "backend/cpu/kernels/token_attention.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/token_attention.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <array>
#include <limits>

#include "backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

constexpr int kKeys = 4;

// One head of kKeys rows of the KV cache. Rows that are missing repeat the last one.
template <DType Stored>
class HeadRows {
 public:
  HWY_INLINE HeadRows(const Matrix& rows, Index first, Index col)
      : bytes_ahead_(storage_bytes(Stored, kKeys * rows.row_stride)) {
    for (int i = 0; i < kKeys; ++i) {
      const Index at = std::min(first + i, rows.rows - 1) * rows.row_stride + col;
      starts_[i] = rows.data + storage_bytes(Stored, at);
    }
  }

  template <class Extent>
  HWY_INLINE void read(Index at, Extent extent, Floats (&to)[kKeys]) const {
#pragma GCC unroll 4
    for (int i = 0; i < kKeys; ++i) {
      prefetch(starts_[i], storage_bytes(Stored, at) + bytes_ahead_);
      to[i] = load({starts_[i], Stored}, at, extent);
    }
  }

 private:
  Index bytes_ahead_;
  std::array<std::byte*, kKeys> starts_{};
};

// Lane i is the sum of the lanes of sums[i], for the first kKeys.
HWY_INLINE Floats sum_each(const Floats (&sums)[kKeys]) {
  const auto pairs = [](Floats low, Floats high) GRAFT_LAMBDA {
    return hn::ConcatEven(FloatTag(), high, low) + hn::ConcatOdd(FloatTag(), high, low);
  };
  Floats all = pairs(pairs(sums[0], sums[1]), pairs(sums[2], sums[3]));
  for (Index lanes = kLanes; lanes > kKeys; lanes /= 2) all = pairs(all, all);
  return all;
}

template <DType Stored>
void score_from(const Matrix q, const Matrix keys, const Matrix scores) {
  const Index num_kv_heads = keys.cols / q.cols;
  const Index group = q.rows / num_kv_heads;
  for (Index key = 0; key < keys.rows; key += kKeys) {
    for (Index kv_head = 0; kv_head < num_kv_heads; ++kv_head) {
      const HeadRows<Stored> rows(keys, key, kv_head * q.cols);
      const Index last = (kv_head + 1) * group - 1;
      for (Index head = kv_head * group; head <= last; head += 2) {
        const std::array heads = {head, std::min(head + 1, last)};
        Floats sums[2][kKeys] = {{splat(0), splat(0), splat(0), splat(0)},
                                 {splat(0), splat(0), splat(0), splat(0)}};
        for_vectors(q.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
          Floats own[kKeys];
          rows.read(at, extent, own);
#pragma GCC unroll 2
          for (int h = 0; h < 2; ++h) {
            const Floats query = load(f32_row(q.floats() + heads[h] * q.row_stride), at, extent);
#pragma GCC unroll 4
            for (int i = 0; i < kKeys; ++i) sums[h][i] = hn::MulAdd(query, own[i], sums[h][i]);
          }
        });
#pragma GCC unroll 2
        for (int h = 0; h < 2; ++h) {
          store(sum_each(sums[h]), f32_row(scores.floats() + heads[h] * scores.row_stride), key,
                Part{kKeys});
        }
      }
    }
  }
}

float fold(float* scores, std::uint64_t seen, float scale, float& max, float& total) {
  const Row row = f32_row(scores);
  const Floats unseen = splat(-std::numeric_limits<float>::infinity());
  const Bits lane_bits = hn::Set(BitsTag(), 1) << hn::Iota(BitsTag(), 0);
  Floats maxima = splat(max);
  for (Index at = 0; at < kPageTokens; at += kLanes) {
    const Bits bits = hn::Set(BitsTag(), static_cast<std::uint32_t>(seen >> at));
    const Floats own = hn::IfThenElse(hn::RebindMask(FloatTag(), hn::TestBit(bits, lane_bits)),
                                      load(row, at), unseen);
    store(own, row, at);
    maxima = hn::Max(maxima, own);
  }
  maxima = hn::MaxOfLanes(FloatTag(), maxima);
  const auto weight_of = [&](Floats score) GRAFT_LAMBDA {
    return exp2((score - maxima) * splat(scale * kLog2E));
  };
  Floats totals = splat(0);
  for (Index at = 0; at < kPageTokens; at += kLanes) {
    const Floats weights = weight_of(load(row, at));
    store(weights, row, at);
    totals += weights;
  }
  const float correction = hn::GetLane(weight_of(splat(max)));
  max = hn::GetLane(maxima);
  total = correction * total + sum_of(totals);
  return correction;
}

// The weights beyond the last key are 0.
template <DType Stored>
void add_values_from(const Matrix weights, const Matrix values, const Matrix sums) {
  const Index num_kv_heads = values.cols / sums.cols;
  const Index group = sums.rows / num_kv_heads;
  for (Index key = 0; key < values.rows; key += kKeys) {
    for (Index kv_head = 0; kv_head < num_kv_heads; ++kv_head) {
      const HeadRows<Stored> rows(values, key, kv_head * sums.cols);
      for_vectors(sums.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
        Floats own[kKeys];
        rows.read(at, extent, own);
        for (Index head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          const Row row = f32_row(sums.floats() + head * sums.row_stride);
          const float* factors = weights.floats() + head * weights.row_stride + key;
          Floats sum = load(row, at, extent);
#pragma GCC unroll 4
          for (int i = 0; i < kKeys; ++i) sum = hn::MulAdd(splat(factors[i]), own[i], sum);
          store(sum, row, at, extent);
        }
      });
    }
  }
}

void score(const Matrix& q, const Matrix& keys, const Matrix& scores) {
  if (keys.type == DType::F32) return score_from<DType::F32>(q, keys, scores);
  score_from<DType::BF16>(q, keys, scores);
}

void add_values(const Matrix& weights, const Matrix& values, const Matrix& sums) {
  if (values.type == DType::F32) return add_values_from<DType::F32>(weights, values, sums);
  add_values_from<DType::BF16>(weights, values, sums);
}

TokenAttentionKernels make_token_attention_kernels() { return {score, fold, add_values}; }

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

TokenAttentionKernels token_attention_kernels(Isa isa) {
  return GRAFT_BUILD_FOR(isa, make_token_attention_kernels)();
}

}  // namespace graft::cpu
#endif

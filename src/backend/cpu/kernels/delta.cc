#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/delta.cc"
#include "backend/cpu/kernels/delta.h"

#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

static_assert(kChunkTokens % kLanes == 0, "a tile's row is whole vectors");

template <int Vectors, class Extent>
HWY_INLINE void sum_tap_columns(std::span<const Tap> taps, float* sums, Index col, Extent extent) {
  Floats totals[Vectors];
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) totals[v] = splat(0);
  for (const Tap& tap : taps) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Floats weights = load(f32_row(tap.weights), col + v * kLanes, extent);
      totals[v] = hn::MulAdd(load(tap.input, col + v * kLanes, extent), weights, totals[v]);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) store(totals[v], f32_row(sums), col + v * kLanes, extent);
}

void sum_taps(std::span<const Tap> taps, float* sums, Index count) {
  constexpr int kVectors = 4;
  Index col = 0;
  for (; col + kVectors * kLanes <= count; col += kVectors * kLanes) {
    sum_tap_columns<kVectors>(taps, sums, col, Whole{});
  }
  for_vectors(count - col, [&](Index at, auto extent)
                               GRAFT_LAMBDA { sum_tap_columns<1>(taps, sums, col + at, extent); });
}

template <int Vectors, class Extent>
HWY_INLINE void add_columns(const float* factors, Index step, const Matrix& rows, float* sums,
                            Index col, Extent extent) {
  Floats totals[Vectors];
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) totals[v] = load(f32_row(sums), col + v * kLanes, extent);
  const float* first = rows.floats() + col;
  for (Index j = 0; j < rows.rows; ++j) {
    const Floats factor = splat(factors[j * step]);
    const Row row = f32_row(first + j * rows.row_stride);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      totals[v] = hn::MulAdd(factor, load(row, v * kLanes, extent), totals[v]);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) store(totals[v], f32_row(sums), col + v * kLanes, extent);
}

void add_rows(const float* factors, Index step, const Matrix& rows, float* sums) {
  constexpr int kVectors = 8;
  Index col = 0;
  for (; col + kVectors * kLanes <= rows.cols; col += kVectors * kLanes) {
    add_columns<kVectors>(factors, step, rows, sums, col, Whole{});
  }
  for_vectors(rows.cols - col, [&](Index at, auto extent) GRAFT_LAMBDA {
    add_columns<1>(factors, step, rows, sums, col + at, extent);
  });
}

// The lanes of the vector at `col` whose tokens come before `token`. Others may hold anything.
HWY_INLINE auto before(Index token, Index col) {
  return hn::Iota(FloatTag(), static_cast<float>(col)) < splat(static_cast<float>(token));
}

HWY_INLINE Floats load_before(Index token, Row row, Index col) {
  return hn::IfThenElseZero(before(token, col), load(row, col));
}

// Running products, unlike differences of summed logarithms, lose nothing after a strong decay.
void fade_scores(const float* kept, const Matrix& shares, const Matrix& scores) {
  const Index count = shares.rows;
  for (Index col = 0; col < kChunkTokens; col += kLanes) {
    Floats share = splat(0);
    for (Index i = 0; i < count; ++i) {
      share *= splat(kept[i]);
      share = hn::IfThenElse(before(i, col), hn::IfThenZeroElse(share < splat(kForgotten), share),
                             hn::IfThenElseZero(before(i + 1, col), splat(1)));
      const Row keys = f32_row(scores.floats(i));
      const Row queries = f32_row(scores.floats(count + i));
      store(share, f32_row(shares.floats(i)), col);
      store(share * load_before(i, keys, col), keys, col);
      store(share * load_before(i + 1, queries, col), queries, col);
    }
  }
}

// kept[m] is a factor of each share with j < m <= i. Summing just those leaves nothing to cancel.
void fade_scores_backward(const Matrix& shares, const Matrix& scores, const Matrix& dscores,
                          const float* carried, float* dlog_kept) {
  const Index count = shares.rows;
  HWY_ALIGN float column_sums[kChunkTokens] = {};
  std::memcpy(column_sums, carried, count * sizeof(float));
  for (Index i = count - 1; i >= 0; --i) {
    const Row dkeys = f32_row(dscores.floats(i));
    const Row dqueries = f32_row(dscores.floats(count + i));
    Floats total = splat(0);
    for (Index col = 0; col < kChunkTokens; col += kLanes) {
      const Floats dkey = load_before(i, dkeys, col);
      const Floats dquery = load_before(i + 1, dqueries, col);
      Floats sums = load(f32_row(column_sums), col);
      sums = hn::MulAdd(dkey, load(f32_row(scores.floats(i)), col), sums);
      sums = hn::MulAdd(dquery, load(f32_row(scores.floats(count + i)), col), sums);
      store(sums, f32_row(column_sums), col);
      total += hn::IfThenElseZero(before(i, col), sums);
      const Floats share = load(f32_row(shares.floats(i)), col);
      store(share * dkey, dkeys, col);
      store(share * dquery, dqueries, col);
    }
    dlog_kept[i] = sum_of(total);
  }
}

DeltaKernels make_delta_kernels(Isa isa) {
  return {gemm_kernels(isa, DType::F32), row_kernels(isa), sum_taps, add_rows, fade_scores,
          fade_scores_backward};
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

DeltaKernels delta_kernels(Isa isa) { return GRAFT_BUILD_FOR(isa, make_delta_kernels)(isa); }

}  // namespace graft::cpu
#endif

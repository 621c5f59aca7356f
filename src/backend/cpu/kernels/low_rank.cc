#include "backend/cpu/kernels/low_rank.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/low_rank.cc"
#include <hwy/foreach_target.h>

#include <algorithm>

#include "backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

static_assert(kLanes <= LowRankUpdate::kReadableBeyond);

constexpr Index kBytesAhead = 4096;

template <DType Stored>
HWY_INLINE float dot(const float* x, std::byte* row, Index count) {
  constexpr int kChains = 4;
  Floats sums[kChains] = {splat(0), splat(0), splat(0), splat(0)};
  Index col = 0;
  for (; col + kChains * kLanes <= count; col += kChains * kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < kChains; ++i) {
      const Index at = col + i * kLanes;
      if (storage_bytes(Stored, i * kLanes) % 64 == 0) {
        prefetch(row, storage_bytes(Stored, at) + kBytesAhead);
      }
      sums[i] = hn::MulAdd(load(f32_row(x), at), load({row, Stored}, at), sums[i]);
    }
  }
  for_vectors(count - col, [&](Index at, auto extent) GRAFT_LAMBDA {
    sums[0] =
        hn::MulAdd(load(f32_row(x), col + at), load({row, Stored}, col + at, extent), sums[0]);
  });
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Lane i is the sum of the lanes of sums[i].
HWY_INLINE Floats sum_each(Floats (&sums)[kLanes]) {
#pragma GCC unroll 4
  for (Index count = kLanes / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (Index i = 0; i < count; ++i) {
      sums[i] = hn::ConcatEven(FloatTag(), sums[2 * i + 1], sums[2 * i]) +
                hn::ConcatOdd(FloatTag(), sums[2 * i + 1], sums[2 * i]);
    }
  }
  return sums[0];
}

// y += b u. A row of `b` is a vector or a few, so a vector of outputs is summed at once.
template <DType Stored>
HWY_INLINE void expand(const Matrix& b, const float* u, Row y) {
  const Index stride = storage_bytes(Stored, b.row_stride);
  const Index ahead = std::max(kBytesAhead / stride, 2 * kLanes) * stride;
  for_vectors(b.rows, [&](Index first, auto extent) GRAFT_LAMBDA {
    const Index last = std::is_same_v<decltype(extent), Whole> ? kLanes : b.rows - first - 1;
    Floats sums[kLanes];
#pragma GCC unroll 16
    for (Floats& sum : sums) sum = splat(0);
    for (Index col = 0; col < b.cols; col += kLanes) {
      const auto within = hn::FirstN(FloatTag(), std::min(kLanes, b.cols - col));
      const Floats factors = load(f32_row(u), col);
      std::byte* start = b.data + first * stride + storage_bytes(Stored, col);
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        std::byte* row = start + std::min(i, last) * stride;
        prefetch(row, ahead);
        sums[i] = hn::MulAdd(factors, hn::IfThenElseZero(within, load({row, Stored}, 0)), sums[i]);
      }
    }
    store(load(y, first, extent) + sum_each(sums), y, first, extent);
  });
}

template <DType Stored>
void update_from(const LowRankUpdate& update, float* memory) {
  const Index inputs = update.x.cols;
  const Index rank = update.a.rows;
  float* x = memory;
  float* u = memory + round_up(inputs, kLanes);
  for (Index at = 0; at < kBytesAhead; at += 64) prefetch(update.a.data, at);
  for (Index row = 0; row < update.x.rows; ++row) {
    const Row from = row_of(update.x, row);
    for_vectors(inputs, [&](Index at, auto extent)
                            GRAFT_LAMBDA { store(load(from, at, extent), f32_row(x), at); });
    std::fill(u + rank, u + round_up(rank, kLanes), 0.0F);
    for (Index i = 0; i < rank; ++i) u[i] = update.scale * dot<Stored>(x, update.a.at(i), inputs);
    expand<Stored>(update.b, u, row_of(update.y, row));
  }
}

void run_update(const LowRankUpdate& update, float* memory) {
  if (update.a.type == DType::F32) return update_from<DType::F32>(update, memory);
  update_from<DType::BF16>(update, memory);
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

LowRankKernel low_rank_kernel(Isa isa) { return GRAFT_BUILD_FOR(isa, run_update); }

}  // namespace graft::cpu
#endif

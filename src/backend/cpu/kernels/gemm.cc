#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/gemm.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/pack-inl.h"
#include "backend/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// A tile's sums take three quarters of the vector registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kPanelVectors;
constexpr int kThinRows = 12;

void finish(const Matrix& sums, const Epilogue& epilogue) { finish_at(sums, epilogue, 0, 0); }

// One row of tiles, over the panels from `first` up to `end`.
template <class Arithmetic, int Rows, int Vectors>
HWY_NOINLINE void multiply_strip(std::span<const PackedTerm> terms, const Epilogue& epilogue,
                                 Index row, Index first, Index end) {
  const Index rows = std::min<Index>(Rows, epilogue.out.rows - row);
  // A long sum's output is far out in the caches, and the sum lasts long enough to fetch it.
  const bool fetch = !terms.empty() && terms[0].b.words > kQueryBlock;
  for (Index panel = first; panel < end; ++panel) {
    const Index col = panel * kTileVectors * kLanes;
    Tile<Arithmetic, Rows, Vectors> tile;
    if (fetch) tile.fetch(epilogue.out, row, rows, col);
    for (const PackedTerm& term : terms) tile.add(term, row, rows, panel);
    tile.finish(epilogue, row, rows, col);
  }
}

// The last panel may need fewer vectors than the others.
template <class Arithmetic, int Rows, int Vectors = kTileVectors>
HWY_INLINE void multiply_rows(std::span<const PackedTerm> terms, const Epilogue& epilogue,
                              Index row) {
  const Index vectors = ceil_div(epilogue.out.cols, kLanes);
  const Index whole = vectors / kTileVectors;
  if constexpr (Vectors == kTileVectors) {
    if (whole > 0) multiply_strip<Arithmetic, Rows, Vectors>(terms, epilogue, row, 0, whole);
  } else if (vectors % kTileVectors == Vectors) {
    multiply_strip<Arithmetic, Rows, Vectors>(terms, epilogue, row, whole, whole + 1);
  }
  if constexpr (Vectors > 1) multiply_rows<Arithmetic, Rows, Vectors - 1>(terms, epilogue, row);
}

// A tile's rows of `a` stay in the first cache while the panels stream by from the second.
template <class Arithmetic>
void multiply(std::span<const PackedTerm> terms, const Epilogue& epilogue) {
  Index row = 0;
  // A multiply-add takes so long that it needs twelve sums to alternate between.
  for (; epilogue.out.cols <= kLanes && row + kThinRows <= epilogue.out.rows; row += kThinRows) {
    multiply_strip<Arithmetic, kThinRows, 1>(terms, epilogue, row, 0, 1);
  }
  for (; row < epilogue.out.rows; row += kTileRows) {
    const Index rows = epilogue.out.rows - row;
    if (rows > 4) {
      multiply_rows<Arithmetic, 6>(terms, epilogue, row);
    } else if (rows > 2) {
      multiply_rows<Arithmetic, 4>(terms, epilogue, row);
    } else {
      multiply_rows<Arithmetic, 2>(terms, epilogue, row);
    }
  }
}

template <DType Compute, DType Stored>
void add_dots_from(const Term& term, const Matrix& sums) {
  constexpr Index kColumns = 4;
  for (Index col = 0; col < sums.cols; col += kColumns) {
    const Index cols = std::min(kColumns, sums.cols - col);
    std::byte* columns[kColumns];
    for (Index c = 0; c < kColumns; ++c) columns[c] = term.b.at(0, col + std::min(c, cols - 1));
    const Index ahead = col + 3 * kColumns <= sums.cols
                            ? storage_bytes(Stored, 2 * kColumns * term.b.col_stride)
                            : 0;
    for (Index row = 0; row < sums.rows; ++row) {
      const Row a = {term.a.at(row), Compute};
      Floats dots[kColumns] = {splat(0), splat(0), splat(0), splat(0)};
      for_vectors(term.a.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
        const Floats left = load(a, at, extent);
#pragma GCC unroll 4
        for (Index c = 0; c < kColumns; ++c) {
          __builtin_prefetch(columns[c] + ahead + storage_bytes(Stored, at));
          Floats right = load({columns[c], Stored}, at, extent);
          if constexpr (Compute == DType::BF16 && Stored != Compute) right = round_to_bf16(right);
          dots[c] = hn::MulAdd(left, right, dots[c]);
        }
      });
#pragma GCC unroll 4
      for (Index c = 0; c < kColumns; ++c) {
        if (c < cols) sums.floats(row)[col + c] += sum_of(dots[c]);
      }
    }
  }
}

template <DType Compute>
void add_dots(const Term& term, const Matrix& sums) {
  switch (term.b.type) {
    case DType::F32:
      return add_dots_from<Compute, DType::F32>(term, sums);
    case DType::F16:
      return add_dots_from<Compute, DType::F16>(term, sums);
    case DType::BF16:
      return add_dots_from<Compute, DType::BF16>(term, sums);
    default:
      ensure(false, "quantised weights to be decoded before they are multiplied");
  }
}

template <class Arithmetic>
double spin(Index rounds) {
  constexpr int kSums = kTileRows * kTileVectors;
  // Volatile, so that the compiler can neither foresee nor drop the work.
  volatile float unknown = 0;
  const Floats factor = splat(unknown);
  Floats sums[kSums];
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = splat(unknown);
  for (Index round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Floats& sum : sums) sum = Arithmetic::multiply_add(factor, sum, sum);
  }
#pragma GCC unroll 24
  for (const Floats& sum : sums) unknown = hn::GetLane(sum);
  return 2.0 * kSums * kLanes * Arithmetic::kValuesPerPart * static_cast<double>(rounds);
}

template <class Arithmetic>
GemmKernels table() {
  return {.lanes = kLanes,
          .widest_panel = kTileVectors * kLanes,
          .pack = pack<Arithmetic::kType>,
          .multiply = multiply<Arithmetic>,
          .add_dots = add_dots<Arithmetic::kType>,
          .finish = finish,
          .spin = spin<Arithmetic>};
}

GemmKernels make_gemm_kernels(Isa isa, DType compute) {
  return with_arithmetic(
      isa, compute, []<class Arithmetic>(Arithmetic) GRAFT_LAMBDA { return table<Arithmetic>(); });
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

GemmKernels gemm_kernels(Isa isa, DType compute) {
  return GRAFT_BUILD_FOR(isa, make_gemm_kernels)(isa, compute);
}

}  // namespace graft::cpu
#endif

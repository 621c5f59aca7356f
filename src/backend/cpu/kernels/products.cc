#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/products.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// A tile's sums take three quarters of the vector registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

// The ways to multiply words. A word is taken in `kParts` parts, each with one instruction.
struct F32Words {
  static constexpr int kParts = 1;
  static constexpr int kValuesPerPart = 1;
  static HWY_INLINE Floats part(Floats words, int /*index*/) { return words; }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return hn::MulAdd(a, b, sum);
  }
};

struct WidenedBf16Words : F32Words {
  static constexpr int kParts = 2;
  static HWY_INLINE Floats part(Floats words, int index) {
    return index == 0 ? low_bf16(words) : high_bf16(words);
  }
};

#if HWY_TARGET == HWY_AVX3
struct NativeBf16Words : F32Words {
  static constexpr int kValuesPerPart = 2;
  // The intrinsic would need a target that Highway lacks.
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};
#endif

// Applies the epilogue to `sums`, which lie at (first_row, first_col) of the output.
HWY_NOINLINE void finish_at(const Matrix& sums, const Epilogue& epilogue, Index first_row,
                            Index first_col) {
  const Floats alpha = splat(epilogue.alpha);
  const float* bias = epilogue.bias;
  for (Index i = 0; i < sums.rows; ++i) {
    const Index row = first_row + i;
    const Row from = f32_row(sums.at(i));
    const Row out = row_of(epilogue.out, row, first_col);
    const Row addend = f32_row(row_of(epilogue.addend, row, first_col).data);
    const Floats scale = splat(epilogue.addend_scales ? epilogue.addend_scales[row] : 1);
    for_vectors(sums.cols, [&](Index col, auto extent) GRAFT_LAMBDA {
      Floats values = alpha * load(from, col, extent);
      if (addend) values = hn::MulAdd(scale, load(addend, col, extent), values);
      if (bias) values += load(f32_row(bias), first_col + col, extent);
      store(values, out, col, extent);
    });
  }
}

void finish(const Matrix& sums, const Epilogue& epilogue) { finish_at(sums, epilogue, 0, 0); }

// The micro-kernel: the tile of the output that starts at `row`, within one panel.
template <class Arithmetic, int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(std::span<const PackedTerm> terms, const Epilogue& epilogue,
                                Index row, Index panel) {
  const Matrix& out = epilogue.out;
  const Index col = panel * kTileVectors * kLanes;
  const Index rows = std::min<Index>(Rows, out.rows - row);
  const Index cols = std::min(Vectors * kLanes, out.cols - col);
  Floats sums[Rows][Vectors];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    // The output is far out in the caches, and the sums take long enough to fetch it.
    std::byte* target = out.at(row + std::min<Index>(r, rows - 1), col);
    for (Index at = 0; at < storage_bytes(out.type, cols); at += 64) {
      __builtin_prefetch(target + at, 1);
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = splat(0);
  }

  for (const PackedTerm& term : terms) {
    const std::byte* a = term.a.data + row * term.a.row_stride;
    const std::byte* b = term.b.data + panel * term.b.panel_bytes();
    const Index a_step = term.a.word_stride;
    const Index b_step = term.b.width * kWordBytes;
    // Only a tile's last row can be missing. It repeats the one before, and is not stored.
    Index offsets[Rows];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) offsets[r] = std::min<Index>(r, rows - 1) * term.a.row_stride;
    const std::byte* end = b + term.b.panel_bytes();
#pragma GCC unroll 2
    for (Index a_at = 0; b != end; b += b_step, a_at += a_step) {
#pragma GCC unroll 2
      for (int part = 0; part < Arithmetic::kParts; ++part) {
        Floats right[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          right[v] = Arithmetic::part(load(f32_row(b), v * kLanes), part);
        }
#pragma GCC unroll 6
        for (int r = 0; r < Rows; ++r) {
          float word = 0;
          std::memcpy(&word, a + offsets[r] + a_at, kWordBytes);
          const Floats left = Arithmetic::part(splat(word), part);
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = Arithmetic::multiply_add(left, right[v], sums[r][v]);
          }
        }
      }
    }
  }

  const bool direct =
      rows == Rows && cols == Vectors * kLanes && out.type == DType::F32 && !epilogue.bias;
  if (!direct) {
    HWY_ALIGN float spilled[Rows][Vectors * kLanes];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) store(sums[r][v], f32_row(spilled[r]), v * kLanes);
    }
    const Matrix tile = Matrix::dense(spilled, DType::F32, rows, Vectors * kLanes);
    finish_at(tile.col_range(0, cols), epilogue, row, col);
    return;
  }
  const Floats alpha = splat(epilogue.alpha);
  const Row to = f32_row(out.at(row, col));
  const Row addend = f32_row(row_of(epilogue.addend, row, col).data);
  const Index to_stride = out.row_stride;
  const Index addend_stride = epilogue.addend.row_stride;
  const float* scales = epilogue.addend_scales;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    const Floats scale = splat(scales ? scales[row + r] : 1);
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      Floats values = alpha * sums[r][v];
      if (addend) values = hn::MulAdd(scale, load(addend, r * addend_stride + v * kLanes), values);
      store(values, to, r * to_stride + v * kLanes);
    }
  }
}

template <class Arithmetic, int Rows, int Vectors = kTileVectors>
HWY_INLINE void multiply_narrowest(std::span<const PackedTerm> terms, const Epilogue& epilogue,
                                   Index row, Index panel) {
  if constexpr (Vectors > 1) {
    if (epilogue.out.cols <= (panel * kTileVectors + Vectors - 1) * kLanes) {
      return multiply_narrowest<Arithmetic, Rows, Vectors - 1>(terms, epilogue, row, panel);
    }
  }
  multiply_tile<Arithmetic, Rows, Vectors>(terms, epilogue, row, panel);
}

// A tile's rows of `a` stay in the first cache while the panels stream by from the second.
template <class Arithmetic>
void multiply(std::span<const PackedTerm> terms, const Epilogue& epilogue) {
  const Index panels = ceil_div(epilogue.out.cols, kTileVectors * kLanes);
  for (Index row = 0; row < epilogue.out.rows; row += kTileRows) {
    const Index rows = epilogue.out.rows - row;
    for (Index panel = 0; panel < panels; ++panel) {
      if (rows > 4) {
        multiply_narrowest<Arithmetic, 6>(terms, epilogue, row, panel);
      } else if (rows > 2) {
        multiply_narrowest<Arithmetic, 4>(terms, epilogue, row, panel);
      } else {
        multiply_narrowest<Arithmetic, 2>(terms, epilogue, row, panel);
      }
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

template <class Arithmetic, DType Compute>
ProductKernels table() {
  return {.lanes = kLanes,
          .widest_panel = kTileVectors * kLanes,
          .pack = pack<Compute>,
          .multiply = multiply<Arithmetic>,
          .add_dots = add_dots<Compute>,
          .finish = finish,
          .spin = spin<Arithmetic>};
}

ProductKernels make_product_kernels([[maybe_unused]] Isa isa, DType compute) {
  if (compute == DType::F32) return table<F32Words, DType::F32>();
#if HWY_TARGET == HWY_AVX3
  if (isa == Isa::Avx512Bf16) return table<NativeBf16Words, DType::BF16>();
#endif
  return table<WidenedBf16Words, DType::BF16>();
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

ProductKernels product_kernels(Isa isa, DType compute) {
  return GRAFT_BUILD_FOR(isa, make_product_kernels)(isa, compute);
}

}  // namespace graft::cpu
#endif

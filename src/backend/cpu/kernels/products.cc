#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/products.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/instructions-inl.h"
#include "backend/cpu/kernels/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// A tile's sums take three quarters of the vector registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kPanelVectors;

// The ways to multiply words. A word is taken in `kParts` parts, each with one instruction.
struct F32Words {
  static constexpr int kParts = 1;
  static constexpr int kValuesPerPart = 1;
  static HWY_INLINE void store_bf16(Floats first, Floats second, std::byte* to) {
    store(first, {to, DType::BF16}, 0);
    store(second, {to, DType::BF16}, kLanes);
  }
  static HWY_INLINE Floats part(Floats words, int /*index*/) { return words; }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return add_f32_products(sum, a, b);
  }
};

struct WidenedBf16Words : F32Words {
  static constexpr int kParts = 2;
  static HWY_INLINE Floats part(Floats words, int index) {
    return index == 0 ? low_bf16(words) : high_bf16(words);
  }
};

#if GRAFT_BF16_DOTS
struct NativeBf16Words : F32Words {
  static constexpr int kValuesPerPart = 2;
  static HWY_INLINE void store_bf16(Floats first, Floats second, std::byte* to) {
    store(narrow_to_bf16(first, second), f32_row(to), 0);
  }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return add_bf16_dots(sum, a, b);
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
    const Row addend = row_of(epilogue.addend, row, first_col);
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

// The micro-kernel: `Rows` rows of one panel of the output, summed in registers.
template <class Arithmetic, int Rows, int Vectors>
class Tile {
 public:
  HWY_INLINE Tile() {
    for_each([](int /*row*/, int /*vector*/, Floats& sum) GRAFT_LAMBDA { sum = splat(0); });
  }

  // Only the last row can be missing. It then repeats the one before, and is not stored.
  HWY_INLINE void add(const PackedTerm& term, Index row, Index rows, Index panel) {
    const std::byte* a[Rows];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      a[r] = term.a.data + (row + (r + 1 < Rows ? r : rows - 1)) * term.a.row_stride;
    }
    const std::byte* b = term.b.data + panel * term.b.panel_bytes();
    const Index a_step = term.a.word_stride;
    const Index b_step = term.b.width * kWordBytes;
    Index words = term.b.words;
    Index at = 0;
    // Constant steps leave little but multiply-adds to issue, which counts on a shared core.
    if (a_step == kWordBytes && b_step == kPanelStep) {
      // Each panel asks for one of the next strip's rows.
      const Index ahead = (Rows + panel % Rows) * term.a.row_stride;
      for (; words >= 4; words -= 4, at += 4 * kWordBytes, b += 4 * kPanelStep) {
        prefetch(a[0], ahead + at);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) add_word(a, at + i * kWordBytes, b + i * kPanelStep);
      }
    }
    for (; words > 0; --words, at += a_step, b += b_step) add_word(a, at, b);
  }

  // For a whole tile without a bias, and with any addend in f32.
  HWY_INLINE void finish_directly(const Epilogue& epilogue, Index row, Index col) {
    // In attention's short sums, each needless multiplication would cost 3%.
    if (epilogue.alpha != 1) {
      const Floats alpha = splat(epilogue.alpha);
      for_each([&](int /*row*/, int /*vector*/, Floats& sum) GRAFT_LAMBDA { sum *= alpha; });
    }
    if (epilogue.addend) {
      const Index stride = epilogue.addend.row_stride;
      const float* addend = epilogue.addend.floats() + row * stride + col;
      const float* scales = epilogue.addend_scales;
      if (scales != nullptr) {
        for_each([&](int r, int v, Floats& sum) GRAFT_LAMBDA {
          sum = hn::MulAdd(splat(scales[row + r]), load(f32_row(addend + r * stride), v * kLanes),
                           sum);
        });
      } else {
        for_each([&](int r, int v, Floats& sum)
                     GRAFT_LAMBDA { sum += load(f32_row(addend + r * stride), v * kLanes); });
      }
    }
    const Index stride = epilogue.out.row_stride;
    if (epilogue.out.type == DType::F32) {
      write(epilogue.out.floats() + row * stride + col, stride);
    } else {
      write_bf16(epilogue.out.at(row, col), float_bytes(DType::BF16, stride));
    }
  }

  HWY_INLINE void write(float* to, Index stride) {
    for_each([&](int r, int v, Floats& sum)
                 GRAFT_LAMBDA { store(sum, f32_row(to + r * stride), v * kLanes); });
  }

 private:
  static constexpr Index kPanelStep = Vectors * kLanes * kWordBytes;

  template <class Body>
  HWY_INLINE void for_each(const Body& body) {
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) body(r, v, sums_[r][v]);
    }
  }

  HWY_INLINE void write_bf16(std::byte* to, Index row_bytes) {
    for_each([&](int r, int v, Floats& sum) GRAFT_LAMBDA {
      std::byte* place = to + r * row_bytes + float_bytes(DType::BF16, v * kLanes);
      if (v % 2 == 1) return;
      if (v + 1 == Vectors) return store(sum, {place, DType::BF16}, 0);
      Arithmetic::store_bf16(sum, sums_[r][v + 1], place);
    });
  }

  HWY_INLINE void add_word(const std::byte* (&a)[Rows], Index at, const std::byte* b) {
#pragma GCC unroll 2
    for (int part = 0; part < Arithmetic::kParts; ++part) {
      // Kept from one part to the next, the words would push sums out of the registers.
      if constexpr (Arithmetic::kParts > 1) asm volatile("" ::: "memory");
      Floats right[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        right[v] = Arithmetic::part(load(f32_row(b), v * kLanes), part);
      }
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const Floats left = Arithmetic::part(load_one(a[r] + at), part);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          sums_[r][v] = Arithmetic::multiply_add(left, right[v], sums_[r][v]);
        }
      }
    }
  }

  Floats sums_[Rows][Vectors];
};

// One row of tiles, over the panels from `first` up to `end`.
template <class Arithmetic, int Rows, int Vectors>
HWY_NOINLINE void multiply_strip(std::span<const PackedTerm> terms, const Epilogue& epilogue,
                                 Index row, Index first, Index end) {
  constexpr Index kCols = Vectors * kLanes;
  const Matrix out = epilogue.out;
  const Index rows = std::min<Index>(Rows, out.rows - row);
  const bool plain = rows == Rows && !epilogue.bias && epilogue.addend.type == DType::F32;
  // A long sum's output is far out in the caches, and the sum lasts long enough to fetch it.
  const bool fetch = !terms.empty() && terms[0].b.words > kQueryBlock;
  for (Index panel = first; panel < end; ++panel) {
    const Index col = panel * kTileVectors * kLanes;
    const Index cols = std::min(kCols, out.cols - col);
    for (Index r = 0; fetch && r < rows; ++r) {
      for (Index at = 0; at < float_bytes(out.type, cols); at += kLineBytes) {
        __builtin_prefetch(out.at(row + r, col) + at, 1);
      }
    }
    Tile<Arithmetic, Rows, Vectors> tile;
    for (const PackedTerm& term : terms) tile.add(term, row, rows, panel);
    if (plain && cols == kCols) {
      tile.finish_directly(epilogue, row, col);
    } else {
      HWY_ALIGN float spilled[Rows * kCols];
      tile.write(spilled, kCols);
      finish_at(Matrix::dense(spilled, DType::F32, rows, kCols).col_range(0, cols), epilogue, row,
                col);
    }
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
  for (Index row = 0; row < epilogue.out.rows; row += kTileRows) {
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
#if GRAFT_BF16_DOTS
  if (multiplies_bf16(isa)) return table<NativeBf16Words, DType::BF16>();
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

// The micro-kernel of the GEMMs in floats. Included once per instruction set.
#if defined(GRAFT_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_TILE_INL_H
#undef GRAFT_TILE_INL_H
#else
#define GRAFT_TILE_INL_H
#endif

#include <algorithm>

#include "backend/cpu/kernels/blocks-inl.h"
#include "backend/cpu/kernels/instructions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

// The ways to multiply words. A word is taken in `kParts` parts, each with one instruction.
struct F32Words {
  static constexpr DType kType = DType::F32;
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
  static constexpr DType kType = DType::BF16;
  static constexpr int kParts = 2;
  static HWY_INLINE Floats part(Floats words, int index) {
    return index == 0 ? low_bf16(words) : high_bf16(words);
  }
};

#if GRAFT_BF16_DOTS
struct NativeBf16Words : F32Words {
  static constexpr DType kType = DType::BF16;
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
HWY_NOINLINE inline void finish_at(const Matrix& sums, const Epilogue& epilogue, Index first_row,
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

// `Rows` rows of one panel of the output, summed in registers.
template <class Arithmetic, int Rows, int Vectors>
class Tile {
 public:
  HWY_INLINE Tile() {
    for_each([](int /*row*/, int /*vector*/, Floats& sum) GRAFT_LAMBDA { sum = splat(0); });
  }

  // Rows that are missing repeat the last one, and are not stored.
  HWY_INLINE void add(const PackedTerm& term, Index row, Index rows, Index panel) {
    const std::byte* a[Rows];
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      a[r] = term.a.data + (row + std::min<Index>(r, rows - 1)) * term.a.row_stride;
    }
    const std::byte* b = term.b.data + panel * term.b.panel_bytes();
    const Index a_step = term.a.word_stride;
    const Index b_step = term.b.width * kWordBytes;
    Index words = term.b.words;
    Index at = 0;
    // Constant steps leave little but multiply-adds to issue, which counts on a shared core.
    if (a_step == kWordBytes && b_step == kPanelStep) {
      // Each panel asks for one of the next strip's rows, and a thin one, being alone, for all.
      const Index ahead = (Rows + panel % Rows) * term.a.row_stride;
      for (; words >= 4; words -= 4, at += 4 * kWordBytes, b += 4 * kPanelStep) {
        if constexpr (Vectors == kPanelVectors) {
          prefetch(a[0], ahead + at);
        } else {
          prefetch_ahead<Rows * 4 * kWordBytes>(a[0], Rows * (term.a.row_stride + at));
        }
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) add_word(a, at + i * kWordBytes, b + i * kPanelStep);
      }
    }
    for (; words > 0; --words, at += a_step, b += b_step) add_word(a, at, b);
  }

  /// Calls `body(row, vector, its sum)`.
  template <class Body>
  HWY_INLINE void for_each(const Body& body) {
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) body(r, v, sums_[r][v]);
    }
  }

  /// Asks for the lines that `finish` will write.
  static HWY_INLINE void fetch(const Matrix& out, Index row, Index rows, Index col) {
    const Index bytes = float_bytes(out.type, std::min(kCols, out.cols - col));
    for (Index r = 0; r < rows; ++r) {
      for (Index at = 0; at < bytes; at += kLineBytes)
        __builtin_prefetch(out.at(row + r, col) + at, 1);
    }
  }

  HWY_INLINE void finish(const Epilogue& epilogue, Index row, Index rows, Index col) {
    const Index cols = std::min(kCols, epilogue.out.cols - col);
    if (rows == Rows && cols == kCols && !epilogue.bias && epilogue.addend.type == DType::F32) {
      return finish_directly(epilogue, row, col);
    }
    HWY_ALIGN float spilled[Rows * kCols];
    write(spilled, kCols);
    finish_at(Matrix::dense(spilled, DType::F32, rows, kCols).col_range(0, cols), epilogue, row,
              col);
  }

 private:
  static constexpr Index kCols = Vectors * kLanes;
  static constexpr Index kPanelStep = kCols * kWordBytes;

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
#pragma GCC unroll 12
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

/// Calls `make(the arithmetic for that type)`.
template <class Make>
auto with_arithmetic([[maybe_unused]] Isa isa, DType compute, const Make& make) {
  if (compute == DType::F32) return make(F32Words());
#if GRAFT_BF16_DOTS
  if (multiplies_bf16(isa)) return make(NativeBf16Words());
#endif
  return make(WidenedBf16Words());
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

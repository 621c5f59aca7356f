// Packs a stored matrix into Panels. Included once per instruction set.
#if defined(GRAFT_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_PACK_INL_H
#undef GRAFT_PACK_INL_H
#else
#define GRAFT_PACK_INL_H
#endif

#include <algorithm>
#include <array>

#include "backend/cpu/kernels/vectors-inl.h"
#include "platform/error.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

/// Asks for a block's lines one by one in the order of their addresses, ahead of their use. On Zen
/// 4, weights then arrive twice as fast as when they are asked for in bursts, into the first cache.
class ReadAhead {
 public:
  /// For runs of `run_bytes`, `stride` bytes apart, with a start of `lead` runs.
  HWY_INLINE ReadAhead(const std::byte* block, Index run_bytes, Index stride, Index lead)
      : block_(block), run_bytes_(run_bytes), stride_(stride), run_(lead * stride) {}

  /// Keeps pace with the use of `Bytes` more.
  template <Index Bytes>
  HWY_INLINE void advance() {
#pragma GCC unroll 4
    for (Index done = 0; done < Bytes; done += kLineBytes) {
      prefetch(block_, run_ + at_);
      at_ += std::min(Bytes, kLineBytes);
      if (at_ >= run_bytes_) {
        at_ = 0;
        run_ += stride_;
      }
    }
  }

 private:
  const std::byte* block_;
  Index run_bytes_;
  Index stride_;
  Index run_;
  Index at_ = 0;
};

/// Each round moves the lowest bit of the lane's index to the top of the vector's, and back.
HWY_INLINE void transpose(Floats (&square)[kLanes]) {
#pragma GCC unroll 4
  for (Index round = 1; round < kLanes; round *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 8
    for (Index i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(FloatTag(), square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(FloatTag(), square[2 * i + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

template <DType Stored>
HWY_INLINE Floats join_bf16(Floats first, Floats second) {
  if constexpr (Stored != DType::BF16) {
    first = round_high_half(first);
    second = round_to_bf16(second);
  }
  return floats_of(hn::ShiftRight<16>(bits_of(first)) | bits_of(second));
}

/// Two whole vectors of words from two rows of bf16. Interleaving works within blocks of 128 bits,
/// so the rows' halves of blocks are first put in the order that it undoes.
HWY_INLINE void interleave_rows(const std::byte* first, const std::byte* second, std::byte* to) {
  const hn::Repartition<std::uint16_t, FloatTag> halves;
  const auto spread = [&](const std::byte* from) GRAFT_LAMBDA {
    HWY_ALIGN static constexpr auto kOrder = [] {
      std::array<std::int32_t, kLanes> order{};
      for (int i = 0; i < kLanes; ++i) order[i] = i / 4 * 2 + i % 2 + (i & 2) * kLanes / 4;
      return order;
    }();
    const auto order = hn::SetTableIndices(FloatTag(), kOrder.data());
    return hn::BitCast(halves, hn::TableLookupLanes(load_bytes(FloatTag(), from), order));
  };
  const auto upper = spread(first);
  const auto lower = spread(second);
  store(hn::BitCast(FloatTag(), hn::InterleaveLower(halves, upper, lower)), f32_row(to), 0);
  store(hn::BitCast(FloatTag(), hn::InterleaveUpper(halves, upper, lower)), f32_row(to), kLanes);
}

/// For a row-major `b`, whose rows already run along the panels.
template <DType Compute, DType Stored>
HWY_NOINLINE void pack_rows(const Matrix& b, const Panels& to) {
  constexpr Index kDepth = Compute == DType::F32 ? 1 : 2;
  constexpr Index kRowsAhead = 16;
  const Index stride = storage_bytes(Stored, b.row_stride);
  ReadAhead ahead(b.data, storage_bytes(Stored, b.cols), stride, kRowsAhead);
  const Index cols = b.cols;
  const Index width = to.width;
  const Index panel_bytes = to.panel_bytes();
  const Index words = word_count(Compute, b.rows);
  for (Index word = 0; word < words; ++word) {
    const Index row = word * kDepth;
    std::byte* from = b.data + row * stride;
    const bool reads_ahead = row + kRowsAhead < b.rows;
    const bool has_second = row + 1 < b.rows;
    std::byte* out = to.data + word * width * kWordBytes;
    Index done = 0;
    if constexpr (Compute == DType::BF16 && Stored == Compute) {
      constexpr Index kWidth = kPanelVectors * kLanes;
      for (; has_second && width == kWidth && done + kWidth <= cols; done += kWidth) {
        if (reads_ahead) ahead.advance<2 * storage_bytes(Stored, kWidth)>();
        for (Index col = 0; col < kWidth; col += 2 * kLanes) {
          interleave_rows(from + 2 * col, from + stride + 2 * col, out + col * kWordBytes);
        }
        from += storage_bytes(Stored, kWidth);
        out += panel_bytes;
      }
    }
    Index within = 0;
    for_vectors(cols - done, [&](Index col, auto extent) GRAFT_LAMBDA {
      if (reads_ahead) ahead.advance<storage_bytes(Stored, kDepth * kLanes)>();
      Floats values = load({from, Stored}, col, extent);
      if constexpr (Compute == DType::BF16) {
        const Floats second = has_second ? load({from + stride, Stored}, col, extent) : splat(0);
        values = join_bf16<Stored>(values, second);
      }
      if (within == width) {
        within = 0;
        out += panel_bytes;
      }
      store(values, f32_row(out), within);
      within += kLanes;
    });
  }
}

/// One vector of words from consecutive values: pairs of bf16, or single f32.
template <bool Pairs, DType Stored>
HWY_INLINE Floats load_words(std::byte* from) {
  if constexpr (!Pairs) {
    return load({from, Stored}, 0);
  } else if constexpr (Stored == DType::BF16) {
    return load_bytes(FloatTag(), from);
  } else {
    const Floats low = load({from, Stored}, 0);
    const Floats high = load({from, Stored}, kLanes);
    return join_bf16<Stored>(hn::ConcatEven(FloatTag(), high, low),
                             hn::ConcatOdd(FloatTag(), high, low));
  }
}

/// For a column-major `b`, such as the transpose of a weight. It turns one square at a time.
template <DType Compute, DType Stored>
HWY_NOINLINE void pack_columns(const Matrix& b, const Panels& to) {
  // bf16 turns in pairs even on its way to f32, which halves the shuffles.
  constexpr bool kPairs = Compute == DType::BF16 || Stored == DType::BF16;
  constexpr bool kSplit = kPairs && Compute == DType::F32;
  constexpr Index kDepth = kPairs ? 2 * kLanes : kLanes;
  constexpr Index kBytes = storage_bytes(Stored, kDepth);
  const Index stride = storage_bytes(Stored, b.col_stride);
  const Index width = to.width;
  const Index words = word_count(Compute, b.rows);
  ReadAhead ahead(b.data, storage_bytes(Stored, b.rows), stride, kLanes);
  for (Index col = 0; col < b.cols; col += kLanes) {
    const Row out = f32_row(to.data + col / width * to.panel_bytes() + col % width * kWordBytes);
    const Index cols = std::min(kLanes, b.cols - col);
    const bool reads_ahead = col + kLanes < b.cols;
    for (Index row = 0; row < b.rows; row += kDepth) {
      std::byte* from = b.data + col * stride + storage_bytes(Stored, row);
      Index step = stride;
      std::byte padded[kLanes * kBytes];
      if (cols < kLanes || row + kDepth > b.rows) {
        std::memset(padded, 0, sizeof padded);
        const Index bytes = storage_bytes(Stored, std::min(kDepth, b.rows - row));
        for (Index i = 0; i < cols; ++i) std::memcpy(padded + i * kBytes, from + i * stride, bytes);
        from = padded;
        step = kBytes;
      }
      Floats square[kLanes];
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        if (reads_ahead) ahead.advance<kBytes>();
        square[i] = load_words<kPairs, Stored>(from + i * step);
      }
      transpose(square);
      Index word = word_count(Compute, row);
#pragma GCC unroll 16
      for (const Floats& values : square) {
        if (word < words) store(kSplit ? low_bf16(values) : values, out, word++ * width);
        if (kSplit && word < words) store(high_bf16(values), out, word++ * width);
      }
    }
  }
}

template <DType Compute, DType Stored>
void pack_from(const Matrix& b, const Panels& to) {
  if (b.row_major()) {
    pack_rows<Compute, Stored>(b, to);
  } else {
    pack_columns<Compute, Stored>(b, to);
  }
}

template <DType Compute>
void pack(const Matrix& b, const Panels& to) {
  switch (b.type) {
    case DType::F32:
      return pack_from<Compute, DType::F32>(b, to);
    case DType::F16:
      return pack_from<Compute, DType::F16>(b, to);
    case DType::BF16:
      return pack_from<Compute, DType::BF16>(b, to);
    default:
      ensure(false, "quantised weights to be decoded before they are packed");
  }
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

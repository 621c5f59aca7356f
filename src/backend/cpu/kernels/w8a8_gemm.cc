#include "backend/cpu/kernels/w8a8_gemm.h"

#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/w8a8_gemm.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/blocks-inl.h"
#include "backend/cpu/kernels/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

// With 32 registers, the integer and the float sums of such a tile both fit. Float sums in memory,
// as they must be with 16, cost 7% on Zen 5.
constexpr int kVectors = 2;
constexpr Index kPanelCols = kVectors * kLanes;
constexpr Index kFloatCols = kPanelVectors * kLanes;
constexpr int kGroup = Term::kW8A8Group;
constexpr int kGroupWords = kGroup / kWordBytes;

// Which four values of a group share a word does not matter, as long as both factors agree. These
// are the four that lie in one lane of the group's vectors, so none crosses lanes.
template <int Rows>
struct StripGroup {
  std::int32_t codes[Rows][kGroupWords];
  float scales[8];
};

struct PanelGroup {
  std::int32_t codes[kGroupWords][kPanelCols];
  /// What each column's sum starts at.
  std::int32_t starts[kPanelCols];
  float scales[kPanelCols];
};

// The ways to add the products of each word's four bytes. All are exact for codes from -127 to 127.
struct SignedSums {
  static constexpr int kRows = HWY_TARGET == HWY_AVX3 ? 6 : 4;
  static constexpr int kOffset = 0;

  static HWY_INLINE Ints add(Ints sum, Ints codes, Ints weights) {
    // The instruction takes one side as unsigned, and saturates each pair's sum. With the sign
    // moved across, that sum is at most 2 * 127 * 127, which fits.
#if HWY_TARGET == HWY_AVX2
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(codes.raw), _mm256_sign_epi8(weights.raw, codes.raw));
    sum += Ints{_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))};
    // Left to itself, GCC reorders integer sums until they no longer fit the registers.
    asm("" : "+x"(sum.raw));
    return sum;
#elif HWY_TARGET == HWY_AVX3
    const __m512i turned = _mm512_mask_sub_epi8(weights.raw, _mm512_movepi8_mask(codes.raw),
                                                _mm512_setzero_si512(), weights.raw);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(codes.raw), turned);
    sum += Ints{_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))};
    asm("" : "+v"(sum.raw));
    return sum;
#else
#if GRAFT_NEON
    codes = hn::Broadcast<0>(codes);
#endif
    const hn::Repartition<std::int16_t, IntTag> halves;
    const auto left = hn::BitCast(halves, codes);
    const auto right = hn::BitCast(halves, weights);
    const auto low = [](auto both)
                         GRAFT_LAMBDA { return hn::ShiftRight<8>(hn::ShiftLeft<8>(both)); };
    const Ints pairs = hn::BitCast(
        IntTag(), low(left) * low(right) + hn::ShiftRight<8>(left) * hn::ShiftRight<8>(right));
    return sum + hn::ShiftRight<16>(pairs) + hn::ShiftRight<16>(hn::ShiftLeft<16>(pairs));
#endif
  }
};

#if GRAFT_BYTE_DOTS
struct NativeSums {
  static constexpr int kRows = 6;
  /// Added to the left codes.
  static constexpr int kOffset = kFirstFactorOffset;

  static HWY_INLINE Ints add(Ints sum, Ints codes, Ints weights) {
    return add_byte_dots(sum, codes, weights);
  }
};
#endif

// Without their sign, floats order as their bits do, with infinity and NaN last.
template <DType Compute>
class Largest {
 public:
  HWY_INLINE Largest() : bits_(hn::Zero(Tag())) {}

  HWY_INLINE void add(Floats words) {
    const Bits unsigned_words =
        bits_of(words) & hn::Set(BitsTag(), Compute == DType::F32 ? 0x7fffffff : 0x7fff7fff);
    bits_ = hn::Max(bits_, hn::BitCast(Tag(), unsigned_words));
  }

  HWY_INLINE Ints of_each_word() const {
    const Ints words = hn::BitCast(IntTag(), bits_);
    if constexpr (Compute == DType::F32) return words;
    return hn::Max(hn::ShiftLeft<16>(words), words & hn::Set(IntTag(), ~0xffff));
  }

 private:
  using Tag = hn::Repartition<std::conditional_t<Compute == DType::F32, std::int32_t, std::int16_t>,
                              IntTag>;

  hn::Vec<Tag> bits_;
};

// The codes, plus `Offset`, of four values in each lane, whose words are `step` apart. A group that
// is not finite gets arbitrary codes, and its scale makes the result not finite.
template <DType Compute, int Offset>
HWY_INLINE Ints round_four(Row from, Index at, Index step, Floats factor) {
  // Adding this rounds to nearest even, and leaves the code plus 128 in the lowest byte.
  constexpr float kShifter = 0x1.8p23F + 128;
  constexpr std::uint32_t kAbove = std::bit_cast<std::uint32_t>(0x1.8p23F);
  Bits four = hn::Set(BitsTag(), -(kAbove + (kAbove << 8)));
  unrolled<kWordBytes, 1>([&](auto i) GRAFT_LAMBDA {
    Floats values = load(from, at + (Compute == DType::F32 ? i : i / 2) * step);
    if constexpr (Compute == DType::BF16)
      values = i % 2 == 0 ? low_bf16(values) : high_bf16(values);
    four += hn::ShiftLeft<8 * i>(bits_of(values * factor + splat(kShifter)));
  });
  return hn::BitCast(IntTag(), Offset == 0 ? four ^ hn::Set(BitsTag(), 0x80808080) : four);
}

template <class Sums, DType Compute>
HWY_INLINE void round_group(Row from, StripGroup<Sums::kRows>& to, Index row) {
  Largest<Compute> seen;
  unrolled<word_count(Compute, kGroup), kLanes>([&](int at)
                                                    GRAFT_LAMBDA { seen.add(load(from, at)); });
  const auto largest =
      std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(IntTag(), seen.of_each_word())));
  to.scales[row] = largest * (1.0F / 127);
  const Floats factor = splat(largest > Term::kMinRounded ? 127 / largest : 0);
  unrolled<kGroupWords, kLanes>([&](int at) GRAFT_LAMBDA {
    hn::StoreU(round_four<Compute, Sums::kOffset>(from, at, kGroupWords, factor), IntTag(),
               to.codes[row] + at);
  });
}

template <class Sums, DType Compute>
void round_strip(const Matrix& a, std::byte* strip) {
  constexpr Index kGroupBytes = float_bytes(Compute, kGroup);
  const Index bytes = float_bytes(Compute, a.cols);
  const Index ahead = float_bytes(Compute, 2 * a.row_stride);
  for (Index row = 0; row < Sums::kRows; ++row) {
    // Rows that are missing repeat the last one.
    const std::byte* from = a.at(std::min(row, a.rows - 1));
    auto* group = reinterpret_cast<StripGroup<Sums::kRows>*>(strip);
    Index at = 0;
    for (; at + kGroupBytes <= bytes; at += kGroupBytes) {
      prefetch_ahead<kGroupBytes>(from + at, ahead);
      round_group<Sums, Compute>(f32_row(from + at), *group++, row);
    }
    if (at == bytes) continue;
    std::byte padded[kGroupBytes] = {};
    std::memcpy(padded, from + at, bytes - at);
    round_group<Sums, Compute>(f32_row(padded), *group, row);
  }
}

template <class Sums, DType Compute>
HWY_INLINE void round_columns(Row from, PanelGroup& to, Index col) {
  Largest<Compute> seen;
  constexpr Index kWords = word_count(Compute, kGroup);
#pragma GCC unroll 8
  for (Index word = 0; word < kWords; ++word) seen.add(load(from, word * kFloatCols));
  const Floats largest = hn::BitCast(FloatTag(), seen.of_each_word());
  store(largest * splat(1.0F / 127), f32_row(to.scales), col);
  const Floats factor =
      hn::IfThenElseZero(largest > splat(Term::kMinRounded), splat(127) / largest);
  Ints total = hn::Zero(IntTag());
  for (int word = 0; word < kGroupWords; ++word) {
    const Ints codes =
        round_four<Compute, 0>(from, word * kFloatCols, kGroupWords * kFloatCols, factor);
    hn::StoreU(codes, IntTag(), to.codes[word] + col);
    if constexpr (Sums::kOffset != 0)
      total = Sums::add(total, hn::Set(IntTag(), 0x01010101), codes);
  }
  hn::StoreU(total * hn::Set(IntTag(), -Sums::kOffset), IntTag(), to.starts + col);
}

template <class Sums, DType Compute>
void round_panels(const std::byte* floats, Index groups, std::byte* panels, Index panel_bytes) {
  for (Index group = 0; group < groups; ++group) {
    const std::byte* from = floats + float_bytes(Compute, group * kGroup * kFloatCols);
    for (Index col = 0; col < kFloatCols; col += kLanes) {
      auto* panel = reinterpret_cast<PanelGroup*>(panels + col / kPanelCols * panel_bytes);
      round_columns<Sums, Compute>(f32_row(from + col * kWordBytes), panel[group],
                                   col % kPanelCols);
    }
  }
}

template <class Sums, int Vectors = kVectors, class Body>
HWY_INLINE void for_tile(const Body& body) {
  unrolled<Sums::kRows * Vectors, 1>([&](int i) GRAFT_LAMBDA { body(i / Vectors, i % Vectors); });
}

// The micro-kernel.
template <class Sums, class FloatTile>
HWY_INLINE void add_group(const StripGroup<Sums::kRows>& a, const PanelGroup& b, FloatTile& tile) {
  Ints dots[Sums::kRows][kVectors];
  for_tile<Sums>([&](int r, int v)
                     GRAFT_LAMBDA { dots[r][v] = hn::LoadU(IntTag(), b.starts + v * kLanes); });
#pragma GCC unroll 1
  for (int word = 0; word < kGroupWords; ++word) {
    Ints weights[kVectors];
    unrolled<kVectors, 1>(
        [&](int v) GRAFT_LAMBDA { weights[v] = hn::LoadU(IntTag(), b.codes[word] + v * kLanes); });
    for_tile<Sums>([&](int r, int v) GRAFT_LAMBDA {
      const Ints codes = hn::BitCast(IntTag(), load_one(a.codes[r] + word));
      dots[r][v] = Sums::add(dots[r][v], codes, weights[v]);
    });
  }
  tile.for_each([&](int r, int v, Floats& sum) GRAFT_LAMBDA {
    const Floats dot = hn::ConvertTo(FloatTag(), dots[r][v]) * load(f32_row(b.scales), v * kLanes);
    sum = add_f32_products(sum, load_one(a.scales + r), dot);
  });
}

template <class Sums, class Arithmetic>
void multiply(std::span<const W8A8Term> bytes, std::span<const PackedTerm> floats,
              const Epilogue& epilogue) {
  const Index rows = epilogue.out.rows;
  const Index panels = ceil_div(epilogue.out.cols, kPanelCols);
  for (Index panel = 0; panel < panels; ++panel) {
    Tile<Arithmetic, Sums::kRows, kVectors> tile;
    tile.fetch(epilogue.out, 0, rows, panel * kPanelCols);
    for (const auto& [strip, weights, groups] : bytes) {
      const auto* a = reinterpret_cast<const StripGroup<Sums::kRows>*>(strip);
      const auto* b = reinterpret_cast<const PanelGroup*>(weights) + panel * groups;
      for (Index group = 0; group < groups; ++group) {
        // The last panel asks for the next strip.
        if (panel + 1 == panels) prefetch_ahead<sizeof *a>(a + group, groups * sizeof *a);
        add_group<Sums>(a[group], b[group], tile);
      }
    }
    // Beyond the last column a float panel may hold anything, but those lanes are not stored.
    for (const PackedTerm& term : floats) tile.add(term, 0, rows, panel);
    tile.finish(epilogue, 0, rows, panel * kPanelCols);
  }
}

template <class Sums>
double spin(Index rounds) {
  // Volatile, so that the compiler can neither foresee nor drop the work.
  volatile std::int32_t unknown = 0;
  const Ints codes = hn::Set(IntTag(), unknown);
  Ints sums[Sums::kRows][kPanelVectors];
  for_tile<Sums, kPanelVectors>([&](int r, int v)
                                    GRAFT_LAMBDA { sums[r][v] = hn::Set(IntTag(), unknown); });
  for (Index round = 0; round < rounds; ++round) {
    for_tile<Sums, kPanelVectors>(
        [&](int r, int v) GRAFT_LAMBDA { sums[r][v] = Sums::add(sums[r][v], codes, sums[r][v]); });
  }
  for_tile<Sums, kPanelVectors>([&](int r, int v)
                                    GRAFT_LAMBDA { unknown = hn::GetLane(sums[r][v]); });
  return 2.0 * Sums::kRows * kFloatCols * kWordBytes * static_cast<double>(rounds);
}

template <class Sums>
W8A8Kernels table(Isa isa, DType compute) {
  return with_arithmetic(isa, compute, []<class Arithmetic>(Arithmetic) GRAFT_LAMBDA {
    return W8A8Kernels{.strip_rows = Sums::kRows,
                       .strip_group_bytes = sizeof(StripGroup<Sums::kRows>),
                       .panel_cols = kPanelCols,
                       .panel_group_bytes = sizeof(PanelGroup),
                       .round_strip = round_strip<Sums, Arithmetic::kType>,
                       .round_panels = round_panels<Sums, Arithmetic::kType>,
                       .multiply = multiply<Sums, Arithmetic>,
                       .spin = spin<Sums>};
  });
}

W8A8Kernels make_w8a8_kernels(Isa isa, DType compute) {
#if GRAFT_BYTE_DOTS
  if (multiplies_int8(isa)) return table<NativeSums>(isa, compute);
#endif
  return table<SignedSums>(isa, compute);
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

W8A8Kernels w8a8_kernels(Isa isa, DType compute) {
  return GRAFT_BUILD_FOR(isa, make_w8a8_kernels)(isa, compute);
}

}  // namespace graft::cpu
#endif

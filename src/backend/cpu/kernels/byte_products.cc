#include "backend/cpu/kernels/byte_products.h"

#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/byte_products.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStripRows = HWY_TARGET == HWY_AVX3 ? 6 : 4;
constexpr Index kPanelCols = kPanelVectors * kLanes;
constexpr int kGroup = Term::kByteGroup;
constexpr int kGroupWords = kGroup / kWordBytes;

struct StripGroup {
  std::int8_t codes[kStripRows][kGroup];
  float scales[8];
};

struct PanelGroup {
  /// Four neighbours along the summed axis in each word.
  std::int32_t codes[kGroupWords][kPanelCols];
  /// What each column's sum starts at.
  std::int32_t starts[kPanelCols];
  float scales[kPanelCols];
};

// The ways to add the products of each word's four bytes. All are exact for codes from -127 to 127.
struct SignedSums {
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

#if HWY_TARGET == HWY_AVX3
struct VnniSums {
  /// Added to the left codes, which the instruction takes as unsigned.
  static constexpr int kOffset = 128;

  static HWY_INLINE Ints add(Ints sum, Ints codes, Ints weights) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(codes.raw), "v"(weights.raw));
    return sum;
  }
};
#endif

// Without their sign, floats order as their bits do, with infinity and NaN last.
HWY_INLINE Floats largest_of(const Floats* values, int count) {
  Ints magnitudes = hn::Zero(IntTag());
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) {
    magnitudes = hn::Max(magnitudes, hn::BitCast(IntTag(), hn::Abs(values[i])));
  }
  return hn::BitCast(FloatTag(), magnitudes);
}

// Rounds the values of a group. A scale that is not finite makes NaN of the group's zeros.
class Rounder {
 public:
  HWY_INLINE explicit Rounder(Floats largest)
      : usable_(hn::And(largest > splat(Term::kLeastRounded),
                        largest <= splat(std::numeric_limits<float>::max()))),
        factor_(splat(127) / largest) {}

  HWY_INLINE Ints operator()(Floats values) const {
    return hn::NearestInt(hn::IfThenElseZero(usable_, values * factor_));
  }

 private:
  hn::Mask<FloatTag> usable_;
  Floats factor_;
};

template <class Sums>
HWY_INLINE void round_group(Row from, StripGroup& to, Index row) {
  constexpr int kVectors = kGroup / kLanes;
  Floats values[kVectors];
  unrolled<kVectors, 1>([&](int i) GRAFT_LAMBDA { values[i] = load(from, i * kLanes); });
  const Floats largest = hn::BitCast(
      FloatTag(), hn::MaxOfLanes(IntTag(), hn::BitCast(IntTag(), largest_of(values, kVectors))));
  to.scales[row] = hn::GetLane(largest) * (1.0F / 127);
  const Rounder round(largest);
  const hn::Rebind<std::int8_t, IntTag> bytes;
  const auto offset = hn::Set(bytes, static_cast<std::int8_t>(Sums::kOffset));
  unrolled<kVectors, 1>([&](int i) GRAFT_LAMBDA {
    hn::StoreU(hn::DemoteTo(bytes, round(values[i])) + offset, bytes, to.codes[row] + i * kLanes);
  });
}

template <class Sums, DType Compute>
void round_strip(const Matrix& a, std::byte* strip) {
  for (Index row = 0; row < kStripRows; ++row) {
    // Rows that are missing repeat the last one.
    std::byte* from = a.at(std::min(row, a.rows - 1));
    auto* group = reinterpret_cast<StripGroup*>(strip);
    Index at = 0;
    for (; at + kGroup <= a.cols; at += kGroup) {
      round_group<Sums>({from + float_bytes(Compute, at), Compute}, *group++, row);
    }
    if (at == a.cols) continue;
    std::byte padded[float_bytes(Compute, kGroup)] = {};
    std::memcpy(padded, from + float_bytes(Compute, at), float_bytes(Compute, a.cols - at));
    round_group<Sums>({padded, Compute}, *group, row);
  }
}

template <class Sums, DType Compute>
HWY_INLINE void round_columns(Row from, PanelGroup& to, Index col) {
  Floats values[kGroup];
  for (Index word = 0; word < word_count(Compute, kGroup); ++word) {
    const Floats words = load(from, word * kPanelCols + col);
    if constexpr (Compute == DType::F32) {
      values[word] = words;
    } else {
      values[2 * word] = low_bf16(words);
      values[2 * word + 1] = high_bf16(words);
    }
  }
  const Floats largest = largest_of(values, kGroup);
  store(largest * splat(1.0F / 127), f32_row(to.scales), col);
  const Rounder round(largest);
  Ints total = hn::Zero(IntTag());
  for (int word = 0; word < kGroupWords; ++word) {
    Bits four = hn::Zero(BitsTag());
    unrolled<kWordBytes, 1>([&](auto i) GRAFT_LAMBDA {
      const Ints codes = round(values[word * kWordBytes + i]);
      total += codes;
      four = hn::ShiftRight<8>(four) | hn::ShiftLeft<24>(hn::BitCast(BitsTag(), codes));
    });
    hn::StoreU(hn::BitCast(IntTag(), four), IntTag(), to.codes[word] + col);
  }
  hn::StoreU(total * hn::Set(IntTag(), -Sums::kOffset), IntTag(), to.starts + col);
}

template <class Sums, DType Compute>
void round_panel(const std::byte* floats, Index groups, std::byte* panel) {
  for (Index group = 0; group < groups; ++group) {
    const Row from = f32_row(floats + float_bytes(Compute, group * kGroup * kPanelCols));
    for (Index col = 0; col < kPanelCols; col += kLanes) {
      round_columns<Sums, Compute>(from, reinterpret_cast<PanelGroup*>(panel)[group], col);
    }
  }
}

template <class Body>
HWY_INLINE void for_tile(const Body& body) {
  unrolled<kStripRows * kPanelVectors, 1>(
      [&](int i) GRAFT_LAMBDA { body(i / kPanelVectors, i % kPanelVectors); });
}

// The integer sums take the registers, and the float sums stay in the first cache, whose ports are
// otherwise idle.
template <class Sums>
void multiply(const std::byte* strip, const std::byte* panel, Index groups, float* sums) {
  for (Index group = 0; group < groups; ++group) {
    const StripGroup& a = reinterpret_cast<const StripGroup*>(strip)[group];
    const PanelGroup& b = reinterpret_cast<const PanelGroup*>(panel)[group];
    prefetch_ahead<sizeof a>(&a, 4 * sizeof a);
    Ints dots[kStripRows][kPanelVectors];
    for_tile([&](int r, int v)
                 GRAFT_LAMBDA { dots[r][v] = hn::LoadU(IntTag(), b.starts + v * kLanes); });
#pragma GCC unroll 1
    for (int word = 0; word < kGroupWords; ++word) {
      Ints weights[kPanelVectors];
      unrolled<kPanelVectors, 1>([&](int v) GRAFT_LAMBDA {
        weights[v] = hn::LoadU(IntTag(), b.codes[word] + v * kLanes);
      });
      for_tile([&](int r, int v) GRAFT_LAMBDA {
        std::int32_t four = 0;
        std::memcpy(&four, a.codes[r] + word * kWordBytes, kWordBytes);
        dots[r][v] = Sums::add(dots[r][v], hn::Set(IntTag(), four), weights[v]);
      });
    }
    Floats scales[kPanelVectors];
    unrolled<kPanelVectors, 1>(
        [&](int v) GRAFT_LAMBDA { scales[v] = load(f32_row(b.scales), v * kLanes); });
    for_tile([&](int r, int v) GRAFT_LAMBDA {
      const Row row = f32_row(sums + r * kPanelCols);
      const Floats dot = hn::ConvertTo(FloatTag(), dots[r][v]) * scales[v];
      store(hn::MulAdd(dot, splat(a.scales[r]), load(row, v * kLanes)), row, v * kLanes);
    });
  }
}

template <class Sums>
double spin(Index rounds) {
  // Volatile, so that the compiler can neither foresee nor drop the work.
  volatile std::int32_t unknown = 0;
  const Ints codes = hn::Set(IntTag(), unknown);
  Ints sums[kStripRows][kPanelVectors];
  for_tile([&](int r, int v) GRAFT_LAMBDA { sums[r][v] = hn::Set(IntTag(), unknown); });
  for (Index round = 0; round < rounds; ++round) {
    for_tile([&](int r, int v)
                 GRAFT_LAMBDA { sums[r][v] = Sums::add(sums[r][v], codes, sums[r][v]); });
  }
  for_tile([&](int r, int v) GRAFT_LAMBDA { unknown = hn::GetLane(sums[r][v]); });
  return 2.0 * kStripRows * kPanelCols * kWordBytes * static_cast<double>(rounds);
}

template <class Sums>
ByteKernels table(DType compute) {
  const bool f32 = compute == DType::F32;
  return {.strip_rows = kStripRows,
          .strip_group_bytes = sizeof(StripGroup),
          .panel_group_bytes = sizeof(PanelGroup),
          .round_strip = f32 ? round_strip<Sums, DType::F32> : round_strip<Sums, DType::BF16>,
          .round_panel = f32 ? round_panel<Sums, DType::F32> : round_panel<Sums, DType::BF16>,
          .multiply = multiply<Sums>,
          .spin = spin<Sums>};
}

ByteKernels make_byte_kernels([[maybe_unused]] Isa isa, DType compute) {
#if HWY_TARGET == HWY_AVX3
  if (isa >= Isa::Avx512Vnni) return table<VnniSums>(compute);
#endif
  return table<SignedSums>(compute);
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

ByteKernels byte_kernels(Isa isa, DType compute) {
  return GRAFT_BUILD_FOR(isa, make_byte_kernels)(isa, compute);
}

}  // namespace graft::cpu
#endif

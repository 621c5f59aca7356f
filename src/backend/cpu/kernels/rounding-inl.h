// Rounds activations to signed bytes. Included once per instruction set.
#if defined(GRAFT_ROUNDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_ROUNDING_INL_H
#undef GRAFT_ROUNDING_INL_H
#else
#define GRAFT_ROUNDING_INL_H
#endif

#include <limits>

#include "backend/cpu/kernels/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

/// Writes `kPiece` codes from -127 to 127, and gives their scale.
HWY_INLINE float round_piece(Row piece, std::int8_t* codes) {
  // Without their sign, floats order as their bits do, with infinity and NaN last.
  Ints magnitudes = hn::Zero(IntTag());
  for (Index i = 0; i < kPiece; i += kLanes) {
    magnitudes = hn::Max(magnitudes, hn::BitCast(IntTag(), hn::Abs(load(piece, i))));
  }
  const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(IntTag(), magnitudes)));
  // A scale that is not finite makes NaN of its zeros, and so of the whole row of the result.
  const bool usable = largest > 1e-36F && largest <= std::numeric_limits<float>::max();
  const hn::Rebind<std::int8_t, IntTag> bytes;
  for (Index i = 0; i < kPiece; i += kLanes) {
    const Ints whole = hn::NearestInt(usable ? load(piece, i) * splat(127 / largest) : splat(0));
    hn::StoreU(hn::DemoteTo(bytes, whole), bytes, codes + i);
  }
  return largest / 127;
}

/// The sums of the first two and of the last two codes in each four.
struct CodeSums {
  int front;
  int back;

  int total() const { return front + back; }
};

/// For whole vectors of codes, up to `kPiece`.
HWY_INLINE CodeSums sum_codes(const std::int8_t* codes, Index count) {
  Ints sums = hn::Zero(IntTag());
  for (Index i = 0; i < count; i += kLanes) sums += widen(codes + i);
  // One sum across the lanes serves both, with a half of the word each.
  const auto is_back = hn::TestBit(hn::Iota(IntTag(), 0), hn::Set(IntTag(), 2));
  const Ints halves = hn::IfThenElse(is_back, hn::ShiftLeft<16>(sums), sums);
  const int both = hn::GetLane(hn::SumOfLanes(IntTag(), halves));
  const int front = static_cast<std::int16_t>(both);
  return {front, (both - front) >> 16};
}

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

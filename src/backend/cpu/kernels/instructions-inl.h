// The multiply-adds that Highway has no target for. They are assembly, so that one build of a
// kernel serves processors with and without them. Included once per instruction set.
#if defined(GRAFT_INSTRUCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_INSTRUCTIONS_INL_H
#undef GRAFT_INSTRUCTIONS_INL_H
#else
#define GRAFT_INSTRUCTIONS_INL_H
#endif

#include "backend/cpu/kernels/vectors-inl.h"

#undef GRAFT_NEON
#undef GRAFT_BYTE_DOTS
#undef GRAFT_BF16_DOTS
#define GRAFT_NEON (HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON)
#define GRAFT_BYTE_DOTS (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || GRAFT_NEON)
#define GRAFT_BF16_DOTS (HWY_TARGET == HWY_AVX3 || GRAFT_NEON)

// GNU's assembler keeps this for the rest of the file, so it covers what the compiler may emit too.
#define GRAFT_ARM_EXTENDED ".arch armv8.6-a+crypto+sve2\n"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {

/// The word at `from`, as the `one` of the functions below. NEON's instructions spread a lane
/// themselves, so its load needs no vector unit.
HWY_INLINE Floats load_one(const void* from) {
  float word = 0;
  std::memcpy(&word, from, sizeof word);
#if GRAFT_NEON
  Floats first_lane;
  asm("" : "=w"(first_lane.raw) : "0"(word));
  return first_lane;
#else
  return splat(word);
#endif
}

HWY_INLINE Floats add_f32_products(Floats sum, Floats one, Floats each) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  // Left to choose among the instruction's forms, GCC moves the sums between registers.
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(one.raw), "v"(each.raw));
#elif GRAFT_NEON
  asm("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum.raw) : "w"(one.raw), "w"(each.raw));
#else
  sum = hn::MulAdd(one, each, sum);
#endif
  return sum;
}

#if GRAFT_BF16_DOTS
/// Needs `multiplies_bf16`. It takes subnormal numbers for zero.
HWY_INLINE Floats add_bf16_dots(Floats sum, Floats one, Floats each) {
#if GRAFT_NEON
  asm(GRAFT_ARM_EXTENDED "bfdot %0.4s, %2.8h, %1.2h[0]"
      : "+w"(sum.raw)
      : "w"(one.raw), "w"(each.raw));
#else
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(one.raw), "v"(each.raw));
#endif
  return sum;
}

/// Both vectors' values as bf16, rounded to nearest even. Needs `multiplies_bf16`.
HWY_INLINE Floats narrow_to_bf16(Floats first, Floats second) {
#if GRAFT_NEON
  asm(GRAFT_ARM_EXTENDED "bfcvtn %0.4h, %0.4s\nbfcvtn2 %0.8h, %1.4s"
      : "+&w"(first.raw)
      : "w"(second.raw));
#else
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first.raw) : "v"(second.raw));
#endif
  return first;
}
#endif

#if GRAFT_BYTE_DOTS
/// What makes a signed byte the `first` factor of `add_byte_dots`, which x86 takes as unsigned.
inline constexpr int kFirstFactorOffset = GRAFT_NEON ? 0 : 128;

/// Adds the products of each word's four bytes, exactly. Needs `multiplies_int8`. On NEON, `first`
/// must come from `load_one`.
HWY_INLINE hn::Vec<IntTag> add_byte_dots(hn::Vec<IntTag> sum, hn::Vec<IntTag> first,
                                         hn::Vec<IntTag> second) {
#if GRAFT_NEON
  asm(GRAFT_ARM_EXTENDED "sdot %0.4s, %2.16b, %1.4b[0]"
      : "+w"(sum.raw)
      : "w"(first.raw), "w"(second.raw));
#elif HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(first.raw), "x"(second.raw));
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(first.raw), "v"(second.raw));
#endif
  return sum;
}
#endif

}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

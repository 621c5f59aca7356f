#pragma once

#include <string_view>
#include <vector>

#include "platform/cpu_features.h"

namespace graft {

/// The sets of CPU kernels. Each one's value is the features that it needs.
enum class Isa : CpuFeatures {
  Portable = 0,
  Avx2 = kAvx2,
  Avx2Vnni = Avx2 | kAvxVnni,
  Avx512 = Avx2 | kAvx512,
  Avx512Vnni = Avx512 | kAvx512Vnni,
  Avx512Bf16 = Avx512Vnni | kAvx512Bf16,
  NeonDot = kNeonDot,
  NeonBf16 = NeonDot | kNeonBf16,
};

constexpr bool uses_any(Isa isa, CpuFeatures features) {
  return (static_cast<CpuFeatures>(isa) & features) != 0;
}

/// Whether one instruction adds the products of each four bytes to a 32-bit sum.
constexpr bool multiplies_int8(Isa isa) { return uses_any(isa, kAvxVnni | kAvx512Vnni | kNeonDot); }
constexpr bool multiplies_bf16(Isa isa) { return uses_any(isa, kAvx512Bf16 | kNeonBf16); }

/// As GRAFT_ISA names it, such as "avx512-bf16".
std::string_view isa_name(Isa isa);

/// Those that this processor runs, weakest first.
std::vector<Isa> supported_isas();

/// The best supported one that GRAFT_ISA allows. Throws InputError for an unknown name there.
Isa best_isa();

}  // namespace graft

#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace graft {

/// The instruction sets that the CPU kernels are built for. Each architecture's go from weakest to
/// strongest, though one need not include those before it: few with AVX-512 have AVX-VNNI.
enum class Isa : std::uint8_t {
  Portable,
  Avx2,
  Avx2Vnni,
  Avx512,
  Avx512Vnni,
  Avx512Bf16,
  NeonDot,
  NeonBf16,
};

/// Whether one instruction adds the products of each four bytes to a 32-bit sum.
constexpr bool multiplies_int8(Isa isa) { return isa == Isa::Avx2Vnni || isa >= Isa::Avx512Vnni; }
constexpr bool multiplies_bf16(Isa isa) { return isa == Isa::Avx512Bf16 || isa == Isa::NeonBf16; }

/// As GRAFT_ISA names it, such as "avx512-bf16".
std::string_view isa_name(Isa isa);

/// Those that this processor runs, weakest first.
std::vector<Isa> supported_isas();

/// The best supported one that GRAFT_ISA allows. Throws InputError for an unknown name there.
Isa best_isa();

/// Of one core, or a modest guess.
std::int64_t second_cache_bytes();

}  // namespace graft

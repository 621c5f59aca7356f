#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace graft {

/// The instruction sets that the CPU kernels are built for, weakest first.
enum class Isa : std::uint8_t { Portable, Avx2, Avx512, Avx512Vnni, Avx512Bf16 };

/// "portable", "avx2", "avx512", "avx512-vnni" or "avx512-bf16".
std::string_view isa_name(Isa isa);

/// Those that this processor runs, weakest first.
std::vector<Isa> supported_isas();

/// The best supported one that GRAFT_ISA allows. Throws InputError for an unknown name there.
Isa best_isa();

}  // namespace graft

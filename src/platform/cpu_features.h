#pragma once

#include <cstdint>

namespace graft {

/// A set of the bits below. kAvx2 and kAvx512 stand for all that Highway's targets need.
using CpuFeatures = std::uint32_t;
inline constexpr CpuFeatures kAvx2 = 1, kAvxVnni = 2, kAvx512 = 4, kAvx512Vnni = 8,
                             kAvx512Bf16 = 16, kNeonDot = 32, kNeonBf16 = 64;

/// Those that both the processor and the system support.
CpuFeatures cpu_features();

/// Of one core, or a modest guess.
std::int64_t second_cache_bytes();

}  // namespace graft

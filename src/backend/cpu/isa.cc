#include "backend/cpu/isa.h"

#include <fmt/format.h>
#include <hwy/targets.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <array>
#include <cstdlib>

#include "platform/error.h"

namespace graft {
namespace {

constexpr std::array<std::string_view, 8> kNames = {"portable", "avx2",        "avx2-vnni",
                                                    "avx512",   "avx512-vnni", "avx512-bf16",
                                                    "neon-dot", "neon-bf16"};

#if defined(__x86_64__)
constexpr Isa kLastCap = Isa::Avx512Bf16;

// Clang 16's __builtin_cpu_supports does not know it.
bool has_avx_vnni() {
  std::array<unsigned, 4> words{};
  return __get_cpuid_count(7, 1, words.data(), &words[1], &words[2], &words[3]) != 0 &&
         (words[0] & bit_AVXVNNI) != 0;
}
#else
constexpr Isa kLastCap = Isa::NeonBf16;
#endif

}  // namespace

std::string_view isa_name(Isa isa) { return kNames.at(static_cast<std::size_t>(isa)); }

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas = {Isa::Portable};
#if defined(__x86_64__)
  // Highway takes AVX for usable even where the system does not save its registers.
  if (!__builtin_cpu_supports("avx")) return isas;
  const std::int64_t targets = hwy::SupportedTargets();
  if ((targets & HWY_AVX2) == 0) return isas;
  isas.push_back(Isa::Avx2);
  if (has_avx_vnni()) isas.push_back(Isa::Avx2Vnni);
  if ((targets & HWY_AVX3) == 0) return isas;
  isas.push_back(Isa::Avx512);
  if (!__builtin_cpu_supports("avx512vnni")) return isas;
  isas.push_back(Isa::Avx512Vnni);
  if (__builtin_cpu_supports("avx512bf16")) isas.push_back(Isa::Avx512Bf16);
#elif defined(__aarch64__)
  if ((::getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return isas;
  isas.push_back(Isa::NeonDot);
  if ((::getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0) isas.push_back(Isa::NeonBf16);
#endif
  return isas;
}

Isa best_isa() {
  const std::vector<Isa> isas = supported_isas();
  const char* cap = std::getenv("GRAFT_ISA");
  if (cap == nullptr || *cap == '\0') return isas.back();
  const auto* end = kNames.begin() + static_cast<int>(kLastCap) + 1;
  const auto* name = std::find(kNames.begin(), end, cap);
  if (name == end) {
    fail_input("GRAFT_ISA is '{}'; use one of {}", cap, fmt::join(kNames.begin(), end, ", "));
  }
  return *(std::ranges::upper_bound(isas, static_cast<Isa>(name - kNames.begin())) - 1);
}

std::int64_t second_cache_bytes() {
  const std::int64_t bytes = ::sysconf(_SC_LEVEL2_CACHE_SIZE);
  return bytes > 0 ? bytes : 512 << 10;
}

}  // namespace graft

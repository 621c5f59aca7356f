#include "backend/cpu/isa.h"

#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"

namespace graft {
namespace {

constexpr std::array<std::string_view, 5> kNames = {"portable", "avx2", "avx512", "avx512-vnni",
                                                    "avx512-bf16"};

}  // namespace

std::string_view isa_name(Isa isa) { return kNames.at(static_cast<std::size_t>(isa)); }

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas = {Isa::Portable};
#if defined(__x86_64__)
  // Highway takes AVX for usable even where the system does not save its registers.
  if (!__builtin_cpu_supports("avx")) return isas;
  const std::int64_t targets = hwy::SupportedTargets();
  if (targets & HWY_AVX2) isas.push_back(Isa::Avx2);
  if (targets & HWY_AVX3) {
    isas.push_back(Isa::Avx512);
    if (!__builtin_cpu_supports("avx512vnni")) return isas;
    isas.push_back(Isa::Avx512Vnni);
    if (__builtin_cpu_supports("avx512bf16")) isas.push_back(Isa::Avx512Bf16);
  }
#endif
  return isas;
}

Isa best_isa() {
  const Isa best = supported_isas().back();
  const char* cap = std::getenv("GRAFT_ISA");
  if (cap == nullptr || *cap == '\0') return best;
  const auto* name = std::ranges::find(kNames, std::string_view(cap));
  if (name == kNames.end()) {
    fail_input("GRAFT_ISA is '{}'; use portable, avx2, avx512, avx512-vnni or avx512-bf16", cap);
  }
  return std::min(best, static_cast<Isa>(name - kNames.begin()));
}

}  // namespace graft

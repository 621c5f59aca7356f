#include "backend/cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "platform/error.h"

namespace graft {
namespace {

using NamedIsa = std::pair<Isa, std::string_view>;

// From the least preferred to the most. GRAFT_ISA rules out those after the one that it names.
constexpr std::array kIsas = {
    NamedIsa{Isa::Portable, "portable"},      NamedIsa{Isa::Avx2, "avx2"},
    NamedIsa{Isa::Avx2Vnni, "avx2-vnni"},     NamedIsa{Isa::Avx512, "avx512"},
    NamedIsa{Isa::Avx512Vnni, "avx512-vnni"}, NamedIsa{Isa::Avx512Bf16, "avx512-bf16"},
#ifndef __x86_64__
    NamedIsa{Isa::NeonDot, "neon-dot"},       NamedIsa{Isa::NeonBf16, "neon-bf16"},
#endif
};

std::vector<Isa> supported_up_to(std::string_view cap) {
  const CpuFeatures lacking = ~cpu_features();
  std::vector<Isa> isas;
  std::string names;
  for (const auto& [isa, name] : kIsas) {
    if (!uses_any(isa, lacking)) isas.push_back(isa);
    if (name == cap) return isas;
    names.append(names.empty() ? "" : ", ").append(name);
  }
  fail_input("GRAFT_ISA is '{}'; use one of {}", cap, names);
}

}  // namespace

std::string_view isa_name(Isa isa) {
  return kIsas.at(std::ranges::find(kIsas, isa, &NamedIsa::first) - kIsas.begin()).second;
}

std::vector<Isa> supported_isas() { return supported_up_to(kIsas.back().second); }

Isa best_isa() {
  const char* cap = std::getenv("GRAFT_ISA");
  return (cap == nullptr || *cap == '\0' ? supported_isas() : supported_up_to(cap)).back();
}

}  // namespace graft

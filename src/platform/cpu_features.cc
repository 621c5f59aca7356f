#include "platform/cpu_features.h"

#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#include <hwy/targets.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include <array>

namespace graft {

CpuFeatures cpu_features() {
  CpuFeatures found = 0;
#if defined(__x86_64__)
  // Highway takes AVX for usable even where the system does not save its registers.
  if (!__builtin_cpu_supports("avx")) return found;
  if ((hwy::SupportedTargets() & HWY_AVX2) != 0) found |= kAvx2;
  if ((hwy::SupportedTargets() & HWY_AVX3) != 0) found |= kAvx512;
  if (__builtin_cpu_supports("avx512vnni")) found |= kAvx512Vnni;
  if (__builtin_cpu_supports("avx512bf16")) found |= kAvx512Bf16;
  // Clang 16's __builtin_cpu_supports does not know AVX-VNNI.
  std::array<unsigned, 4> words{};
  __get_cpuid_count(7, 1, words.data(), &words[1], &words[2], &words[3]);
  if ((words[0] & bit_AVXVNNI) != 0) found |= kAvxVnni;
#elif defined(__aarch64__)
  if ((::getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) found |= kNeonDot;
  if ((::getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0) found |= kNeonBf16;
#endif
  return found;
}

std::int64_t second_cache_bytes() {
  const std::int64_t bytes = ::sysconf(_SC_LEVEL2_CACHE_SIZE);
  return bytes > 0 ? bytes : 512 << 10;
}

}  // namespace graft

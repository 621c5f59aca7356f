#pragma once

// The part of CUDA C++ that the kernels use, for an ordinary compiler. It is included before them.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
#define __forceinline__ inline
// One block runs at a time, unless in a cluster, whose kernels have none of these.
#define __shared__ static

struct uint3 {
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

#pragma GCC visibility push(hidden)
extern uint3 threadIdx;
extern uint3 blockIdx;
extern uint3 blockDim;
extern uint3 gridDim;

void __syncthreads();
void __syncwarp();
float __shfl_xor_sync(unsigned lanes, float value, int apart);
unsigned __ballot_sync(unsigned lanes, bool holds);
unsigned __reduce_add_sync(unsigned lanes, unsigned value);
#pragma GCC visibility pop

inline bool __any_sync(unsigned lanes, bool holds) { return __ballot_sync(lanes, holds) != 0; }
inline bool __all_sync(unsigned lanes, bool holds) { return __ballot_sync(lanes, holds) == lanes; }
inline void __threadfence() {}
inline float4 __ldcg(const float4* address) { return *address; }
inline unsigned atomicInc(unsigned* count, unsigned last) {
  return std::exchange(*count, *count >= last ? 0 : *count + 1);
}
inline void atomicMax(unsigned* largest, unsigned value) { *largest = std::max(*largest, value); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned places) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> (places >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}
inline int __popc(unsigned bits) { return std::popcount(bits); }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

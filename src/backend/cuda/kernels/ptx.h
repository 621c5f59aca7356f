#pragma once

// The instructions that CUDA C++ has no words for. The tests give them bodies for a CPU.

#include <array>
#include <cstddef>
#include <cstdint>

namespace graft::cuda {

/// A lane's part of a matrix that its warp holds. With g = lane / 4 and t = lane % 4, register i of
/// a 16 x 16 left factor has row g + 8 (i % 2), at columns 2 t + 8 (i / 2) and the next.
using Fragment = std::array<std::uint32_t, 4>;
/// Of 16 x 8 sums, value i is in row g + 8 (i / 2) and column 2 t + i % 2.
using Sums = std::array<float, 4>;
/// A warp's 16 rows of sums.
template <int Cols>
using Strip = std::array<Sums, Cols / 8>;

/// Both rounded to nearest even, with `low` in the low half.
__device__ std::uint32_t pack_bf16(float low, float high);
/// To two units in the last place, and 0 below the normal numbers.
__device__ float quick_exp2(float x);

/// sums += a b, in bf16. Each register of b has column g, at rows 2 t and the next; `b_high` has
/// those from 8 on.
__device__ void multiply_add(Sums& sums, const Fragment& a, std::uint32_t b_low,
                             std::uint32_t b_high);

/// Four 8 x 8 matrices from shared memory. Lane 8 i + r gives row r of matrix i, and register i
/// gets that matrix's row g at columns 2 t and the next, or those of its transpose.
__device__ Fragment load_matrices(const std::uint16_t* row);
__device__ Fragment load_matrices_transposed(const std::uint16_t* row);

/// Starts to copy 16 aligned bytes to shared memory, or to write zeros if `reads` is false.
__device__ void start_copy(void* to, const void* from, bool reads);
/// Waits for all that this thread has started.
__device__ void finish_copies();

__device__ void prefetch(const void* address);
/// What the launch asked for.
__device__ std::byte* shared_memory();
__device__ std::uint32_t shared_address(const void* pointer);

/// From sm_90 on a kernel starts while the one before it ends. This waits for that one's results,
/// and lets the next one start.
__device__ void follow_last_kernel();

#ifdef __CUDACC__

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ std::uint32_t pack_bf16(float low, float high) {
  std::uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float quick_exp2(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ void multiply_add(Sums& sums, const Fragment& a, std::uint32_t b_low,
                                             std::uint32_t b_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

__device__ __forceinline__ Fragment load_matrices(const std::uint16_t* row) {
  Fragment part;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(part[0]), "=r"(part[1]), "=r"(part[2]), "=r"(part[3])
               : "r"(shared_address(row))
               : "memory");
  return part;
}

__device__ __forceinline__ Fragment load_matrices_transposed(const std::uint16_t* row) {
  Fragment part;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(part[0]), "=r"(part[1]), "=r"(part[2]), "=r"(part[3])
               : "r"(shared_address(row))
               : "memory");
  return part;
}

__device__ __forceinline__ void start_copy(void* to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(reads ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.L1 [%0];" : : "l"(address));
}

__device__ __forceinline__ std::byte* shared_memory() {
  extern __shared__ uint4 launch_memory[];
  return reinterpret_cast<std::byte*>(launch_memory);
}

__device__ __forceinline__ void follow_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#endif

}  // namespace graft::cuda

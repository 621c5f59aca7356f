#pragma once

// The instructions that only Hopper has: wgmma, mbarriers, and the tensor memory accelerator (TMA).
// The tests give them bodies for a CPU.

#include <boost/preprocessor/arithmetic/add.hpp>
#include <boost/preprocessor/control/expr_if.hpp>
#include <boost/preprocessor/repetition/enum.hpp>
#include <boost/preprocessor/repetition/repeat.hpp>
#include <boost/preprocessor/stringize.hpp>

#include "backend/cuda/kernels/hopper_catalog.h"
#include "backend/cuda/kernels/ptx.h"

namespace graft::cuda {

/// A factor of wgmma in shared memory. It lies in lines of kLineBytes, in which 16-byte run i of
/// line r is at place i ^ (r % 8). Either each line is a row of the left factor or a column of the
/// right one, or the right factor is `Transposed`: each line is then 64 columns of one of its rows,
/// and the next 64 columns lie `panel_bytes` further.
struct SharedFactor {
  std::uint64_t bits;

  __device__ SharedFactor operator+(int bytes) const { return {bits + (bytes >> 4)}; }
};

__device__ inline SharedFactor shared_factor(const void* start, int panel_bytes) {
  constexpr std::uint64_t kSwizzleAndStride = 1ULL << 62 | std::uint64_t{8 * kLineBytes >> 4} << 32;
  // The upper bits of an address tell the block in its cluster.
  constexpr std::uint32_t kWithinBlock = (1 << 18) - 1;
  return {kSwizzleAndStride | static_cast<std::uint32_t>(panel_bytes >> 4) << 16 |
          (shared_address(start) & kWithinBlock) >> 4};
}

/// Starts sums = a b, or that added, over 16 steps. Four warps call it together, for 64 rows.
template <bool Transposed, std::size_t Parts, class Left>
__device__ void start_matmul(std::array<Sums, Parts>& sums, const Left& a, SharedFactor b,
                             bool adds);
/// The same over 32 steps of FP8, with a right factor that is not transposed. The instruction keeps
/// about 14 bits of its sums.
__device__ void start_fp8_matmul(Strip<256>& sums, SharedFactor a, SharedFactor b, bool adds);
/// Those since `begin_matmuls` make a group. Their registers are not to be touched until it is
/// finished.
__device__ void begin_matmuls();
__device__ void commit_matmuls();
/// Waits until at most this many groups are left.
template <int Left>
__device__ void finish_matmuls();

/// Keeps the compiler from moving the use of sums across the calls above.
template <std::size_t Parts>
__device__ inline void pin([[maybe_unused]] std::array<Sums, Parts>& sums) {
#ifdef __CUDACC__
#pragma unroll
  for (int i = 0; i < 4 * int{Parts}; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
#endif
}

/// As e4m3, rounded to nearest even, with the first in the lowest byte.
__device__ std::uint32_t pack_fp8(const std::array<float, 4>& values);

/// A phase ends when all its threads have arrived and all the bytes that they expect have landed.
using Barrier = std::uint64_t;

__device__ void make_barrier(Barrier* barrier, int threads);
__device__ void arrive(Barrier* barrier);
/// At the same place in a block of this cluster.
__device__ void arrive_in_block(Barrier* barrier, int block);
__device__ void arrive_expecting(Barrier* barrier, int bytes);
/// Once all that this thread has given to `start_copy` has landed.
__device__ void arrive_after_copies(Barrier* barrier);
/// Until the phase of this parity has ended. The one before the first counts as ended.
__device__ void wait_for_phase(Barrier* barrier, int parity);

/// A barrier for all threads of the cluster's blocks.
__device__ void sync_cluster();
/// Orders ordinary accesses to shared memory before those of wgmma and TMA.
__device__ void fence_for_async();

/// Before TMA uses a map in global memory, where another may have lain.
__device__ void acquire_map(const TensorMap& map);
/// Start to move the map's box whose corner is at `line` and `first`. What lies outside the matrix
/// is read as zeros, and not written. The second form fills both blocks of a cluster.
__device__ void load_box(void* to, const TensorMap& map, int line, int first, Barrier* barrier);
__device__ void load_box_for_pair(void* to, const TensorMap& map, int line, int first,
                                  Barrier* barrier);
__device__ void store_box(const void* from, const TensorMap& map, int line, int first, bool adds);
/// Waits until at most this many of this thread's boxes are still being read.
template <int Left>
__device__ void finish_stores();

/// A warpgroup gives up registers, or waits to take more.
template <int Count, bool Takes>
__device__ inline void set_registers() {
#ifdef __CUDACC__
  if constexpr (Takes) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
  }
#endif
}

#ifdef __CUDACC__

// clang-format off
#define GRAFT_SUM_NAME(z, i, unused) BOOST_PP_EXPR_IF(i, ", ") "%" #i
#define GRAFT_SUM(z, i, unused) "+f"(sums[(i) / 4][(i) % 4])
#define GRAFT_INPUT(count, i) "%" BOOST_PP_STRINGIZE(BOOST_PP_ADD(count, i))
#define GRAFT_WGMMA_OPENING(shape, count) \
  "{ .reg .pred adds; setp.ne.b32 adds, " GRAFT_INPUT(count, 0) ", 0; " \
  "wgmma.mma_async.sync.aligned.m64n" shape " {" BOOST_PP_REPEAT(count, GRAFT_SUM_NAME, ~) "}, "
#define GRAFT_WGMMA(cols, count) \
  if constexpr (Parts * 8 == (cols) && std::is_same_v<Left, SharedFactor>) { \
    asm volatile(GRAFT_WGMMA_OPENING(#cols "k16.f32.bf16.bf16", count) \
                 GRAFT_INPUT(count, 3) ", " \
                 GRAFT_INPUT(count, 1) ", adds, 1, 1, 0, " GRAFT_INPUT(count, 2) "; }" \
                 : BOOST_PP_ENUM(count, GRAFT_SUM, ~) \
                 : "r"(int{adds}), "l"(b.bits), "n"(int{Transposed}), "l"(a.bits)); \
  } else if constexpr (Parts * 8 == (cols)) { \
    asm volatile(GRAFT_WGMMA_OPENING(#cols "k16.f32.bf16.bf16", count) \
                 "{" GRAFT_INPUT(count, 3) ", " \
                 GRAFT_INPUT(count, 4) ", " GRAFT_INPUT(count, 5) ", " GRAFT_INPUT(count, 6) "}, " \
                 GRAFT_INPUT(count, 1) ", adds, 1, 1, " GRAFT_INPUT(count, 2) "; }" \
                 : BOOST_PP_ENUM(count, GRAFT_SUM, ~) \
                 : "r"(int{adds}), "l"(b.bits), "n"(int{Transposed}), \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
  }
// clang-format on

template <bool Transposed, std::size_t Parts, class Left>
__device__ void start_matmul(std::array<Sums, Parts>& sums, const Left& a, SharedFactor b,
                             bool adds) {
  static_assert(Parts == 4 || Parts == 8 || Parts == 16 || Parts == 32);
  GRAFT_WGMMA(32, 16)
  GRAFT_WGMMA(64, 32)
  GRAFT_WGMMA(128, 64)
  GRAFT_WGMMA(256, 128)
}

__device__ __forceinline__ void start_fp8_matmul(Strip<256>& sums, SharedFactor a, SharedFactor b,
                                                 bool adds) {
  asm volatile(GRAFT_WGMMA_OPENING("256k32.f32.e4m3.e4m3", 128) "%129, %130, adds, 1, 1; }"
               : BOOST_PP_ENUM(128, GRAFT_SUM, ~)
               : "r"(int{adds}), "l"(a.bits), "l"(b.bits));
}

__device__ __forceinline__ std::uint32_t pack_fp8(const std::array<float, 4>& values) {
  std::uint32_t four = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return four;
}

__device__ __forceinline__ void begin_matmuls() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_matmuls() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Left>
__device__ void finish_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Left) : "memory");
}

__device__ __forceinline__ void make_barrier(Barrier* barrier, int threads) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(threads)
               : "memory");
}

__device__ __forceinline__ void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

__device__ __forceinline__ void arrive_in_block(Barrier* barrier, int block) {
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
      "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(barrier)),
      "r"(block)
      : "memory");
}

__device__ __forceinline__ void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

__device__ __forceinline__ void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

__device__ __forceinline__ void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; "
      "@!ended bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void fence_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void acquire_map(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void load_box(void* to, const TensorMap& map, int line, int first,
                                         Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(first), "r"(line), "r"(shared_address(barrier))
      : "memory");
}

__device__ __forceinline__ void load_box_for_pair(void* to, const TensorMap& map, int line,
                                                  int first, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(first), "r"(line), "r"(shared_address(barrier)), "h"(std::uint16_t{3})
      : "memory");
}

__device__ __forceinline__ void store_box(const void* from, const TensorMap& map, int line,
                                          int first, bool adds) {
  if (adds) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::
            "l"(&map),
        "r"(first), "r"(line), "r"(shared_address(from))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
        "r"(first), "r"(line), "r"(shared_address(from))
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

template <int Left>
__device__ void finish_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Left) : "memory");
}

#endif

/// The barriers of `Stages` buffers that some threads fill and others use, in turn.
template <int Stages>
struct Ring {
  std::array<Barrier, Stages> filled;
  std::array<Barrier, Stages> freed;

  __device__ void make(int fillers, int users) {
    for (int stage = 0; stage < Stages; ++stage) {
      make_barrier(&filled[stage], fillers);
      make_barrier(&freed[stage], users);
    }
    fence_for_async();
  }

  __device__ Barrier* filled_at(unsigned turn) { return &filled[turn % Stages]; }
  __device__ Barrier* freed_at(unsigned turn) { return &freed[turn % Stages]; }
  __device__ void wait_until_filled(unsigned turn) {
    wait_for_phase(filled_at(turn), static_cast<int>(turn / Stages % 2));
  }
  __device__ void wait_until_free(unsigned turn) {
    wait_for_phase(freed_at(turn), static_cast<int>(1 - turn / Stages % 2));
  }
};

}  // namespace graft::cuda

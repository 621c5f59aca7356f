// The instructions that lanes run together, as NVIDIA's manual of PTX defines them.

#include <cmath>
#include <cstring>

#include "emulation/blocks.h"
#include "emulation/device.h"
#include "tensor/dtype.h"
// After the builtins.
#include "backend/cuda/kernels/ptx.h"

using graft::emulation::kLanes;
using graft::emulation::LaneData;
using graft::emulation::meet_warp;
using graft::emulation::require;

namespace {

template <class Value>
Value& of(const LaneData& lanes, int lane) {
  return *static_cast<Value*>(lanes[lane]);
}

void require_all(unsigned lanes) { require(lanes == 0xffffffff, "a mask of all lanes"); }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
void __syncwarp() {
  meet_warp(nullptr, [](const LaneData& /*lanes*/) {});
}

float __shfl_xor_sync(unsigned lanes, float value, int apart) {
  struct Shuffle {
    float value;
    int apart;
    float result;
  } own{value, apart, 0};
  require_all(lanes);
  meet_warp(&own, [](const LaneData& all) {
    for (int lane = 0; lane < kLanes; ++lane) {
      of<Shuffle>(all, lane).result = of<Shuffle>(all, lane ^ of<Shuffle>(all, lane).apart).value;
    }
  });
  return own.result;
}

unsigned __ballot_sync(unsigned lanes, bool holds) {
  unsigned own = holds ? 1 : 0;
  require_all(lanes);
  meet_warp(&own, [](const LaneData& all) {
    unsigned mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= of<unsigned>(all, lane) << lane;
    for (int lane = 0; lane < kLanes; ++lane) of<unsigned>(all, lane) = mask;
  });
  return own;
}

unsigned __reduce_add_sync(unsigned lanes, unsigned value) {
  require_all(lanes);
  meet_warp(&value, [](const LaneData& all) {
    unsigned sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += of<unsigned>(all, lane);
    for (int lane = 0; lane < kLanes; ++lane) of<unsigned>(all, lane) = sum;
  });
  return value;
}
// NOLINTEND(bugprone-reserved-identifier)

namespace graft::cuda {
namespace {

constexpr std::size_t kLineBytes = 16;

void require_shared_line(const void* line) {
  const std::span<const std::byte> shared = emulation::block_memory();
  const auto offset =
      reinterpret_cast<std::uintptr_t>(line) - reinterpret_cast<std::uintptr_t>(shared.data());
  require(offset < shared.size() && offset % kLineBytes == 0, "16 aligned bytes of shared memory");
}

template <bool Transposed>
Fragment load_four(const std::uint16_t* row) {
  struct Load {
    const std::uint16_t* row;
    Fragment result;
  } own{row, {}};
  require_shared_line(row);
  meet_warp(&own, [](const LaneData& all) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int i) -> std::uint32_t {
          const int across = lane % 4 * 2 + i;
          return of<Load>(all, 8 * matrix + (Transposed ? across : lane / 4))
              .row[Transposed ? lane / 4 : across];
        };
        of<Load>(all, lane).result[matrix] = element(0) | element(1) << 16;
      }
    }
  });
  return own.result;
}

struct Factors {
  Sums& sums;
  const Fragment& a;
  std::array<std::uint32_t, 2> b;
};

// "Matrix Fragments for mma.m16n8k16 with floating point type", by its names.
void multiply_fragments(const LaneData& all) {
  float a[16][16];
  float b[16][8];
  float products[16][8] = {};
  const auto element = [](const auto& registers, int i) {
    return bf16_to_f32(static_cast<std::uint16_t>(registers[i / 2] >> (i % 2 * 16)));
  };
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2;
    const int in_group = lane % 4;
    const Factors& own = of<Factors>(all, lane);
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(own.a, i);
    }
    for (int i = 0; i < 4; ++i)
      b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(own.b, i);
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int col = 0; col < 8; ++col) products[row][col] += a[row][k] * b[k][col];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      of<Factors>(all, lane).sums[i] +=
          products[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    }
  }
}

}  // namespace

std::uint32_t pack_bf16(float low, float high) {
  return f32_to_bf16(low) | std::uint32_t{f32_to_bf16(high)} << 16;
}

float quick_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

void multiply_add(Sums& sums, const Fragment& a, std::uint32_t b_low, std::uint32_t b_high) {
  Factors own{sums, a, {b_low, b_high}};
  meet_warp(&own, multiply_fragments);
}

Fragment load_matrices(const std::uint16_t* row) { return load_four<false>(row); }
Fragment load_matrices_transposed(const std::uint16_t* row) { return load_four<true>(row); }

void start_copy(void* to, const void* from, bool reads) {
  require_shared_line(to);
  require(reinterpret_cast<std::uintptr_t>(from) % kLineBytes == 0,
          "an asynchronous copy to be aligned");
  // It may land at any time from now on.
  std::memset(to, 0xff, kLineBytes);
  emulation::unfinished().copies.emplace_back(to, reads ? from : nullptr);
}

void finish_copies() { emulation::unfinished().land_copies(); }

void prefetch(const void* address) { std::ignore = *static_cast<const volatile char*>(address); }

std::byte* shared_memory() { return emulation::block_memory().data(); }

std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(static_cast<const std::byte*>(pointer) - shared_memory()) |
         emulation::block_in_cluster() << 24;
}

void follow_last_kernel() {}

}  // namespace graft::cuda

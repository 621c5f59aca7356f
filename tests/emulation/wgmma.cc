// Hopper's asynchronous matmuls, as NVIDIA's manual of PTX defines them. They read their factors
// and write their sums only when they are waited for. No warp needs another's, so each does its own
// rows.

#include <algorithm>
#include <cstring>

#include "emulation/blocks.h"
#include "emulation/device.h"
#include "tensor/dtype.h"
// After the builtins.
#include "backend/cuda/kernels/hopper.h"

namespace graft::cuda {
namespace {

using emulation::kLanes;
using emulation::require;
using emulation::unfinished;

constexpr int kSteps = 16;
constexpr int kMaxCols = 256;

/// "Matrix Descriptor Format", with the 128-byte swizzle.
class Descriptor {
 public:
  explicit Descriptor(std::uint64_t bits)
      : start_((bits & 0x3fff) << 4),
        leading_((bits >> 16 & 0x3fff) << 4),
        stride_((bits >> 32 & 0x3fff) << 4) {
    require(bits >> 46 == 1U << 16, "a descriptor with the 128-byte swizzle and no base offset");
  }

  /// `index` is the left factor's row, or the right one's column.
  float at(std::size_t index, std::size_t step, bool transposed) const {
    const std::size_t plain =
        start_ + (transposed
                      ? index % 64 * 2 + index / 64 * leading_ + step % 8 * 128 + step / 8 * stride_
                      : index % 8 * 128 + index / 8 * stride_ + step * 2);
    require(plain < memory_.size(), "a factor within shared memory");
    std::uint16_t bits = 0;
    std::memcpy(&bits, &memory_[plain ^ (plain >> 3 & 0x70)], sizeof bits);
    return bf16_to_f32(bits);
  }

 private:
  std::span<const std::byte> memory_ = emulation::block_memory();
  std::size_t start_;
  std::size_t leading_;
  std::size_t stride_;
};

struct Started {
  Sums* sums;
  int cols;
  /// The left factor is one of these two.
  const Fragment* registers;
  std::uint64_t a;
  std::uint64_t b;
  bool transposed;
  bool adds;
};

void multiply_rows(const emulation::LaneData& lanes) {
  const auto own = [&](int lane) -> const Started& { return *static_cast<Started*>(lanes[lane]); };
  const Started& all = own(0);
  float a[16][kSteps];
  if (all.registers != nullptr) {
    for (int i = 0; i < 8 * kLanes; ++i) {
      const int lane = i / 8;
      const std::uint32_t pair = (*own(lane).registers)[i % 8 / 2];
      a[lane / 4 + (i & 2) * 4][lane % 4 * 2 + (i & 1) + (i & 4) * 2] =
          bf16_to_f32(static_cast<std::uint16_t>(pair >> (i & 1) * 16));
    }
  } else {
    const Descriptor left(all.a);
    const std::size_t top = threadIdx.x / kLanes % 4 * 16;
    for (int i = 0; i < 16 * kSteps; ++i)
      a[i / kSteps][i % kSteps] = left.at(top + i / kSteps, i % kSteps, false);
  }
  const Descriptor right(all.b);
  for (int part = 0; part < all.cols / 8; ++part) {
    float products[16][8] = {};
    for (int step = 0; step < kSteps; ++step) {
      float b[8];
      for (int col = 0; col < 8; ++col) b[col] = right.at(8 * part + col, step, all.transposed);
      for (int row = 0; row < 16; ++row) {
        for (int col = 0; col < 8; ++col) products[row][col] += a[row][step] * b[col];
      }
    }
    for (int i = 0; i < 4 * kLanes; ++i) {
      const int lane = i / 4;
      float& sum = own(lane).sums[part][i % 4];
      sum = (all.adds ? sum : 0) + products[lane / 4 + (i & 2) * 4][lane % 4 * 2 + (i & 1)];
    }
  }
}

}  // namespace

template <bool Transposed, std::size_t Parts, class Left>
void start_matmul(std::array<Sums, Parts>& sums, const Left& a, SharedFactor b, bool adds) {
  static_assert(8 * Parts <= kMaxCols);
  Started started{sums.data(), 8 * Parts, nullptr, 0, b.bits, Transposed, adds};
  if constexpr (std::is_same_v<Left, Fragment>) {
    started.registers = &a;
  } else {
    started.a = a.bits;
  }
  unfinished().matmuls.emplace_back(
      [started]() mutable { emulation::meet_warp(&started, multiply_rows); });
}

template void start_matmul<false>(Strip<32>&, const SharedFactor&, SharedFactor, bool);
template void start_matmul<false>(Strip<64>&, const SharedFactor&, SharedFactor, bool);
template void start_matmul<false>(Strip<128>&, const SharedFactor&, SharedFactor, bool);
template void start_matmul<false>(Strip<256>&, const SharedFactor&, SharedFactor, bool);
template void start_matmul<true>(Strip<256>&, const SharedFactor&, SharedFactor, bool);
template void start_matmul<true>(Strip<64>&, const Fragment&, SharedFactor, bool);
template void start_matmul<true>(Strip<128>&, const Fragment&, SharedFactor, bool);
template void start_matmul<true>(Strip<256>&, const Fragment&, SharedFactor, bool);

void begin_matmuls() { require(unfinished().matmuls.empty(), "the last matmuls to be committed"); }

void commit_matmuls() {
  unfinished().matmul_groups.push_back(std::exchange(unfinished().matmuls, {}));
}

template <int Left>
void finish_matmuls() {
  for (auto& groups = unfinished().matmul_groups; std::ssize(groups) > Left; groups.pop_front()) {
    for (const auto& run : groups.front()) run();
  }
}

template void finish_matmuls<0>();
template void finish_matmuls<1>();

}  // namespace graft::cuda

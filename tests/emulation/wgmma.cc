// Hopper's asynchronous matmuls, as NVIDIA's manual of PTX defines them. They read their factors
// and write their sums only when they are waited for. No warp needs another's, so each does its own
// rows.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "emulation/blocks.h"
#include "emulation/device.h"
#include "tensor/scales.h"
// After the builtins.
#include "backend/cuda/kernels/hopper.h"

namespace graft::cuda {
namespace {

using emulation::kLanes;
using emulation::require;
using emulation::unfinished;

/// What an instruction takes of each line.
constexpr int kStepBytes = 32;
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
  float at(std::size_t index, std::size_t step, bool transposed, bool fp8) const {
    const std::size_t plain =
        start_ + (transposed
                      ? index % 64 * 2 + index / 64 * leading_ + step % 8 * 128 + step / 8 * stride_
                      : index % 8 * 128 + index / 8 * stride_ + step * (fp8 ? 1 : 2));
    require(plain < memory_.size(), "a factor within shared memory");
    const std::byte& first = memory_[plain ^ (plain >> 3 & 0x70)];
    if (fp8) return e4m3_to_f32(first);
    std::uint16_t bits = 0;
    std::memcpy(&bits, &first, sizeof bits);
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
  bool fp8 = false;
};

void multiply_rows(const emulation::LaneData& lanes) {
  const auto own = [&](int lane) -> const Started& { return *static_cast<Started*>(lanes[lane]); };
  const Started& all = own(0);
  const int steps = all.fp8 ? kStepBytes : kStepBytes / 2;
  float a[16][kStepBytes];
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
    for (int i = 0; i < 16 * steps; ++i)
      a[i / steps][i % steps] = left.at(top + i / steps, i % steps, false, all.fp8);
  }
  const Descriptor right(all.b);
  for (int part = 0; part < all.cols / 8; ++part) {
    float products[16][8] = {};
    for (int step = 0; step < steps; ++step) {
      float b[8];
      for (int col = 0; col < 8; ++col)
        b[col] = right.at(8 * part + col, step, all.transposed, all.fp8);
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

void start(Started started) {
  unfinished().matmuls.emplace_back(
      [started]() mutable { emulation::meet_warp(&started, multiply_rows); });
}

/// The nearest code, or the even one of two.
std::uint32_t nearest_e4m3(float value) {
  constexpr std::uint32_t kLargest = 0x7e;
  if (std::isnan(value)) return kLargest + 1;
  const auto halfway_after = [](std::uint32_t code) {
    return (e4m3_to_f32(static_cast<std::byte>(code)) +
            e4m3_to_f32(static_cast<std::byte>(code + 1))) /
           2;
  };
  const float size = std::abs(value);
  std::uint32_t code = 0;
  for (std::uint32_t bit = 0x40; bit > 0; bit /= 2) {
    if (code + bit <= kLargest && size > halfway_after(code + bit - 1)) code += bit;
  }
  if (code % 2 == 1 && size == halfway_after(code)) ++code;
  return code | (std::signbit(value) ? 0x80 : 0);
}

}  // namespace

std::uint32_t pack_fp8(const std::array<float, 4>& values) {
  std::uint32_t four = 0;
  for (int i = 0; i < 4; ++i) four |= nearest_e4m3(values[i]) << 8 * i;
  return four;
}

void start_fp8_matmul(Strip<kMaxCols>& sums, SharedFactor a, SharedFactor b, bool adds) {
  start({sums.data(), kMaxCols, nullptr, a.bits, b.bits, false, adds, true});
}

template <bool Transposed, std::size_t Parts, class Left>
void start_matmul(std::array<Sums, Parts>& sums, const Left& a, SharedFactor b, bool adds) {
  static_assert(8 * Parts <= kMaxCols);
  Started started{sums.data(), 8 * Parts, nullptr, 0, b.bits, Transposed, adds};
  if constexpr (std::is_same_v<Left, Fragment>) {
    started.registers = &a;
  } else {
    started.a = a.bits;
  }
  start(started);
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

// Rounding a matmul's factors to FP8. See Term::low_precision.

#include "backend/cuda/kernels/hopper.h"
#include "backend/cuda/kernels/values.h"

namespace graft::cuda {
namespace {

using Job = Fp8Rounding;

/// Magnitudes compare as their bits do, with NaN above all. A pair of bf16 gives the larger's.
__device__ inline unsigned larger_of(unsigned largest, std::uint32_t pair) {
  const unsigned low = pair << 17 >> 1;
  const unsigned high = pair & 0x7fff0000;
  const unsigned own = low > high ? low : high;
  return own > largest ? own : largest;
}

/// The power of two that brings a line's largest magnitude to between 128 and 256.
struct LineScale {
  float inverse;
  float scale;

  __device__ explicit LineScale(unsigned largest) {
    constexpr int kInfinite = 255;
    const auto exponent = static_cast<int>(largest >> 23);
    const int own = exponent > 8 ? exponent - 7 : 1;
    inverse = std::bit_cast<float>((254 - own) << 23);
    scale = exponent == kInfinite ? NAN : std::bit_cast<float>(own << 23);
  }
};

__device__ inline uint4 run_at(const Matrix& lines, Index line, Index col) {
  return *reinterpret_cast<const uint4*>(reinterpret_cast<const std::uint16_t*>(lines.data) +
                                         line * lines.row_stride + col);
}

__device__ inline float low_of(std::uint32_t pair) { return widen(DType::BF16, pair); }
__device__ inline float high_of(std::uint32_t pair) { return widen(DType::BF16, pair >> 16); }

/// Calls `body(a run, its place in the joined row)` for this thread's part of a row.
template <class Body>
__device__ inline void for_runs(const Job& job, Index row, const Body& body) {
  int first = 0;
  for (int i = 0; i < job.count; ++i) {
    const auto cols = static_cast<int>(job.parts[i].cols);
#pragma unroll 4
    for (int col = thread() * kRun; col < cols; col += team_size() * kRun) {
      body(run_at(job.parts[i], row, col), first + col);
    }
    first += cols;
  }
}

/// A block's square of the parts, which lie one below the other. A thread has a run of columns in
/// kRun rows that follow one another.
struct Patch {
  static constexpr int kAcross = Job::kPatch / kRun;
  static_assert(kAcross * kAcross == kBlockThreads);

  int top = static_cast<int>(blockIdx.y) * Job::kPatch + thread() / kAcross * kRun;
  int col = static_cast<int>(blockIdx.x) * Job::kPatch + thread() % kAcross * kRun;
  /// Zeros beyond the ends.
  std::array<std::array<std::uint32_t, 4>, kRun> pairs{};

  __device__ explicit Patch(const Job& job) {
    int index = 0;
    Index row = top;
    for (; index < job.count && row >= job.parts[index].rows; ++index) row -= job.parts[index].rows;
    if (index == job.count || col >= job.parts[0].cols) return;
    for_run([&](int i) {
      const uint4 run = run_at(job.parts[index], row + i, col);
      pairs[i] = {run.x, run.y, run.z, run.w};
    });
  }

  __device__ float at(int row, int own) const {
    return own % 2 == 0 ? low_of(pairs[row][own / 2]) : high_of(pairs[row][own / 2]);
  }
};

}  // namespace

// A team for each row. Its second reading comes from the cache.
GRAFT_KERNEL(round_rows_to_fp8) {
  const Index row = team_item();
  if (row >= job.parts[0].rows) return;
  unsigned largest = 0;
  for_runs(job, row, [&](const uint4& run, int /*place*/) {
    largest = larger_of(larger_of(larger_of(larger_of(largest, run.x), run.y), run.z), run.w);
  });
  // Only the exponent matters, and as a number it passes through a maximum of floats.
  const LineScale line(static_cast<unsigned>(team_max(static_cast<float>(largest >> 23))) << 23);
  if (thread() == 0) job.scales[row] = line.scale;
  const auto four = [&](std::uint32_t first, std::uint32_t second) {
    return pack_fp8({low_of(first) * line.inverse, high_of(first) * line.inverse,
                     low_of(second) * line.inverse, high_of(second) * line.inverse});
  };
  for_runs(job, row, [&](const uint4& run, int place) {
    *reinterpret_cast<uint2*>(job.lines + row * job.stride + place) = {four(run.x, run.y),
                                                                       four(run.z, run.w)};
  });
}

// A maximum does not depend on its order, so these atomics keep a run repeatable.
GRAFT_KERNEL(fp8_column_maxima) {
  __shared__ unsigned all[Patch::kAcross][Job::kPatch];
  const Patch patch(job);
  for_run([&](int own) {
    unsigned largest = 0;
    for_run([&](int row) {
      largest = larger_of(largest, std::bit_cast<std::uint32_t>(patch.at(row, own)));
    });
    all[thread() / Patch::kAcross][thread() % Patch::kAcross * kRun + own] = largest;
  });
  __syncthreads();
  const int col = static_cast<int>(blockIdx.x) * Job::kPatch + thread();
  if (thread() >= Job::kPatch || col >= job.parts[0].cols) return;
  unsigned largest = 0;
  for (const auto& row : all) largest = larger_of(largest, row[thread()]);
  atomicMax(job.maxima + col, largest);
}

// Each column becomes a line, by way of shared memory.
GRAFT_KERNEL(round_columns_to_fp8) {
  __shared__ uint2 turned[Job::kPatch][Patch::kAcross];
  const Patch patch(job);
  const auto cols = static_cast<int>(job.parts[0].cols);
  const int across = thread() % Patch::kAcross;
  const int down = thread() / Patch::kAcross;
  for_run([&](int own) {
    if (patch.col >= cols) return;
    const LineScale line(job.maxima[patch.col + own]);
    if (patch.top == 0) job.scales[patch.col + own] = line.scale;
    const auto four = [&](int row) {
      return pack_fp8({patch.at(row, own) * line.inverse, patch.at(row + 1, own) * line.inverse,
                       patch.at(row + 2, own) * line.inverse,
                       patch.at(row + 3, own) * line.inverse});
    };
    turned[across * kRun + own][down ^ across] = {four(0), four(4)};
  });
  __syncthreads();
  const int place = static_cast<int>(blockIdx.y) * Job::kPatch + across * kRun;
  for_run([&](int own) {
    const int col = static_cast<int>(blockIdx.x) * Job::kPatch + down * kRun + own;
    if (col >= cols || place >= job.stride) return;
    *reinterpret_cast<uint2*>(job.lines + col * job.stride + place) =
        turned[down * kRun + own][across ^ down];
  });
}

}  // namespace graft::cuda

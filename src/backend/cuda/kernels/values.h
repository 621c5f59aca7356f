#pragma once

// Reading and writing floats of any type. On a device they lie at multiples of their size.

#include <bit>

#include "backend/cuda/kernels/threads.h"

namespace graft::cuda {

/// Values that follow one another in memory. Those past the end of a row are zero.
using Run = std::array<float, kRun>;

__device__ inline float* floats(const Matrix& m, Index row, Index col = 0) {
  return reinterpret_cast<float*>(m.data) + row * m.row_stride + col * m.col_stride;
}

__device__ inline bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % sizeof(uint4) == 0;
}

__device__ inline float widen(DType type, std::uint32_t bits) {
  const auto half = static_cast<std::uint16_t>(bits);
  return type == DType::BF16 ? bf16_to_f32(half) : f16_to_f32(half);
}

__device__ inline float rounded_to(DType type, float value) {
  return type == DType::F32 ? value : std::bit_cast<float>(pack_bf16(0, value));
}

__device__ inline float load_value(DType type, const std::byte* values, Index index) {
  if (type == DType::F32) return reinterpret_cast<const float*>(values)[index];
  return widen(type, reinterpret_cast<const std::uint16_t*>(values)[index]);
}

__device__ inline void store_value(DType type, std::byte* values, Index index, float value) {
  if (type == DType::F32) {
    reinterpret_cast<float*>(values)[index] = value;
  } else {
    reinterpret_cast<std::uint16_t*>(values)[index] =
        static_cast<std::uint16_t>(pack_bf16(value, 0));
  }
}

__device__ inline float load(const Matrix& m, Index row, Index col = 0) {
  return load_value(m.type, m.data, m.position(row, col));
}

__device__ inline void store(const Matrix& m, Index row, Index col, float value,
                             bool accumulate = false) {
  store_value(m.type, m.data, m.position(row, col), accumulate ? load(m, row, col) + value : value);
}

template <class Body>
__device__ inline void for_run(const Body& body) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) body(i);
}

template <class Value>
__device__ inline Run make_run(const Value& value) {
  Run run;
  for_run([&](int i) { run[i] = value(i); });
  return run;
}

__device__ inline Run load_run(DType type, const std::byte* first, Index count) {
  if (count < kRun || !is_aligned(first)) {
    return make_run([&](int i) { return i < count ? load_value(type, first, i) : 0.0F; });
  }
  if (type == DType::F32) {
    const float4 low = reinterpret_cast<const float4*>(first)[0];
    const float4 high = reinterpret_cast<const float4*>(first)[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }
  const uint4 pairs = *reinterpret_cast<const uint4*>(first);
  const std::array words{pairs.x, pairs.y, pairs.z, pairs.w};
  const auto widened = [&](DType known) {
    return make_run([&](int i) { return widen(known, words[i / 2] >> (i % 2 * 16)); });
  };
  return type == DType::BF16 ? widened(DType::BF16) : widened(DType::F16);
}

__device__ inline void store_run(DType type, std::byte* first, Index count, const Run& run) {
  if (count < kRun || !is_aligned(first)) {
    for_run([&](int i) {
      if (i < count) store_value(type, first, i, run[i]);
    });
  } else if (type == DType::F32) {
    reinterpret_cast<float4*>(first)[0] = {run[0], run[1], run[2], run[3]};
    reinterpret_cast<float4*>(first)[1] = {run[4], run[5], run[6], run[7]};
  } else {
    *reinterpret_cast<uint4*>(first) = {pack_bf16(run[0], run[1]), pack_bf16(run[2], run[3]),
                                        pack_bf16(run[4], run[5]), pack_bf16(run[6], run[7])};
  }
}

/// Part of a row of a row-major matrix.
struct Row {
  std::byte* data;
  DType type;
  Index count;

  __device__ float operator[](Index i) const { return load_value(type, data, i); }
  __device__ void set(Index i, float value) const { store_value(type, data, i, value); }
  __device__ Run run(Index i) const {
    return load_run(type, data + float_bytes(type, i), count - i);
  }

  __device__ void set_run(Index i, Run values, bool accumulate = false) const {
    if (accumulate) {
      const Run old = run(i);
      for_run([&](int j) { values[j] += old[j]; });
    }
    store_run(type, data + float_bytes(type, i), count - i, values);
  }
};

__device__ inline Row row_of(const Matrix& m, Index row) { return {m.at(row), m.type, m.cols}; }

/// A head, or any other of the equal groups of a row.
__device__ inline Row group_of(const Matrix& m, Index row, Index group, Index width) {
  return {m.at(row, group * width), m.type, width};
}

__device__ inline float add_products(float sum, const Run& left, const Run& right) {
  for_run([&](int i) { sum = fmaf(left[i], right[i], sum); });
  return sum;
}

/// By this thread alone.
__device__ inline float dot(const Row& left, const Row& right) {
  float sum = 0;
  for (Index i = 0; i < left.count; i += kRun) sum = add_products(sum, left.run(i), right.run(i));
  return sum;
}

__device__ inline float team_dot(const Row& left, const Row& right) {
  float sum = 0;
  for_team_columns(left.count, kRun,
                   [&](Index i) { sum = add_products(sum, left.run(i), right.run(i)); });
  return team_sum(sum);
}

}  // namespace graft::cuda

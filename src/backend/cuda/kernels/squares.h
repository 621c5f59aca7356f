#pragma once

// Matrices of 16 x 16 that a warp holds, and their products on tensor cores. A factor is split into
// a sum of bf16 parts, each of which adds eight bits to a product's accuracy.

#include "backend/cuda/kernels/values.h"

namespace graft::cuda {

inline constexpr int kSide = DeltaLayout::kSide;
inline constexpr int kAllParts = DeltaLayout::kAllParts;

/// A lane's values: the Sums of the left half, and then those of the right.
using Square = std::array<float, 8>;
/// A value for each of the two rows in which a lane has values.
using RowPair = std::array<float, 2>;
/// The largest part first.
template <std::size_t Parts>
using Split = std::array<Fragment, Parts>;
/// A Split in memory, where a warp reads each part with one instruction, in the order of a right
/// factor's registers.
template <std::size_t Parts>
using Stored = std::array<std::array<uint4, kWarp>, Parts>;

/// Calls `body(i)` from 0 to `count`, which is at most `Max`, so that `i` may index registers.
template <int Max, class Body>
__device__ inline void unrolled(const Body& body, int count = Max) {
#pragma unroll
  for (int i = 0; i < Max; ++i) {
    if (i < count) body(i);
  }
}

/// One of a lane's values in a square.
struct Cell {
  int index;
  int owner = lane();

  __device__ int half() const { return index / 2 % 2; }
  __device__ int row() const { return owner / 4 + 8 * half(); }
  __device__ int col() const { return owner % 4 * 2 + index % 2 + index / 4 * 8; }
  __device__ float operator()(const Square& square) const { return square[index]; }
};

template <class Value>
__device__ inline Square make_square(const Value& value) {
  Square square;
  unrolled<8>([&](int i) { square[i] = value(Cell{i}); });
  return square;
}

__device__ inline void add(Square& sums, const Square& terms) {
  unrolled<8>([&](int i) { sums[i] += terms[i]; });
}

/// This lane's partial sum of each row's dot product. row_totals joins them.
__device__ inline void add_row_dots(RowPair& sums, const Square& left, const Square& right) {
  unrolled<8>([&](int i) { sums[Cell{i}.half()] = fmaf(left[i], right[i], sums[Cell{i}.half()]); });
}

__device__ inline RowPair row_totals(const RowPair& partials) {
  return {warp_sum<4>(partials[0]), warp_sum<4>(partials[1])};
}

template <class Value>
__device__ inline RowPair make_row_pair(const Value& value) {
  return {value(Cell{0}), value(Cell{2})};
}

/// Calls `body(cell)` for each row, in one of its lanes.
template <class Body>
__device__ inline void for_rows(const Body& body) {
  if (lane() % 4 == 0) unrolled<2>([&](int half) { body(Cell{2 * half}); });
}

__device__ inline Square widened(const Fragment& part) {
  return make_square([&](Cell cell) {
    const std::uint32_t pair = part[cell.index / 2];
    return std::bit_cast<float>(cell.index % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
  });
}

template <std::size_t Parts>
__device__ inline Split<Parts> split(Square rest) {
  Split<Parts> parts;
  unrolled<Parts>([&](int part) {
    unrolled<4>([&](int i) { parts[part][i] = pack_bf16(rest[2 * i], rest[2 * i + 1]); });
    const Square taken = widened(parts[part]);
    unrolled<8>([&](int i) { rest[i] -= taken[i]; });
  });
  return parts;
}

template <std::size_t Parts>
__device__ inline Square joined(const Split<Parts>& parts) {
  Square sums = widened(parts[0]);
  unrolled<Parts - 1>([&](int part) { add(sums, widened(parts[part + 1])); });
  return sums;
}

/// sums += a b', without the terms that lie below the last part of the longer factor.
template <std::size_t A, std::size_t B>
__device__ inline void add_product(Square& sums, const Split<A>& a, const Split<B>& b) {
  // Tensor cores truncate each sum. So the smallest terms come first, and two factors that have
  // every bit of an f32 are multiplied apart from `sums`.
  constexpr int kOrders = std::max(A, B);
  constexpr bool kApart = A == kAllParts && B == kAllParts;
  std::array<Sums, 2> halves{};
  if (!kApart) unrolled<8>([&](int i) { halves[i / 4][i % 4] = sums[i]; });
  unrolled<kOrders>([&](int step) {
    unrolled<A>([&](int i) {
      const int j = kOrders - 1 - step - i;
      if (j < 0 || j >= static_cast<int>(B)) return;
      unrolled<2>([&](int half) { multiply_add(halves[half], a[i], b[j][half], b[j][half + 2]); });
    });
  });
  unrolled<8>(
      [&](int i) { sums[i] = kApart ? sums[i] + halves[i / 4][i % 4] : halves[i / 4][i % 4]; });
}

/// Exactly, as a product with the identity.
template <std::size_t Parts>
__device__ inline Split<Parts> transposed(Split<Parts> parts) {
  const Split<1> identity =
      split<1>(make_square([](Cell cell) { return cell.row() == cell.col() ? 1.0F : 0.0F; }));
  unrolled<Parts>([&](int part) {
    Square turned{};
    add_product(turned, identity, Split<1>{parts[part]});
    parts[part] = split<1>(turned)[0];
  });
  return parts;
}

template <std::size_t Parts, std::size_t Kept>
__device__ inline Split<Parts> first_parts(const Stored<Kept>& from) {
  static_assert(Parts <= Kept);
  Split<Parts> parts;
  unrolled<Parts>([&](int part) {
    const uint4 words = from[part][lane()];
    parts[part] = {words.x, words.z, words.y, words.w};
  });
  return parts;
}

template <std::size_t Parts>
__device__ inline Split<Parts> fetch(const Stored<Parts>& from) {
  return first_parts<Parts>(from);
}

template <std::size_t Parts>
__device__ inline void keep(Stored<Parts>& to, const Split<Parts>& parts) {
  unrolled<Parts>([&](int i) {
    to[i][lane()] = {parts[i][0], parts[i][2], parts[i][1], parts[i][3]};
  });
}

/// A small matrix in memory, which is not empty, as a grid of squares that are zero beyond it.
struct SquareGrid {
  std::byte* data;
  DType type;
  int rows;
  int cols;
  int row_stride;
  int col_stride = 1;

  __device__ SquareGrid transposed() const {
    return {data, type, cols, rows, col_stride, row_stride};
  }

  __device__ Square read(int down, int across) const {
    const int owner = thread_anew() & (kWarp - 1);
    return make_square([&](Cell cell) {
      cell.owner = owner;
      // Without a branch, so that all the loads are under way together.
      const bool inside = holds(down, across, cell);
      const float value = load_value(type, data, inside ? position(down, across, cell) : 0);
      return inside ? value : 0.0F;
    });
  }

  __device__ void write(int down, int across, const Square& square) const {
    unrolled<8>([&](int i) {
      if (holds(down, across, {i})) store_value(type, data, position(down, across, {i}), square[i]);
    });
  }

  /// For a row-major grid with at most a row for each lane.
  __device__ void prefetch_column(int col) const {
    if (lane() < rows) prefetch(data + float_bytes(type, lane() * row_stride + col));
  }

  __device__ bool holds(int down, int across, Cell cell) const {
    return down * kSide + cell.row() < rows && across * kSide + cell.col() < cols;
  }
  __device__ int position(int down, int across, Cell cell) const {
    return (down * kSide + cell.row()) * row_stride + (across * kSide + cell.col()) * col_stride;
  }
};

}  // namespace graft::cuda

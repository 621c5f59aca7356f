#pragma once

// The sweeps that carry the gated delta rule's memory, or its gradient, from chunk to chunk. A warp
// keeps 16 columns of it in registers, and needs no other's. All is transposed here, so that the
// result of one GEMM is the left factor of the next. blockIdx.y is the head.

#include "backend/cuda/kernels/delta_chunk.h"

namespace graft::cuda {

/// A warp's 16 values of each of a chunk's tokens, which are the columns.
using Halves = std::array<Square, 2>;
template <std::size_t Parts>
using SplitHalves = std::array<Split<Parts>, 2>;

template <std::size_t Parts>
__device__ inline SplitHalves<Parts> split_halves(const Halves& halves) {
  return {split<Parts>(halves[0]), split<Parts>(halves[1])};
}

__device__ inline Halves scaled(Halves halves, const std::array<float, kChunk>& factors,
                                float sign = 1) {
  unrolled<2>([&](int half) {
    halves[half] = make_square(
        [&](Cell cell) { return sign * factors[half * kSide + cell.col()] * cell(halves[half]); });
  });
  return halves;
}

enum class Direction : std::uint8_t { Forward, Reverse };

/// Adds to each token its share of those before it, or in reverse of those after it.
template <Direction Way, std::size_t Parts, std::size_t Given>
__device__ inline Halves mixed(const Triangle<Stored<kAllParts>>& weights,
                               const SplitHalves<Given>& tokens, Halves sums = {}) {
  for_triangle([&](int later, int earlier) {
    const bool forward = Way == Direction::Forward;
    add_product(sums[forward ? later : earlier], tokens[forward ? earlier : later],
                first_parts<Parts>(weights[later + earlier]));
  });
  return sums;
}

__device__ inline void start_copies(void* to, const void* from, int bytes) {
  constexpr int kEach = sizeof(uint4);
#pragma unroll
  for (int done = 0; done < bytes; done += kDeltaThreads * kEach) {
    const int at = done + thread_anew() * kEach;
    start_copy(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at, true);
  }
}

/// Factors are split into `Parts`.
template <bool Tuned, std::size_t Parts>
class Sweep {
 public:
  using Shape = DeltaShape<Tuned>;
  using Input = typename Shape::Input;

  struct Chunk {
    Stretch tokens;
    const Input* keys;
    const ChunkTerms& terms;
  };

  __device__ explicit Sweep(const DeltaChunks& job) : shape_{job} {}

  __device__ bool is_idle() const { return !Tuned && own_ >= shape_.value_squares; }

  /// Calls `body(chunk, values)` for each, with its part of `values`. It may use the key matrices
  /// from `first` to `last`.
  template <Direction Way, class Body>
  __device__ void run(const Stretch& tokens, const Matrix& values, KeyMatrix first, KeyMatrix last,
                      const Body& body) const {
    const bool forward = Way == Direction::Forward;
    const auto key_head = static_cast<int>(shape_.op.key_head(head_));
    const ChunkTerms* terms = Shape::template records<ChunkTerms>(
        forward ? shape_.job.terms : shape_.job.transposed_terms, head_);
    const auto in_turn = [&](int turn) {
      return tokens.chunk_at(forward ? turn : tokens.chunks() - 1 - turn);
    };
    const auto ask_for = [&](int turn) {
      const Stretch chunk = in_turn(turn);
      grid(values, chunk).prefetch_column(own_ * kSide);
      if constexpr (Tuned) {
        const int begin = shape_.key_offset(first, 0);
        const int count = shape_.key_offset(last, 2) - begin;
        start_copies(&stage(turn).keys[begin], shape_.keys(key_head, chunk.chunk) + begin,
                     count * static_cast<int>(sizeof(Input)));
        start_copies(&stage(turn).terms, terms + chunk.chunk, sizeof(ChunkTerms));
      }
    };
    ask_for(0);
    for (int turn = 0; turn < tokens.chunks(); ++turn) {
      if constexpr (Tuned) {
        finish_copies();
        __syncthreads();
      }
      if (turn + 1 < tokens.chunks()) ask_for(turn + 1);
      const Stretch chunk = in_turn(turn);
      const SquareGrid from = grid(values, chunk).transposed();
      const Halves own{from.read(own_, 0), from.read(own_, 1)};
      if constexpr (Tuned) {
        body(Chunk{chunk, stage(turn).keys.data(), stage(turn).terms}, own);
      } else {
        body(Chunk{chunk, shape_.keys(key_head, chunk.chunk), terms[chunk.chunk]}, own);
      }
    }
  }

  /// K S, and Q S too if it is wanted.
  __device__ Halves recall(const Chunk& chunk, Halves* by_queries = nullptr) const {
    Halves by_keys{};
    shape_.for_key_squares([&](int across) {
      const Split<Parts> memory = split<Parts>(memory_[across]);
      unrolled<2>([&](int half) {
        add_product(by_keys[half], memory, key_square(chunk, Keys, half, across));
        if (by_queries != nullptr)
          add_product((*by_queries)[half], memory, key_square(chunk, Queries, half, across));
      });
    });
    return by_keys;
  }

  __device__ Halves errors(const Chunk& chunk, const Halves& v, const Halves& recalled) const {
    Halves excess = scaled(recalled, chunk.terms.key_read, -1);
    unrolled<2>([&](int half) { add(excess[half], v[half]); });
    return mixed<Direction::Forward, Parts>(chunk.terms.inverse, split_halves<Parts>(excess));
  }

  /// Fades the memory, and calls `gain(sums, across)` to add what each of its squares gains.
  template <class Outer>
  __device__ void update(const Chunk& chunk, const Outer& gain) {
    const float left = chunk.terms.tokens[kChunk - 1].log.since({});
    shape_.for_key_squares([&](int across) {
      Square gained{};
      gain(gained, across);
      memory_[across] =
          make_square([&](Cell cell) { return fmaf(left, cell(memory_[across]), cell(gained)); });
    });
  }

  __device__ void add_outer(Square& sums, const Chunk& chunk, KeyMatrix keys, int across,
                            const SplitHalves<Parts>& values) const {
    unrolled<2>(
        [&](int half) { add_product(sums, values[half], key_square(chunk, keys, half, across)); });
  }

  __device__ void advance(const Chunk& chunk, const Halves& errors) {
    const auto written = split_halves<Parts>(scaled(errors, chunk.terms.write));
    update(chunk, [&](Square& sums, int across) {
      add_outer(sums, chunk, TransposedKeys, across, written);
    });
  }

  __device__ void read_memory(const Matrix& from) {
    shape_.for_key_squares([&](int i) { memory_[i] = memory_grid(from).read(own_, i); });
  }

  __device__ void write_memory(const Matrix& to) const {
    shape_.for_key_squares([&](int i) { memory_grid(to).write(own_, i, memory_[i]); });
  }

  __device__ void write_values(const Matrix& to, const Chunk& chunk, const Halves& values) const {
    unrolled<2>(
        [&](int half) { grid(to, chunk.tokens).transposed().write(own_, half, values[half]); });
  }

  // These two hand on to the gradients' kernel, which sums over values.

  __device__ void keep_memory(const Matrix& to, Index snapshot) const {
    auto* record = shape_.memory(to, head_, snapshot) + own_ * shape_.key_squares;
    shape_.for_key_squares([&](int i) { keep(record[i], transposed(split<Parts>(memory_[i]))); });
  }

  template <std::size_t Kept>
  __device__ void keep_values(const Matrix& to, const Chunk& chunk,
                              const SplitHalves<Kept>& values) const {
    unrolled<2>([&](int half) {
      keep(shape_.template values<Stored<Kept>>(to, head_, chunk.tokens.chunk, half)[own_],
           transposed(values[half]));
    });
  }

 private:
  struct Stage {
    std::array<Input, Shape::kLargest.keys_bytes() / sizeof(Input)> keys;
    ChunkTerms terms;
  };
  static_assert(!Tuned || 2 * sizeof(Stage) == kDeltaSweepBytes);

  static __device__ Stage& stage(int turn) {
    return reinterpret_cast<Stage*>(shared_memory())[turn % 2];
  }

  __device__ auto key_square(const Chunk& chunk, KeyMatrix matrix, int half, int across) const {
    return fetch(chunk.keys[shape_.key_offset(matrix, half) + across]);
  }

  __device__ SquareGrid grid(const Matrix& m, const Stretch& tokens) const {
    return shape_.grid(m, tokens, head_, shape_.value_size);
  }

  __device__ SquareGrid memory_grid(const Matrix& m) const {
    return {m.data, DType::F32, shape_.value_size, shape_.key_size, 1, shape_.value_size};
  }

  Shape shape_;
  int head_ = static_cast<int>(blockIdx.y);
  int own_ = static_cast<int>(blockIdx.z) * (kDeltaThreads / kWarp) + warp();
  typename Shape::KeyRows memory_{};
};

__device__ inline Stretch whole_span(const DeltaRule& op) {
  const Span& span = op.spans[blockIdx.x];
  return Stretch::of(op.spans, span, 0, span.length);
}

// blockIdx.x is the span.
template <bool Tuned>
__device__ inline void sweep_forward(const DeltaChunks& job) {
  constexpr std::size_t kOutputParts = DeltaShape<Tuned>::kGradientParts;
  const DeltaRule& op = job.op;
  const Span& span = op.spans[blockIdx.x];
  const Stretch tokens = whole_span(op);
  Sweep<Tuned, kAllParts> sweep(job);
  if (sweep.is_idle()) return;
  if (span.past > 0) sweep.read_memory(op.memory_of(span, blockIdx.y));
  sweep.template run<Direction::Forward>(
      tokens, op.v, Queries, TransposedKeys, [&](const auto& chunk, const Halves& v) {
        Halves by_queries{};
        const Halves errors = sweep.errors(chunk, v, sweep.recall(chunk, &by_queries));
        const Halves out = mixed<Direction::Forward, kOutputParts>(
            chunk.terms.scores, split_halves<kOutputParts>(errors),
            scaled(by_queries, chunk.terms.query_read));
        sweep.write_values(op.out, chunk, out);
        sweep.advance(chunk, errors);
        const int done = chunk.tokens.first + kChunk;
        if (op.snapshots && done % kSnapshotTokens == 0 && done < tokens.count)
          sweep.write_memory(op.snapshot_before(tokens.row + done, blockIdx.y));
      });
  if (op.memory) sweep.write_memory(op.memory_of(span, blockIdx.y));
}

// blockIdx.x is the stretch from one snapshot to the next.
template <bool Tuned>
__device__ inline void sweep_errors(const DeltaGradient& job) {
  constexpr std::size_t kParts = DeltaShape<Tuned>::kGradientParts;
  const DeltaRule& op = job.chunks.op;
  const Stretch tokens = Stretch::numbered(op.spans, blockIdx.x, kSnapshotTokens);
  Sweep<Tuned, kParts> sweep(job.chunks);
  if (tokens.count <= 0 || sweep.is_idle()) return;
  if (tokens.has_snapshot()) {
    sweep.read_memory(op.snapshot_before(tokens.row, blockIdx.y));
    sweep.keep_memory(job.memories, tokens.snapshot());
  }
  sweep.template run<Direction::Forward>(
      tokens, op.v, Keys, TransposedKeys, [&](const auto& chunk, const Halves& v) {
        const Halves errors = sweep.errors(chunk, v, sweep.recall(chunk));
        sweep.keep_values(job.errors, chunk, split_halves<kParts>(errors));
        if (chunk.tokens.chunk + 1 < tokens.chunk + tokens.chunks()) sweep.advance(chunk, errors);
      });
}

// blockIdx.x is the span. With G the gradient of the memory that a chunk leaves:
//
//     dV = inverse' (scores' dout + write K G)
//     G before = fade G + Q' (query_read dout) - K' (key_read dV)
template <bool Tuned>
__device__ inline void sweep_reverse(const DeltaGradient& job) {
  constexpr std::size_t kParts = DeltaShape<Tuned>::kGradientParts;
  constexpr Direction kWay = Direction::Reverse;
  Sweep<Tuned, kParts> sweep(job.chunks);
  if (sweep.is_idle()) return;
  sweep.template run<kWay>(
      whole_span(job.chunks.op), job.op.dout, Keys, TransposedQueries,
      [&](const auto& chunk, const Halves& dout) {
        const ChunkTerms& terms = chunk.terms;
        const Halves recalled = scaled(sweep.recall(chunk), terms.write);
        const auto dout_parts = split_halves<DeltaShape<Tuned>::kInputParts>(dout);
        const Halves direct = mixed<kWay, kParts>(terms.scores, dout_parts, recalled);
        const Halves dv = mixed<kWay, kParts>(terms.inverse, split_halves<kParts>(direct));
        sweep.keep_values(job.dout, chunk, dout_parts);
        sweep.keep_values(job.derrors, chunk, split_halves<kParts>(dv));
        sweep.write_values(job.op.dv, chunk, dv);
        const auto of_queries = split_halves<kParts>(scaled(dout, terms.query_read));
        const auto of_keys = split_halves<kParts>(scaled(dv, terms.key_read, -1));
        sweep.update(chunk, [&](Square& sums, int across) {
          sweep.add_outer(sums, chunk, TransposedQueries, across, of_queries);
          sweep.add_outer(sums, chunk, TransposedKeys, across, of_keys);
        });
        if (chunk.tokens.has_snapshot()) sweep.keep_memory(job.dmemories, chunk.tokens.snapshot());
      });
}

}  // namespace graft::cuda

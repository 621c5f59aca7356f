// All of the chunked delta rule that needs no memory. A block is one warp, which has the chunk
// blockIdx.x of the key head blockIdx.z, for its value head blockIdx.y.

#include "backend/cuda/kernels/delta_chunk.h"

namespace graft::cuda {
namespace {

/// The products of a chunk's keys, or queries, with its keys and with themselves.
struct Dots {
  Triangle<Square> with_keys{};
  std::array<RowPair, 2> squares{};
};

struct Board {
  static constexpr int kStride = kChunk + 4;

  alignas(16) std::array<float, kChunk * kStride> values;
  std::array<DeltaToken, kChunk> tokens;

  __device__ SquareGrid grid() {
    return {reinterpret_cast<std::byte*>(values.data()), DType::F32, kChunk, kChunk, kStride};
  }
};

/// Over this lane and those before it.
__device__ inline float prefix_sum(float value) {
  float total = value;
#pragma unroll
  for (int apart = 1; apart < kWarp; apart *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, total, apart);
    if ((lane() & apart) != 0) value += other;
    total += other;
  }
  return value;
}

/// A key head's first value head also writes the record of keys.
template <bool Tuned>
__device__ inline void multiply_keys(const DeltaShape<Tuned>& shape, const Stretch& chunk,
                                     int key_head, Dots& of_keys, Dots& of_queries) {
  constexpr std::size_t kParts = DeltaShape<Tuned>::kInputParts;
  const SquareGrid k = shape.grid(shape.op.k, chunk, key_head, shape.key_size);
  const SquareGrid q = shape.grid(shape.op.q, chunk, key_head, shape.key_size);
  for (int col = 0; col < shape.key_size; col += kSide) {
    k.prefetch_column(col);
    q.prefetch_column(col);
  }
  for (int across = 0; across < shape.key_squares; ++across) {
    const auto read = [&](const SquareGrid& from, Dots& dots) {
      std::array<Split<kParts>, 2> halves;
      unrolled<2>([&](int half) {
        const Square values = from.read(half, across);
        add_row_dots(dots.squares[half], values, values);
        halves[half] = split<kParts>(values);
      });
      return halves;
    };
    const auto keys = read(k, of_keys);
    const auto queries = read(q, of_queries);
    for_triangle([&](int later, int earlier) {
      add_product(of_keys.with_keys[later + earlier], keys[later], keys[earlier]);
      add_product(of_queries.with_keys[later + earlier], queries[later], keys[earlier]);
    });
    if (blockIdx.y != 0) continue;
    auto* record = shape.keys(key_head, chunk.chunk) + across;
    unrolled<2>([&](int half) {
      keep(record[shape.key_offset(Queries, half)], queries[half]);
      keep(record[shape.key_offset(Keys, half)], keys[half]);
      keep(record[shape.key_offset(TransposedKeys, half)], transposed(keys[half]));
      if (shape.job.transposed_terms)
        keep(record[shape.key_offset(TransposedQueries, half)], transposed(queries[half]));
    });
  }
}

/// Makes them those of the unit vectors, times `factor`. The keys must come first.
__device__ inline void normalize(Board& board, float DeltaToken::*scale, Dots& dots, float factor) {
  unrolled<2>([&](int half) {
    const RowPair squares = row_totals(dots.squares[half]);
    for_rows([&](Cell cell) {
      board.tokens[half * kSide + cell.row()].*scale =
          factor * inverse_length(squares[cell.half()]);
    });
  });
  __syncwarp();
  for_triangle([&](int later, int earlier) {
    Square& square = dots.with_keys[later + earlier];
    square = make_square([&](Cell cell) {
      return cell(square) * (board.tokens[later * kSide + cell.row()].*scale) *
             board.tokens[earlier * kSide + cell.col()].key_scale;
    });
  });
}

__device__ inline void write_scores(Board& board, const Dots& dots) {
  __syncwarp();
  for_triangle([&](int later, int earlier) {
    board.grid().write(later, earlier, make_square([&](Cell cell) {
                         const int row = later * kSide + cell.row();
                         const int col = earlier * kSide + cell.col();
                         const DeltaToken& writer = board.tokens[col];
                         const float score = cell(dots.with_keys[later + earlier]) *
                                             writer.strength *
                                             board.tokens[row].log.since(writer.log);
                         return col <= row ? score : 0.0F;
                       }));
  });
  __syncwarp();
}

/// Forward substitution, with a lane for each column. The diagonal is taken for 1.
__device__ inline void invert(Board& board) {
  std::array<float, kChunk> column;
  unrolled<kChunk>([&](int row) {
    float sum = row == lane() ? 1 : 0;
    unrolled<kChunk>(
        [&](int i) { sum = fmaf(-board.values[row * Board::kStride + i], column[i], sum); }, row);
    column[row] = sum;
  });
  __syncwarp();
  unrolled<kChunk>([&](int row) { board.values[row * Board::kStride + lane()] = column[row]; });
  __syncwarp();
}

template <bool Tuned>
__device__ inline void prepare(const DeltaChunks& job) {
  static_assert(sizeof(Board) <= kDeltaBoardBytes);
  Board& board = *reinterpret_cast<Board*>(shared_memory());
  const DeltaShape<Tuned> shape{job};
  const DeltaRule& op = job.op;
  const Stretch chunk = Stretch::numbered(op.spans, blockIdx.x, kChunk);
  if (chunk.count <= 0) return;
  const auto key_head = static_cast<int>(blockIdx.z);
  const int head = shape.head_in_group(key_head, static_cast<int>(blockIdx.y));
  Dots of_keys;
  Dots of_queries;
  multiply_keys(shape, chunk, key_head, of_keys, of_queries);
  normalize(board, &DeltaToken::key_scale, of_keys, 1);
  normalize(board, &DeltaToken::query_scale, of_queries, query_scale(op));

  const bool is_real = lane() < chunk.count;
  const LogKept own = LogKept::of(is_real ? log_kept(op, chunk.row + lane(), head) : 0);
  DeltaToken& token = board.tokens[lane()];
  token.log = {prefix_sum(own.coarse), prefix_sum(own.fine)};
  token.strength = is_real ? strength_of(op, chunk.row + lane(), head) : 0;

  const auto record_in = [&](const Matrix& m) -> ChunkTerms& {
    return shape.template records<ChunkTerms>(m, head)[chunk.chunk];
  };
  const auto keep_board = [&](Triangle<Stored<kAllParts>> ChunkTerms::*to) {
    for_triangle([&](int later, int earlier) {
      keep((record_in(job.terms).*to)[later + earlier],
           split<kAllParts>(board.grid().read(later, earlier)));
      if (!job.transposed_terms) return;
      keep((record_in(job.transposed_terms).*to)[later + earlier],
           split<kAllParts>(board.grid().transposed().read(earlier, later)));
    });
  };
  write_scores(board, of_queries);
  keep_board(&ChunkTerms::scores);
  write_scores(board, of_keys);
  invert(board);
  keep_board(&ChunkTerms::inverse);

  const auto keep_factors = [&](ChunkTerms& terms) {
    const float left = token.log.since({});
    terms.key_read[lane()] = left * token.key_scale;
    terms.query_read[lane()] = left * token.query_scale;
    terms.write[lane()] =
        board.tokens[kChunk - 1].log.since(token.log) * token.key_scale * token.strength;
    terms.tokens[lane()] = token;
  };
  keep_factors(record_in(job.terms));
  if (job.transposed_terms) keep_factors(record_in(job.transposed_terms));
}

}  // namespace

GRAFT_KERNEL_WITH(delta_prepare_128, kWarp, 12) { prepare<true>(job); }
GRAFT_KERNEL_WITH(delta_prepare_any, kWarp) { prepare<false>(job); }

}  // namespace graft::cuda

#pragma once

// The chunked delta rule. A chunk of tokens that finds the memory S has the errors E, which are
// v - k S for each token and the memory that it sees. With K and Q as they are given, and a factor
// for each token in `key_read`, `query_read` and `write`:
//
//     E = inverse (V - key_read K S)
//     out = query_read Q S + scores E
//     next S = fade S + K' (write E)
//
// `scores` are those of the unit queries against the unit keys, faded and times the keys' strength.
// `inverse` is that of the identity plus the keys' own such scores, below the diagonal. Neither
// needs S. Lengths go into the factors so that K and Q stay exact in one bf16 part.

#include "backend/cuda/kernels/delta_token.h"
#include "backend/cuda/kernels/squares.h"

namespace graft::cuda {

inline constexpr int kChunk = DeltaLayout::kChunk;
inline constexpr int kSnapshotTokens = DeltaRule::kSnapshotTokens;
static_assert(kChunk == kWarp && kSnapshotTokens % kChunk == 0);

/// A sum of log2(kept). The coarse terms lie on a grid and add up exactly, so a token that erases
/// all does not blur the slow decays after it.
struct LogKept {
  float coarse;
  float fine;

  static __device__ LogKept of(float natural_log) {
    constexpr float kLog2E = 1.4426950408889634F;
    constexpr float kErased = -128;
    constexpr float kGrid = 256;
    const float log = natural_log * kLog2E < kErased ? kErased : natural_log * kLog2E;
    const float coarse = rintf(log * kGrid) / kGrid;
    return {coarse, log - coarse};
  }

  __device__ LogKept operator+(const LogKept& more) const {
    return {coarse + more.coarse, fine + more.fine};
  }

  /// The fraction of a memory that lasts from `earlier` until this.
  __device__ float since(const LogKept& earlier) const {
    return quick_exp2((coarse - earlier.coarse) + (fine - earlier.fine));
  }
};

/// Those beyond a span's end have no strength and no decay.
struct DeltaToken {
  LogKept log;  // from the chunk's start
  float key_scale;
  float query_scale;
  float strength;
};

/// The squares of a chunk's lower triangle. That of the halves `later` and `earlier` is at their
/// sum.
template <class Value>
using Triangle = std::array<Value, 3>;

template <class Body>
__device__ inline void for_triangle(const Body& body) {
  unrolled<3>([&](int i) { body((i + 1) / 2, i / 2); });
}

/// The record of one chunk and head.
struct ChunkTerms {
  Triangle<Stored<kAllParts>> inverse;
  Triangle<Stored<kAllParts>> scores;
  std::array<float, kChunk> key_read;
  std::array<float, kChunk> query_read;
  std::array<float, kChunk> write;
  std::array<DeltaToken, kChunk> tokens;
};
static_assert(sizeof(ChunkTerms) == DeltaLayout::kTermsBytes);

/// The record of one chunk and key head has these, in an order that gives each sweep one range.
enum KeyMatrix : std::uint8_t { Queries, Keys, TransposedKeys, TransposedQueries };

/// Tokens of one span.
struct Stretch {
  Index row;
  /// Counted within the span.
  int first;
  /// From the first to the end of the span.
  int left;
  /// Not positive for a number that is left over.
  int count;
  /// The number of the first chunk.
  Index chunk;

  static __device__ Stretch of(std::span<const Span> spans, const Span& span, Index first,
                               Index length) {
    return {span.begin + first, static_cast<int>(first), static_cast<int>(span.length - first),
            static_cast<int>(imin(length, span.length - first)),
            first_tile(span.begin, &span - spans.data(), kChunk) + first / kChunk};
  }

  static __device__ Stretch numbered(std::span<const Span> spans, Index number, Index length) {
    const SpanTile tile = span_tile(spans, number, length);
    return of(spans, tile.span, tile.first, length);
  }

  __device__ int chunks() const { return (count + kChunk - 1) / kChunk; }
  __device__ bool ends_span() const { return count == left; }
  /// The number of the snapshot at its start, if it has one.
  __device__ Index snapshot() const { return row / kSnapshotTokens - 1; }
  __device__ bool has_snapshot() const { return first > 0 && first % kSnapshotTokens == 0; }

  __device__ Stretch chunk_at(int index) const {
    const int done = index * kChunk;
    return {row + done, first + done, left - done, count - done < kChunk ? count - done : kChunk,
            chunk + index};
  }
};

/// Sizes, which the tuned kernels know when they are compiled, and the places of records.
template <bool Tuned>
struct DeltaShape {
  static constexpr int kMaxSquares = (Tuned ? DeltaLayout::kTunedSize : kLargestDeltaHead) / kSide;
  static constexpr DeltaLayout kLargest{Tuned, kMaxSquares, kMaxSquares};
  static constexpr std::size_t kInputParts = kLargest.input_parts();
  static constexpr std::size_t kGradientParts = kLargest.gradient_parts();
  using Input = Stored<kInputParts>;
  using Gradient = Stored<kGradientParts>;
  /// 16 rows, with a column for each value of a key.
  using KeyRows = std::array<Square, kMaxSquares>;

  const DeltaChunks& job;
  const DeltaRule& op = job.op;
  int key_squares = Tuned ? kMaxSquares : job.layout.key_squares;
  int value_squares = Tuned ? kMaxSquares : job.layout.value_squares;
  int key_size = Tuned ? DeltaLayout::kTunedSize : static_cast<int>(op.key_size);
  int value_size = Tuned ? DeltaLayout::kTunedSize : static_cast<int>(op.value_size());

  template <class Body>
  __device__ void for_key_squares(const Body& body) const {
    unrolled<kMaxSquares>(body, key_squares);
  }

  /// How many value heads share a key head.
  __device__ int group_size() const {
    return static_cast<int>(op.heads()) * key_size / static_cast<int>(op.q.cols);
  }

  __device__ int head_in_group(int key_head, int member) const {
    return op.tiled_heads ? member * (static_cast<int>(op.q.cols) / key_size) + key_head
                          : key_head * group_size() + member;
  }

  /// A head of one of the operation's matrices.
  __device__ SquareGrid grid(const Matrix& m, const Stretch& tokens, int head, int size) const {
    const DType type = Tuned ? DType::BF16 : m.type;
    return {m.data + float_bytes(type, tokens.row * m.row_stride + head * size), type, tokens.count,
            size, static_cast<int>(m.row_stride)};
  }

  template <class Record>
  static __device__ Record* records(const Matrix& m, Index head) {
    return reinterpret_cast<Record*>(floats(m, head));
  }

  __device__ Input* keys(int key_head, Index chunk) const {
    return records<Input>(job.keys, key_head) + chunk * 8 * key_squares;
  }

  /// Where the squares for one half of a chunk begin in its record of keys.
  __device__ int key_offset(KeyMatrix matrix, int half) const {
    return (2 * matrix + half) * key_squares;
  }

  /// The squares of 16 tokens. `half` counts on through the following chunks.
  template <class Record>
  __device__ Record* values(const Matrix& m, int head, Index chunk, int half) const {
    return records<Record>(m, head) + (2 * chunk + half) * value_squares;
  }

  /// The squares for 16 columns of a memory follow one another.
  __device__ Gradient* memory(const Matrix& m, int head, Index snapshot) const {
    return records<Gradient>(m, head) + snapshot * value_squares * key_squares;
  }
};

}  // namespace graft::cuda

// Once the errors E and their gradients dV are known, the rest of the delta rule's backward pass is
// linear attention within each stretch from one snapshot to the next. With S the faded memory that
// a token reads, and G the gradient of the memory that it leaves, from later tokens alone:
//
//     dq = S dout + echo k                         where echo = strength (dout . E)
//     dk = strength G E - S dV + echo q
//     dlog(kept) = the next token's + q S dout - k S dV - strength k G E
//
// That sum starts anew at each snapshot, so that its roundings do not build up. A block has the
// stretch blockIdx.x of the key head blockIdx.y, and a warp has 16 of its tokens.

#include "backend/cuda/kernels/delta_chunk.h"

namespace graft::cuda {
namespace {

constexpr int kWarps = kBlockThreads / kWarp;
static_assert(kWarps * kSide == kSnapshotTokens);

struct Board {
  /// Here, since the registers are full.
  Stretch stretch;
  /// With logs from the stretch's start.
  std::array<DeltaToken, kSnapshotTokens> tokens;
  std::array<float, kSnapshotTokens> echoes;
  /// What each adds to the gradient of log(kept) of the one after it, and whether it ends the sum.
  std::array<float, kSnapshotTokens> steps;
  std::array<bool, kSnapshotTokens> erases;
  /// Each warp's partial sum of that gradient for the token after the stretch.
  std::array<float, kWarps> anchors;
};

/// A Square in memory.
using StoredSums = std::array<std::array<float4, kWarp>, 2>;

/// nvcc would call the long functions, and so spill registers.
template <bool Tuned>
class Gradients {
 public:
  __device__ Gradients(const DeltaGradient& job, Board& board)
      : job_(job), shape_{job.chunks}, tokens_(board.stretch), board_(board) {}

  [[gnu::always_inline]] __device__ void run() {
    for (int member = 0; member < shape_.group_size(); ++member) {
      const int head = shape_.head_in_group(key_head_, member);
      ask_for_start(head);
      read_tokens(head);
      __syncthreads();
      if (own_ < token_squares()) add_head(head, member == 0);
      find_anchor(head);
      __syncthreads();
      if (thread() < tokens_.count) finish_decay(head);
      __syncthreads();
    }
    if (own_ >= token_squares()) return;
    finish(Queries, &DeltaToken::query_scale, query_scale(shape_.op), job_.op.dq);
    finish(Keys, &DeltaToken::key_scale, 1, job_.op.dk);
  }

 private:
  using Shape = DeltaShape<Tuned>;
  using Input = typename Shape::Input;
  using Gradient = typename Shape::Gradient;
  using KeyRows = typename Shape::KeyRows;

  /// The block asks for records all at once, since each loop would else wait for memory in turn.
  template <class Record>
  static __device__ void ask_for(const Record* records, int count) {
    constexpr int kSectorBytes = 32;
#pragma unroll 1
    for (int at = thread() * kSectorBytes; at < count * static_cast<int>(sizeof(Record));
         at += kBlockThreads * kSectorBytes)
      prefetch(reinterpret_cast<const std::byte*>(records) + at);
  }

  __device__ void ask_for_start(int head) const {
    const int count = token_squares() * shape_.value_squares;
    ask_for(values<Gradient>(job_.errors, head), count);
    ask_for(values<Gradient>(job_.derrors, head), count);
    ask_for(values<Input>(job_.dout, head), count);
    if (tokens_.has_snapshot())
      ask_for(shape_.memory(job_.memories, head, tokens_.snapshot()), memory_squares());
    ask_for(keys(Queries, 0), tokens_.chunks() * 8 * shape_.key_squares);
  }

  __device__ void ask_for_end(int head) const {
    if (tokens_.ends_span()) return;
    ask_for(shape_.memory(job_.dmemories, head, tokens_.snapshot() + 1), memory_squares());
    ask_for(shape_.memory(job_.memories, head, tokens_.snapshot() + 1), memory_squares());
  }

  __device__ int token_squares() const { return (tokens_.count + kSide - 1) / kSide; }
  __device__ int memory_squares() const { return shape_.key_squares * shape_.value_squares; }

  __device__ void read_tokens(int head) {
    const int chunk = thread() / kChunk;
    if (chunk >= tokens_.chunks()) return;
    const ChunkTerms* terms =
        Shape::template records<ChunkTerms>(job_.chunks.terms, head) + tokens_.chunk;
    DeltaToken token = terms[chunk].tokens[lane()];
    LogKept before{};
    for (int i = 0; i < chunk; ++i) before = before + terms[i].tokens[kChunk - 1].log;
    token.log = before + token.log;
    board_.tokens[thread()] = token;
    // A token that keeps less has a gradient below the sum's roundings, which its decay would
    // swell.
    constexpr float kMinLog = -20;
    board_.erases[thread()] =
        thread() < tokens_.count && (tokens_.first + thread() == 0 ||
                                     log_kept(shape_.op, tokens_.row + thread(), head) < kMinLog);
  }

  __device__ const DeltaToken& own_token(Cell cell) const {
    return board_.tokens[own_ * kSide + cell.row()];
  }

  __device__ RowPair own_values(float DeltaToken::*value) const {
    return make_row_pair([&](Cell cell) { return own_token(cell).*value; });
  }

  __device__ const Input* keys(KeyMatrix matrix, int square) const {
    return shape_.keys(key_head_, tokens_.chunk + square / 2) +
           shape_.key_offset(matrix, square % 2);
  }

  /// The stretch's squares of values, 16 tokens after 16 tokens.
  template <class Record>
  __device__ const Record* values(const Matrix& m, int head) const {
    return shape_.template values<Record>(m, head, tokens_.chunk, 0);
  }

  __device__ StoredSums* sums_of(KeyMatrix matrix) const {
    return Shape::template records<StoredSums>(job_.sums, key_head_) +
           (2 * (2 * tokens_.chunk + own_) + matrix) * shape_.key_squares;
  }

  template <class Left, class Right>
  __device__ RowPair own_dots(const Left* left, const Right* right) const {
    RowPair sums{};
#pragma unroll 4
    for (int i = 0; i < shape_.value_squares; ++i) {
      const int at = own_ * shape_.value_squares + i;
      add_row_dots(sums, joined(fetch(left[at])), joined(fetch(right[at])));
    }
    return row_totals(sums);
  }

  __device__ RowPair dots_with(const KeyRows& rows, KeyMatrix matrix) const {
    RowPair sums{};
    shape_.for_key_squares(
        [&](int i) { add_row_dots(sums, rows[i], joined(fetch(keys(matrix, own_)[i]))); });
    return row_totals(sums);
  }

  __device__ void scale(KeyRows& rows, const RowPair& factors) const {
    shape_.for_key_squares([&](int i) {
      rows[i] = make_square([&](Cell cell) { return factors[cell.half()] * cell(rows[i]); });
    });
  }

  /// rows += factors * this warp's keys, or queries.
  __device__ void add_own(KeyRows& rows, const RowPair& factors, KeyMatrix matrix) const {
    shape_.for_key_squares([&](int i) {
      const Square own = joined(fetch(keys(matrix, own_)[i]));
      rows[i] = make_square(
          [&](Cell cell) { return fmaf(factors[cell.half()], cell(own), cell(rows[i])); });
    });
  }

  __device__ void add_sums(KeyRows& rows, KeyMatrix matrix) const {
    shape_.for_key_squares([&](int i) {
      const float4 low = sums_of(matrix)[i][0][lane()];
      const float4 high = sums_of(matrix)[i][1][lane()];
      add(rows[i], {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w});
    });
  }

  __device__ void keep_sums(const KeyRows& rows, KeyMatrix matrix) const {
    StoredSums* sums = sums_of(matrix);
    shape_.for_key_squares([&](int i) {
      sums[i][0][lane()] = {rows[i][0], rows[i][1], rows[i][2], rows[i][3]};
      sums[i][1][lane()] = {rows[i][4], rows[i][5], rows[i][6], rows[i][7]};
    });
  }

  /// Calls `body(i, square)` for each of a warp's `own` squares of values.
  template <class Own, class Body>
  __device__ void for_own(const Own& own, const Body& body) const {
    if constexpr (Tuned) {
      unrolled<Shape::kMaxSquares>([&](int i) { body(i, own[i]); });
    } else {
#pragma unroll 1
      for (int i = 0; i < shape_.value_squares; ++i) body(i, fetch(own[i]));
    }
  }

  /// This warp's squares of `values`: in registers, if they have room.
  template <std::size_t Parts>
  __device__ auto own_of(const Stored<Parts>* values) const {
    values += own_ * shape_.value_squares;
    if constexpr (Tuned) {
      std::array<Split<Parts>, Shape::kMaxSquares> own;
      // Split anew, or the compiler would put them in a left factor's order at each use.
      unrolled<Shape::kMaxSquares>([&](int i) { own[i] = split<Parts>(joined(fetch(values[i]))); });
      return own;
    } else {
      return values;
    }
  }

  /// rows += this warp's `values` times a memory's transpose.
  template <class Record>
  __device__ void add_recalled(KeyRows& rows, const Record* values, const Gradient* memory) const {
#pragma unroll Tuned ? 2 : 1
    for (int down = 0; down < shape_.value_squares; ++down) {
      const auto left = fetch(values[own_ * shape_.value_squares + down]);
      shape_.for_key_squares(
          [&](int i) { add_product(rows[i], left, fetch(memory[down * shape_.key_squares + i])); });
    }
  }

  /// Attends to the squares from `first` to `end`, with the scores of `own` against `others`,
  /// times `weight(own token, other token)`.
  template <class Own, class Other, class Weight>
  __device__ void add_attended(KeyRows& rows, const Own& own, const Other* others, int first,
                               int end, KeyMatrix matrix, const Weight& weight) const {
#pragma unroll 1
    for (int square = first; square < end; ++square) {
      // Two sums, so that a GEMM need not wait for the last.
      Square scores{};
      Square more{};
      for_own(own, [&](int i, const auto& left) {
        add_product(Tuned && i % 2 == 1 ? more : scores, left,
                    fetch(others[square * shape_.value_squares + i]));
      });
      const auto weighted = split<Shape::kGradientParts>(make_square([&](Cell cell) {
        return (cell(scores) + cell(more)) *
               weight(own_ * kSide + cell.row(), square * kSide + cell.col());
      }));
      const Input* right = keys(matrix, square);
      shape_.for_key_squares([&](int i) { add_product(rows[i], weighted, fetch(right[i])); });
    }
  }

  /// What is left at the token `later` of what `earlier` wrote, or 0 if it is not earlier.
  __device__ float fade(int later, int earlier) const {
    const float left = board_.tokens[later].log.since(board_.tokens[earlier].log);
    return earlier < later ? left : 0;
  }

  /// S times this warp's part of `readers`.
  template <class Record>
  [[gnu::always_inline]] __device__ KeyRows read_by(int head, const Record* readers) const {
    KeyRows rows{};
    if (tokens_.has_snapshot()) {
      add_recalled(rows, readers, shape_.memory(job_.memories, head, tokens_.snapshot()));
      scale(rows, make_row_pair([&](Cell cell) { return own_token(cell).log.since({}); }));
    }
    add_attended(rows, own_of(readers), values<Gradient>(job_.errors, head), 0, own_ + 1,
                 TransposedKeys, [&](int token, int writer) {
                   return fade(token, writer) * board_.tokens[writer].key_scale *
                          board_.tokens[writer].strength;
                 });
    return rows;
  }

  /// strength G E.
  [[gnu::always_inline]] __device__ KeyRows written(int head) const {
    const Gradient* errors = values<Gradient>(job_.errors, head);
    KeyRows rows{};
    if (!tokens_.ends_span()) {
      add_recalled(rows, errors, shape_.memory(job_.dmemories, head, tokens_.snapshot() + 1));
      const LogKept last = board_.tokens[kSnapshotTokens - 1].log;
      scale(rows, make_row_pair([&](Cell cell) { return last.since(own_token(cell).log); }));
    }
    const auto own = own_of(errors);
    add_attended(rows, own, values<Input>(job_.dout, head), own_, token_squares(),
                 TransposedQueries, [&](int token, int reader) {
                   return fade(reader, token) * board_.tokens[reader].query_scale;
                 });
    add_attended(rows, own, values<Gradient>(job_.derrors, head), own_, token_squares(),
                 TransposedKeys, [&](int token, int reader) {
                   return -fade(reader, token) * board_.tokens[reader].key_scale;
                 });
    scale(rows, own_values(&DeltaToken::strength));
    return rows;
  }

  [[gnu::always_inline]] __device__ void add_head(int head, bool is_first) {
    const Gradient* errors = values<Gradient>(job_.errors, head);
    const Gradient* derrors = values<Gradient>(job_.derrors, head);
    const Input* dout = values<Input>(job_.dout, head);
    const RowPair dstrength = own_dots(derrors, errors);
    const RowPair echoes = own_dots(dout, errors);
    for_rows([&](Cell cell) {
      const int token = own_ * kSide + cell.row();
      board_.steps[token] = 0;
      board_.echoes[token] = echoes[cell.half()] * own_token(cell).strength;
      if (token >= tokens_.count) return;
      store(job_.op.dstrength, tokens_.row + token, head,
            dstrength[cell.half()] * (1 - own_token(cell).strength));
    });
    __syncwarp();
    const auto echoed = [&](float DeltaToken::*scale) {
      return make_row_pair([&](Cell cell) {
        return board_.echoes[own_ * kSide + cell.row()] * (own_token(cell).*scale);
      });
    };
    const auto add_steps = [&](const KeyRows& rows, KeyMatrix matrix, float DeltaToken::*scale,
                               float sign) {
      const RowPair dots = dots_with(rows, matrix);
      for_rows([&](Cell cell) {
        board_.steps[own_ * kSide + cell.row()] +=
            sign * dots[cell.half()] * (own_token(cell).*scale);
      });
    };

    KeyRows rows = read_by(head, dout);
    add_steps(rows, Queries, &DeltaToken::query_scale, 1);
    add_own(rows, echoed(&DeltaToken::key_scale), Keys);
    if (!is_first) add_sums(rows, Queries);
    keep_sums(rows, Queries);

    ask_for_end(head);
    rows = read_by(head, derrors);
    scale(rows, {-1, -1});
    add_steps(rows, Keys, &DeltaToken::key_scale, 1);
    add_own(rows, echoed(&DeltaToken::query_scale), Queries);
    if (!is_first) add_sums(rows, Keys);
    keep_sums(rows, Keys);

    rows = written(head);
    add_steps(rows, Keys, &DeltaToken::key_scale, -1);
    add_sums(rows, Keys);
    keep_sums(rows, Keys);
  }

  /// The next snapshot times its gradient.
  __device__ void find_anchor(int head) {
    RowPair sums{};
    if (!tokens_.ends_span()) {
      const Gradient* memory = shape_.memory(job_.memories, head, tokens_.snapshot() + 1);
      const Gradient* dmemory = shape_.memory(job_.dmemories, head, tokens_.snapshot() + 1);
#pragma unroll 4
      for (int at = own_; at < memory_squares(); at += kWarps) {
        add_row_dots(sums, joined(fetch(memory[at])), joined(fetch(dmemory[at])));
      }
    }
    const float anchor = warp_sum(sums[0] + sums[1]);
    if (lane() == 0) board_.anchors[own_] = anchor;
  }

  /// For this thread's token.
  __device__ void finish_decay(int head) const {
    const DeltaRule& op = shape_.op;
    float dlog = 0;
    for (const float anchor : board_.anchors) dlog += anchor;
    for (int token = tokens_.count - 1; token >= thread(); --token) {
      const float sum = dlog + board_.steps[token];
      dlog = board_.erases[token] ? 0 : sum;
    }
    const Index row = tokens_.row + thread();
    const float ddecay = -dlog * decay_rate(op, head) * sigmoid(decay_input(op, row, head));
    store(job_.op.ddecay, row, head, ddecay);
    store(job_.dbias, row, head, ddecay);
    store(job_.dlog, row, head, dlog * log_kept(op, row, head));
  }

  /// Goes back through the division by the length. `scale` is `factor` over that.
  __device__ void finish(KeyMatrix matrix, float DeltaToken::*scale_of, float factor,
                         const Matrix& to) const {
    KeyRows rows{};
    add_sums(rows, matrix);
    const RowPair scales = own_values(scale_of);
    const RowPair along = dots_with(rows, matrix);
    add_own(rows, make_row_pair([&](Cell cell) {
              const float inverse = scales[cell.half()] / factor;
              return -along[cell.half()] * inverse * inverse;
            }),
            matrix);
    scale(rows, scales);
    const SquareGrid grid = shape_.grid(to, tokens_, key_head_, shape_.key_size);
    shape_.for_key_squares([&](int i) { grid.write(own_, i, rows[i]); });
  }

  const DeltaGradient& job_;
  Shape shape_;
  const Stretch& tokens_;
  Board& board_;
  int key_head_ = static_cast<int>(blockIdx.y);
  int own_ = warp();
};

template <bool Tuned>
[[gnu::always_inline]] __device__ inline void find_gradients(const DeltaGradient& job) {
  static_assert(sizeof(Board) <= kDeltaBoardBytes);
  Board& board = *reinterpret_cast<Board*>(shared_memory());
  const Stretch tokens = Stretch::numbered(job.chunks.op.spans, blockIdx.x, kSnapshotTokens);
  if (tokens.count <= 0) return;
  if (thread() == 0) board.stretch = tokens;
  __syncthreads();
  Gradients<Tuned>(job, board).run();
}

}  // namespace

GRAFT_KERNEL_WITH(delta_gradients_128, kBlockThreads, 1) { find_gradients<true>(job); }
GRAFT_KERNEL_WITH(delta_gradients_any, kBlockThreads, 1) { find_gradients<false>(job); }

}  // namespace graft::cuda

#include "backend/cpu/delta_head.h"

#include <cmath>

namespace graft::cpu {
namespace {

constexpr Index kChunksPerSnapshot = DeltaRule::kSnapshotTokens / kChunkTokens;
static_assert(DeltaRule::kSnapshotTokens % kChunkTokens == 0);

// Whole tiles, and for wider rows a cache line more, so that a column spreads over the cache.
Index stride_for(Index cols) {
  return round_up(cols, kChunkTokens) + (cols > kChunkTokens ? 16 : 0);
}

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }
float or_forgotten(double share) { return share < kForgotten ? 0 : static_cast<float>(share); }

float value_at(const RowKernels& rows, const Matrix& m, Index row, Index col) {
  if (m.type == DType::F32) return m.floats(row)[col];
  float value = 0;
  rows.blend(row_of(m, row, col), 1, {reinterpret_cast<std::byte*>(&value)}, 0, 1);
  return value;
}

void set_value(const RowKernels& rows, const Matrix& m, Index row, Index col, float value) {
  rows.blend({reinterpret_cast<std::byte*>(&value)}, 1, row_of(m, row, col), 0, 1);
}

void clear(const Matrix& m) {
  for (Index row = 0; row < m.rows; ++row) std::fill_n(m.floats(row), m.cols, 0.0F);
}

// A right factor without rows adds nothing, at no cost.
Matrix unless(bool zero, const Matrix& factor) { return zero ? factor.row_range(0, 0) : factor; }

// One head's rows lie too far apart for the hardware to prefetch.
void prefetch(const Matrix& m, Index row, Index col, Index count) {
  if (row >= m.rows) return;
  const std::byte* start = m.at(row, col);
  for (Index at = 0; at < float_bytes(m.type, count); at += 64)
    __builtin_prefetch(start + at, 0, 2);
}

}  // namespace

Index DeltaHead::bytes(const DeltaRule& op) {
  // No matrix is larger than a memory or than two rows for each token. A chunk keeps six, and its
  // backward step takes fewer than twelve.
  const Index side = std::max({op.key_size, op.value_size(), 2 * kChunkTokens});
  return (6 * kChunksPerSnapshot + 12) *
         round_up(storage_bytes(DType::F32, side * stride_for(side)), 4096);
}

DeltaHead::DeltaHead(const DeltaKernels& kernels, const DeltaRule& op, const Span& span, Index head,
                     std::byte* memory)
    : kernels_(kernels),
      op_(op),
      span_(span),
      head_(head),
      key_size_(op.key_size),
      value_size_(op.value_size()),
      end_(span.begin + span.length),
      rate_(std::exp(op.decay_log.floats()[head])),
      arena_(Buffer(Buffer(), memory), bytes(op)) {}

Matrix DeltaHead::take(Index rows, Index cols) {
  return arena_.take(DType::F32, rows, stride_for(cols)).col_range(0, cols);
}

DeltaHead::Chunk DeltaHead::take_chunk(Index row, const Matrix& memory) {
  const Index count = std::min(kChunkTokens, end_ - row);
  return {.row = row,
          .count = count,
          .first = row == span_.begin && span_.past == 0,
          .last = row + count == end_ && !op_.memory,
          .memory = memory,
          .units = take(2 * count, key_size_),
          .faded_keys = take(count, key_size_),
          .shares = take(count, count),
          .scores = take(2 * count, count),
          .corrections = take(count, value_size_)};
}

// In f32 a matrix with padded rows serves as a panel where it lies, so nothing is packed.
void DeltaHead::multiply(std::initializer_list<Factors> terms, const Epilogue& epilogue) const {
  const Index width = kernels_.gemm.widest_panel;
  for (Index col = 0; col < epilogue.out.cols; col += width) {
    std::array<PackedTerm, 2> packed;
    std::size_t count = 0;
    for (const auto& [a, b] : terms) {
      packed.at(count++) = {{a.data, a.row_stride * kWordBytes, a.col_stride * kWordBytes},
                            {b.at(0, col), b.rows, b.row_stride}};
    }
    Epilogue part = epilogue;
    part.out = epilogue.out.col_range(col, std::min(width, epilogue.out.cols - col));
    part.addend = epilogue.addend.col_range(col, part.out.cols);
    kernels_.gemm.multiply(std::span(packed).first(count), part);
  }
}

Matrix DeltaHead::transpose(const Matrix& from) {
  const Matrix to = take(from.cols, from.rows);
  kernels_.gemm.pack(from.transposed(), {to.data, to.rows, to.row_stride});
  return to;
}

Matrix DeltaHead::zeros(Index rows, Index cols) {
  const Matrix matrix = take(rows, cols);
  clear(matrix);
  return matrix;
}

void DeltaHead::copy(const Matrix& from, const Matrix& to) const {
  for (Index i = 0; i < to.rows; ++i) {
    kernels_.row.blend(row_of(from, i), 1, row_of(to, i), 0, to.cols);
  }
}

// to = share * from + term
void DeltaHead::fade_and_add(const Matrix& from, float share, const Factors& term,
                             const Matrix& to) {
  const ArenaScope scope(arena_);
  float* shares = take(1, to.rows).floats();
  std::fill_n(shares, to.rows, share);
  multiply({term}, {.out = to, .addend = from, .addend_scales = shares});
}

float DeltaHead::dot(const Matrix& left, const Matrix& right, Index row) const {
  return kernels_.row.dot(row_of(left, row), row_of(right, row), left.cols);
}

// Sets the chunk's units and numbers. Gives the fraction of the memory that each token keeps.
DeltaHead::PerToken DeltaHead::read_tokens(Chunk& chunk) const {
  const RowKernels& rows = kernels_.row;
  const Index col = op_.key_head(head_) * key_size_;
  const auto normalize = [&](const Matrix& from, Index i, float scale, Index to) {
    const Row x = row_of(from, chunk.row + i, col);
    const float length = std::sqrt(rows.dot(x, x, key_size_) + DeltaRule::kEpsilon);
    rows.blend(x, scale / length, row_of(chunk.units, to), 0, key_size_);
  };
  const float query_scale = 1 / std::sqrt(static_cast<float>(key_size_));
  PerToken kept{};
  double log_left = 0;
  for (Index i = 0; i < chunk.count; ++i) {
    prefetch(op_.k, chunk.row + i + 3, col, key_size_);
    prefetch(op_.q, chunk.row + i + 3, col, key_size_);
    normalize(op_.k, i, 1, i);
    normalize(op_.q, i, query_scale, chunk.count + i);
    chunk.strength[i] = sigmoid(value_at(rows, op_.strength, chunk.row + i, head_));
    chunk.decay[i] =
        value_at(rows, op_.decay, chunk.row + i, head_) + op_.decay_bias.floats()[head_];
    chunk.log_kept[i] = -rate_ * softplus(chunk.decay[i]);
    log_left += chunk.log_kept[i];
    // Clamped, since an exponential that underflows is slow.
    kept[i] = or_forgotten(std::exp(std::max(chunk.log_kept[i], -64.0F)));
    chunk.left[i] = or_forgotten(std::exp(std::max(static_cast<float>(log_left), -64.0F)));
  }
  return kept;
}

// Fills in the chunk from its memory, and writes its rows of `out` if that is given.
void DeltaHead::correct(Chunk& chunk, const Matrix& out) {
  const ArenaScope scope(arena_);
  const RowKernels& rows = kernels_.row;
  const Index count = chunk.count;
  const PerToken kept = read_tokens(chunk);
  multiply({{chunk.units, transpose(chunk.units.row_range(0, count))}}, {.out = chunk.scores});
  kernels_.fade_scores(kept.data(), chunk.shares, chunk.scores);

  const Matrix recalled = take(out ? 2 * count : count, value_size_);
  multiply({{chunk.units, unless(chunk.first, chunk.memory)}}, {.out = recalled});
  for (Index i = 0; i < count; ++i) {
    prefetch(op_.v, chunk.row + i + 3, head_ * value_size_, value_size_);
    const Row excess = row_of(recalled, i);
    rows.blend(row_of(op_.v, chunk.row + i, head_ * value_size_), -1, excess, chunk.left[i],
               value_size_);
    kernels_.add_rows(chunk.scores.floats(i), 1, chunk.corrections.row_range(0, i),
                      recalled.floats(i));
    rows.blend(excess, -chunk.strength[i], row_of(chunk.corrections, i), 0, value_size_);
    rows.blend(row_of(chunk.units, i), chunk.shares.floats(count - 1)[i],
               row_of(chunk.faded_keys, i), 0, key_size_);
  }
  if (!out) return;
  multiply({{chunk.scores.row_range(count, count), chunk.corrections}},
           {.out = out.block(chunk.row, count, head_ * value_size_, value_size_),
            .addend = recalled.row_range(count, count),
            .addend_scales = chunk.left.data()});
}

void DeltaHead::advance(const Chunk& chunk, const Matrix& next) {
  fade_and_add(chunk.memory, chunk.left[chunk.count - 1],
               {chunk.faded_keys.transposed(), chunk.corrections}, next);
}

// One token, on the cache's memory where it lies.
void DeltaHead::step() {
  const RowKernels& rows = kernels_.row;
  const Matrix memory = op_.memory_of(span_, head_);
  if (span_.past == 0) clear(memory);
  Chunk token = take_chunk(span_.begin, memory);
  const float kept = read_tokens(token)[0];
  const float* key = token.units.floats(0);
  const Matrix sums = zeros(2, value_size_);
  kernels_.add_rows(key, 1, memory, sums.floats(0));
  const Row correction = row_of(sums, 0);
  rows.blend(row_of(op_.v, token.row, head_ * value_size_), token.strength[0], correction,
             -token.strength[0] * kept, value_size_);
  for (Index i = 0; i < key_size_; ++i) {
    rows.blend(correction, key[i], row_of(memory, i), kept, value_size_);
  }
  kernels_.add_rows(token.units.floats(1), 1, memory, sums.floats(1));
  rows.blend(row_of(sums, 1), 1, row_of(op_.out, token.row, head_ * value_size_), 0, value_size_);
}

void DeltaHead::forward() {
  if (op_.memory && span_.length == 1) return step();
  const Matrix memory = take(key_size_, value_size_);
  if (span_.past > 0) {
    copy(op_.memory_of(span_, head_), memory);
  } else {
    clear(memory);
  }
  for (Index row = span_.begin; row < end_; row += kChunkTokens) {
    const ArenaScope scope(arena_);
    const Index done = row - span_.begin;
    if (op_.snapshots && done > 0 && done % DeltaRule::kSnapshotTokens == 0) {
      copy(memory, op_.snapshot_before(row, head_));
    }
    Chunk chunk = take_chunk(row, memory);
    correct(chunk, op_.out);
    if (!chunk.last) advance(chunk, memory);
  }
  if (op_.memory) copy(memory, op_.memory_of(span_, head_));
}

// Writes dv and dstrength. Gives the gradients of what the keys and, below them, the queries
// recall: of left * K S + A U, and of the output.
Matrix DeltaHead::correct_backward(const DeltaRuleBackward& op, const Chunk& chunk,
                                   const Matrix& dmemory) {
  const RowKernels& rows = kernels_.row;
  const Index count = chunk.count;
  const Matrix drecalled = take(2 * count, value_size_);
  const Matrix dout = drecalled.row_range(count, count);
  copy(op.dout.block(chunk.row, count, head_ * value_size_, value_size_), dout);

  const ArenaScope scope(arena_);
  const Matrix dcorrections = take(count, value_size_);
  multiply({{chunk.scores.row_range(count, count).transposed(), dout},
            {chunk.faded_keys, unless(chunk.last, dmemory)}},
           {.out = dcorrections});
  for (Index i = count - 1; i >= 0; --i) {
    kernels_.add_rows(chunk.scores.floats(i + 1) + i, chunk.scores.row_stride,
                      drecalled.row_range(i + 1, count - i - 1), dcorrections.floats(i));
    const Row own = row_of(dcorrections, i);
    const float strength = chunk.strength[i];
    rows.blend(own, -strength, row_of(drecalled, i), 0, value_size_);
    rows.blend(own, strength, row_of(op.dv, chunk.row + i, head_ * value_size_), 0, value_size_);
    set_value(rows, op.dstrength, chunk.row + i, head_,
              dot(dcorrections, chunk.corrections, i) * (1 - strength));
  }
  return drecalled;
}

// Takes `dmemory` from the chunk's end to its start. Gives the gradient of each log_kept.
DeltaHead::PerToken DeltaHead::chunk_backward(const DeltaRuleBackward& op, const Chunk& chunk,
                                              const Matrix& dmemory, const Matrix& dq,
                                              const Matrix& dk) {
  const ArenaScope scope(arena_);
  const RowKernels& rows = kernels_.row;
  const Index count = chunk.count;
  const auto times_transposed = [&](const Matrix& a, const Matrix& b) {
    const Matrix out = take(a.rows, b.rows);
    const ArenaScope transposed(arena_);
    multiply({{a, transpose(b)}}, {.out = out});
    return out;
  };
  const Matrix drecalled = correct_backward(op, chunk, dmemory);
  const Matrix dscores = times_transposed(drecalled, chunk.corrections);
  const Matrix dfaded_keys =
      chunk.last ? zeros(count, key_size_) : times_transposed(chunk.corrections, dmemory);
  // From here on it is the gradient of K S and Q S.
  for (Index i = 0; i < 2 * count; ++i) {
    const Row row = row_of(drecalled, i);
    rows.blend(row, chunk.left[i % count], row, 0, value_size_);
  }
  const Matrix dunits =
      chunk.first ? zeros(2 * count, key_size_) : times_transposed(drecalled, chunk.memory);

  // A token's decay fades each earlier correction, and S for itself and all that follow.
  PerToken carried{};
  PerToken dlog_kept{};
  for (Index i = 0; i < count; ++i) carried[i] = dot(chunk.faded_keys, dfaded_keys, i);
  kernels_.fade_scores_backward(chunk.shares, chunk.scores, dscores, carried.data(),
                                dlog_kept.data());
  const float left = chunk.left[count - 1];
  float through_memory = 0;
  for (Index i = 0; left != 0 && i < key_size_; ++i) {
    through_memory += left * dot(chunk.memory, dmemory, i);
  }
  for (Index i = count - 1; i >= 0; --i) {
    through_memory += dot(chunk.units, dunits, i) + dot(chunk.units, dunits, count + i);
    dlog_kept[i] += through_memory;
    rows.blend(row_of(dfaded_keys, i), chunk.shares.floats(count - 1)[i], row_of(dunits, i), 1,
               key_size_);
  }

  const Matrix keys = chunk.units.row_range(0, count);
  multiply({{dscores.row_range(count, count), keys}},
           {.out = dq.row_range(chunk.row, count), .addend = dunits.row_range(count, count)});
  multiply({{dscores.row_range(0, count), keys}, {dscores.transposed(), chunk.units}},
           {.out = dk.row_range(chunk.row, count), .addend = dunits.row_range(0, count)});
  if (!chunk.first) {
    fade_and_add(dmemory, left, {chunk.units.transposed(), drecalled}, dmemory);
  }
  return dlog_kept;
}

DeltaHead::DecayGradients DeltaHead::backward(const DeltaRuleBackward& op, const Matrix& dq,
                                              const Matrix& dk) {
  DecayGradients sums;
  const Matrix dmemory = zeros(key_size_, value_size_);
  for (Index snapshot = DeltaRule::snapshot_count(span_.length); snapshot >= 0; --snapshot) {
    const ArenaScope scope(arena_);
    const Index first = span_.begin + snapshot * DeltaRule::kSnapshotTokens;
    const Index count = std::min(kChunksPerSnapshot, ceil_div(end_ - first, kChunkTokens));
    std::array<Chunk, kChunksPerSnapshot> chunks;
    for (Index c = 0; c < count; ++c) {
      const Matrix memory = take(key_size_, value_size_);
      if (c > 0) {
        advance(chunks[c - 1], memory);
      } else if (snapshot > 0) {
        copy(op_.snapshot_before(first, head_), memory);
      } else {
        clear(memory);
      }
      chunks[c] = take_chunk(first + c * kChunkTokens, memory);
      correct(chunks[c], {});
    }
    for (Index c = count - 1; c >= 0; --c) {
      const Chunk& chunk = chunks[c];
      const PerToken dlog_kept = chunk_backward(op, chunk, dmemory, dq, dk);
      for (Index i = 0; i < chunk.count; ++i) {
        const float ddecay = -dlog_kept[i] * rate_ * sigmoid(chunk.decay[i]);
        set_value(kernels_.row, op.ddecay, chunk.row + i, head_, ddecay);
        sums.bias += ddecay;
        sums.log += double{dlog_kept[i]} * chunk.log_kept[i];
      }
    }
  }
  return sums;
}

}  // namespace graft::cpu

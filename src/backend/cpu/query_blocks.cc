#include "backend/cpu/query_blocks.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>

#include "backend/cpu/attention_keys.h"

namespace graft::cpu {
namespace {

using PerQuery = std::array<float, kQueryBlock>;

constexpr Index kMaxBlocks = 4;

// Scratch memory, in pieces that each hold any operand of a block.
class Slots {
 public:
  static Index bytes_of_one(const Attention& op) {
    return round_up(std::max(op.head_size, op.value_size()), kQueryBlock) * kQueryBlock *
           kWordBytes;
  }

  Slots(const Attention& op, std::byte* memory) : bytes_(bytes_of_one(op)), next_(memory) {}

  std::byte* take() { return std::exchange(next_, next_ + bytes_); }

 private:
  Index bytes_;
  std::byte* next_;
};

Panels pack_into(const Kernels& kernels, const Matrix& b, std::byte* memory) {
  const Panels panels = {memory, word_count(kernels.compute, b.rows),
                         kernels.gemm.panel_width(b.cols)};
  kernels.gemm.pack(b, panels);
  return panels;
}

// What a block needs only while it meets one page, and so shares with the others.
class PageScratch {
 public:
  static constexpr Index kSlots = 7;

  explicit PageScratch(Slots& slots)
      : spare(slots.take()),
        scores(slots.take()),
        weights(slots.take()),
        dweights(slots.take()),
        dscores(slots.take()),
        dscore_panel(slots.take()),
        packed_{slots.take()} {}

  // Keys or values as a right operand.
  const Panels& packed(const Kernels& kernels, const Matrix& rows) {
    const std::pair<const std::byte*, Index> wanted(rows.data, rows.rows);
    if (std::exchange(packed_rows_, wanted) != wanted)
      packed_ = pack_into(kernels, rows, packed_.data);
    return packed_;
  }

  std::byte* const spare;
  std::byte* const scores;
  std::byte* const weights;
  std::byte* const dweights;
  std::byte* const dscores;
  std::byte* const dscore_panel;

 private:
  Panels packed_;
  std::pair<const std::byte*, Index> packed_rows_;
};

class QueryBlock {
 public:
  static constexpr Index kSlots = 5;

  VisibleKeys& visible() { return keys_; }

 protected:
  struct Place {
    Index row = 0;
    Index head = 0;
  };

  QueryBlock(const QueryBlocks& all, Index block, PageScratch& scratch)
      : kernels_(all.kernels),
        op_(all.op),
        span_(all.span),
        kv_head_(all.kv_head),
        count_(std::min(kQueryBlock, span_.length * group_size(op_) - block * kQueryBlock)),
        value_size_(op_.value_size()),
        scratch_(scratch),
        keys_(op_, span_, group_size(op_), block * kQueryBlock, count_) {
    const Index group = group_size(op_);
    const Index first = block * kQueryBlock;
    Place place = {span_.begin + first / group, kv_head_ * group + first % group};
    for (Index i = 0; i < count_; ++i) {
      places_[i] = place;
      if (++place.head == (kv_head_ + 1) * group) place = {place.row + 1, kv_head_ * group};
    }
  }

  Row query_row(const Matrix& matrix, Index size, Index i) const {
    return row_of(matrix, places_[i].row, places_[i].head * size);
  }

  Matrix head_rows(const Matrix& matrix, Index size, const KeyTile& keys) const {
    return matrix.block(span_.key_row(keys.first), keys.count, kv_head_ * size, size);
  }

  Matrix tile_at(std::byte* memory, DType type) const {
    return Matrix::dense(memory, type, kPageTokens, kQueryBlock)
        .col_range(0, round_up(count_, kernels_.gemm.lanes));
  }

  Matrix zeros_at(std::byte* memory, Index size) const {
    const Matrix zeros = Matrix::dense(memory, DType::F32, count_, size);
    std::memset(zeros.data, 0, zeros.size() * sizeof(float));
    return zeros;
  }

  // A head's rows are too short for the processor to fetch them ahead by itself.
  void fetch(const Matrix& matrix, Index size) const {
    for (Index i = 0; i < count_; ++i) {
      const std::byte* row = query_row(matrix, size, i).data;
      for (Index at = 0; at < float_bytes(matrix.type, size); at += 64)
        __builtin_prefetch(row + at, 0, 2);
    }
  }

  void fetch_output() const {
    fetch(op_.out, value_size_);
    if (op_.remainder) fetch(op_.remainder, value_size_);
  }

  // The result lasts until the next call, or the first page.
  Matrix gather(const Matrix& from, Index size) const {
    fetch(from, size);
    const Matrix rows = Matrix::dense(scratch_.spare, from.type, count_, size);
    for (Index i = 0; i < count_; ++i) {
      std::memcpy(rows.at(i), query_row(from, size, i).data, float_bytes(from.type, size));
    }
    return rows;
  }

  // Keys or values as a left operand: in place, unless they must be widened or a head ends in half
  // a word.
  Words by_key(const Matrix& rows) const {
    if (rows.type != kernels_.compute) {
      const Matrix wide = Matrix::dense(scratch_.spare, kernels_.compute, rows.rows, rows.cols);
      for (Index i = 0; i < rows.rows; ++i) {
        kernels_.row.blend(row_of(rows, i), 1, row_of(wide, i), 0, rows.cols);
      }
      return Words::rows_of(wide);
    }
    if (rows.type == DType::F32 || rows.cols % 2 == 0) return Words::rows_of(rows);
    const Panels panels = {scratch_.spare, word_count(rows.type, rows.cols), kPageTokens};
    kernels_.gemm.pack(rows.transposed(), panels);
    return panels.as_left();
  }

  // A softmax's panel as the left operand of a sum over its keys.
  static Words by_query(std::byte* panel) { return Panels{panel, 0, kQueryBlock}.as_left(); }

  void multiply(const Words& a, const Panels& b, const Epilogue& epilogue) const {
    const PackedTerm term = {a, b};
    kernels_.gemm.multiply({&term, 1}, epilogue);
  }

  void add_product(const Words& a, const Panels& b, const Matrix& sums) const {
    multiply(a, b, {.out = sums, .addend = sums});
  }

  ScoreTile score_tile(const KeyTile& keys, const Panels& queries) const {
    const Matrix scores = tile_at(scratch_.scores, DType::F32);
    const ScoreTile tile = {.scores = scores.row_range(0, keys.count),
                            .scale = op_.scale,
                            .seen = keys.seen,
                            .soft_cap = op_.soft_cap / op_.scale};
    multiply(by_key(head_rows(op_.k, op_.head_size, keys)), queries, {.out = tile.scores});
    for (Index key = 0; tile.soft_cap != 0 && key < keys.count; ++key) {
      kernels_.row.activation({Nonlinearity::SoftCap, scores, {}, scores, tile.soft_cap}, key);
    }
    return tile;
  }

  const Kernels& kernels_;
  const Attention& op_;
  const Span& span_;
  Index kv_head_;
  Index count_;
  Index value_size_;
  PageScratch& scratch_;
  VisibleKeys keys_;
  std::array<Place, kQueryBlock> places_;
};

class ForwardBlock : public QueryBlock {
 public:
  ForwardBlock(const QueryBlocks& all, Index block, PageScratch& scratch, Slots& slots)
      : QueryBlock(all, block, scratch),
        queries_(pack_into(kernels_, gather(op_.q, op_.head_size).transposed(), slots.take())),
        sums_(zeros_at(slots.take(), value_size_)) {
    maxima_.fill(std::numeric_limits<float>::lowest());
    fetch_output();
  }

  void add(const KeyTile& keys) {
    PerQuery corrections{};
    kernels_.softmax.fold_scores(
        score_tile(keys, queries_),
        {maxima_.data(), totals_.data(), rounded_totals_.data(), corrections.data()},
        scratch_.weights);
    multiply(by_query(scratch_.weights),
             scratch_.packed(kernels_, head_rows(op_.v, value_size_, keys)),
             {.out = sums_, .addend = sums_, .addend_scales = corrections.data()});
  }

  void finish(Index part, Index parts, const Matrix& partial) const {
    for (Index i = 0; i < count_; ++i) {
      const auto [row, head] = places_[i];
      // Weights that add up to 1 pass an offset of the values on exactly, however they are rounded.
      if (rounded_totals_[i] > 0) {
        kernels_.row.blend(row_of(sums_, i), totals_[i] / rounded_totals_[i], row_of(sums_, i), 0,
                           value_size_);
      }
      if (parts == 1) {
        write_output(kernels_, op_, row, head, row_of(sums_, i), {maxima_[i], totals_[i]});
        continue;
      }
      float* own = partial.floats(((row - span_.begin) * op_.heads() + head) * parts + part);
      std::copy_n(sums_.floats(i), value_size_, own);
      own[value_size_] = maxima_[i];
      own[value_size_ + 1] = totals_[i];
    }
  }

 private:
  Panels queries_;
  Matrix sums_;
  PerQuery maxima_{};
  PerQuery totals_{};
  PerQuery rounded_totals_{};
};

class BackwardBlock : public QueryBlock {
 public:
  BackwardBlock(const QueryBlocks& all, Index block, PageScratch& scratch, Slots& slots,
                const AttentionBackward& gradients)
      : QueryBlock(all, block, scratch),
        gradients_(gradients),
        dq_(zeros_at(slots.take(), op_.head_size)) {
    const Matrix q = gather(op_.q, op_.head_size);
    fetch_output();
    q_across_ = pack_into(kernels_, q.transposed(), slots.take());
    q_down_ = pack_into(kernels_, q, slots.take());
    const Matrix dout = gather(gradients.dout, value_size_);
    dout_across_ = pack_into(kernels_, dout.transposed(), slots.take());
    dout_down_ = pack_into(kernels_, dout, slots.take());
    for (Index i = 0; i < count_; ++i) {
      const auto [row, head] = places_[i];
      // That of a query that saw nothing is minus infinity, like all its scores.
      lse_[i] = std::max(op_.lse.floats(row)[head], std::numeric_limits<float>::lowest());
      for (const Matrix* part : {&op_.out, &op_.remainder}) {
        if (!*part) continue;
        deltas_[i] +=
            kernels_.row.dot(row_of(dout, i), query_row(*part, value_size_, i), value_size_);
      }
    }
  }

  void add(const KeyTile& keys, const BackwardPart& work, const Matrix& dk, const Matrix& dv) {
    const Matrix weights = tile_at(scratch_.weights, kernels_.compute);
    const Matrix dweights = tile_at(scratch_.dweights, DType::F32);
    const Matrix dscores = tile_at(scratch_.dscores, kernels_.compute);
    std::byte* dscore_panel = kernels_.compute == DType::F32 ? dscores.data : scratch_.dscore_panel;
    const ScoreTile tile = score_tile(keys, q_across_);
    multiply(by_key(head_rows(op_.v, value_size_, keys)), dout_across_,
             {.out = dweights.row_range(0, keys.count)});
    kernels_.softmax.score_gradient(tile, {lse_.data(), deltas_.data(), dweights.floats(),
                                           weights.data, dscores.data, dscore_panel});
    if (work.keys) {
      add_product(Words::rows_of(weights), dout_down_, dv.row_range(keys.first, keys.count));
      add_product(Words::rows_of(dscores), q_down_, dk.row_range(keys.first, keys.count));
    }
    if (!work.queries) return;
    add_product(by_query(dscore_panel),
                scratch_.packed(kernels_, head_rows(op_.k, op_.head_size, keys)), dq_);
  }

  void finish(const Matrix& sink_terms) const {
    fetch(gradients_.dq, op_.head_size);
    for (Index i = 0; i < count_; ++i) {
      kernels_.row.blend(row_of(dq_, i), 1, query_row(gradients_.dq, op_.head_size, i), 0,
                         op_.head_size);
      if (!sink_terms) continue;
      const auto [row, head] = places_[i];
      sink_terms.floats(row)[head] = -std::exp(op_.sinks.floats()[head] - lse_[i]) * deltas_[i];
    }
  }

 private:
  const AttentionBackward& gradients_;
  Matrix dq_;
  Panels q_across_;
  Panels q_down_;
  Panels dout_across_;
  Panels dout_down_;
  PerQuery lse_{};
  PerQuery deltas_{};
};

template <class Block>
class BlockGroup {
 public:
  template <class... More>
  explicit BlockGroup(const QueryBlocks& all, const More&... more)
      : slots_(all.op, all.memory), scratch_(slots_) {
    std::size_t count = 0;
    for (Index block = all.first; block < all.end; block += all.step) {
      blocks_.at(count++).emplace(all, block, scratch_, slots_, more...);
    }
  }

  template <class Body>
  void for_each(const Body& body) {
    for (std::optional<Block>& block : blocks_) {
      if (block) body(*block);
    }
  }

  // Calls `body(block, tile)` page by page, for one of `parts` runs of each block's pages.
  template <class Body>
  void for_tiles(Index part, Index parts, const Body& body) {
    Index begin = std::numeric_limits<Index>::max();
    Index end = 0;
    for_each([&](Block& block) {
      const VisibleKeys::Pages own = block.visible().narrow_to(part, parts);
      begin = std::min(begin, own.begin);
      end = std::max(end, own.end);
    });
    for (Index page = begin; page < end; ++page) {
      for_each([&](Block& block) {
        if (const KeyTile tile = block.visible().tile(page); tile.count > 0) body(block, tile);
      });
    }
  }

 private:
  Slots slots_;
  PageScratch scratch_;
  std::array<std::optional<Block>, kMaxBlocks> blocks_;
};

}  // namespace

void write_output(const Kernels& kernels, const Attention& op, Index row, Index head, Row sums,
                  Softmax softmax) {
  float top = softmax.max * op.scale;
  float kept = 1;
  if (op.sinks) {
    const float sink = op.sinks.floats()[head];
    if (sink > top) kept = std::exp(std::exchange(top, sink) - sink);
    softmax.total = kept * softmax.total + std::exp(sink - top);
  }
  const Index size = op.value_size();
  const float factor = softmax.total == 0 ? 0 : kept / softmax.total;
  const Row out = row_of(op.out, row, head * size);
  kernels.row.blend(sums, factor, out, 0, size);
  if (const Row remainder = row_of(op.remainder, row, head * size)) {
    std::memcpy(remainder.data, out.data, float_bytes(out.type, size));
    kernels.row.blend(sums, factor, remainder, -1, size);
  }
  if (op.lse) op.lse.floats(row)[head] = top + std::log(softmax.total);
}

Index QueryBlocks::max_count(const Attention& op) {
  constexpr Index kRoomForEachOperand = 128 << 10;
  return std::clamp<Index>(kRoomForEachOperand / Slots::bytes_of_one(op), 1, kMaxBlocks);
}

Index QueryBlocks::bytes(const Attention& op) {
  return (PageScratch::kSlots + max_count(op) * QueryBlock::kSlots) * Slots::bytes_of_one(op);
}

void QueryBlocks::forward(Index part, Index parts, const Matrix& partial) const {
  BlockGroup<ForwardBlock> group(*this);
  group.for_tiles(part, parts, [](ForwardBlock& block, const KeyTile& keys) { block.add(keys); });
  group.for_each([&](const ForwardBlock& block) { block.finish(part, parts, partial); });
}

void QueryBlocks::backward(const AttentionBackward& gradients, const BackwardPart& work,
                           const Matrix& dk, const Matrix& dv, const Matrix& sink_terms) const {
  BlockGroup<BackwardBlock> group(*this, gradients);
  group.for_tiles(0, 1, [&](BackwardBlock& block, const KeyTile& keys) {
    if (work.has_page_of(keys.first)) block.add(keys, work, dk, dv);
  });
  if (work.queries) group.for_each([&](const BackwardBlock& block) { block.finish(sink_terms); });
}

}  // namespace graft::cpu

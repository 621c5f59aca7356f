#include "backend/checks.h"

#include <algorithm>
#include <bitset>

#include "backend/shapes.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

using namespace shapes;

bool all_below(Indices indices, Index limit) {
  return std::ranges::all_of(indices, [=](Index index) { return index >= 0 && index < limit; });
}

/// Sieves one stretch of the values at a time, so that the marks fit on the stack.
bool all_distinct(Indices indices) {
  if (indices.size() < 2) return true;
  constexpr Index kStretch = 1 << 15;
  const auto [min, max] = std::ranges::minmax(indices);
  for (Index first = min; first <= max; first += kStretch) {
    std::bitset<kStretch> seen;
    for (const Index index : indices) {
      if (index < first || index >= first + kStretch) continue;
      if (seen[index - first]) return false;
      seen[index - first] = true;
    }
  }
  return true;
}

/// One side of a copy: a row of `m` for each of `count` steps.
bool names_rows(Indices rows, const Matrix& m, Index count) {
  if (rows.empty()) return count == m.rows || count == 0;
  return std::ssize(rows) == count && all_below(rows, m.rows);
}

void check_gemm(const Gemm& gemm, DType compute) {
  const Matrix& out = gemm.out;
  ensure(out.type == DType::F32 ? has_either_layout(out) : is(out, compute),
         "a GEMM's output to be f32, or row-major in the compute type");
  ensure(!gemm.bias || (is_vector(gemm.bias, out.cols) && out.row_major()),
         "a GEMM's bias to be a vector as wide as its row-major output");
  ensure(gemm.term_count > 0 && gemm.term_count <= Gemm::kMaxTerms,
         "a GEMM to have between one and kMaxTerms terms");
  for (const auto& [a, b, low_precision] : gemm.terms()) {
    ensure(has_either_layout(a) && has_either_layout(b), "a term to have two factors");
    ensure(a.type == compute, "a term's left factor to be in the compute type");
    ensure(a.rows == out.rows && a.cols == b.rows && b.cols == out.cols,
           "a term's shapes to be [m, k] and [k, n] for an output of [m, n]");
    ensure(!low_precision || (a.row_major() && out.row_major()),
           "an 8-bit term to have a row-major left factor and output");
  }
}

/// Catches the likely slip, a matrix named twice, and not every overlap.
bool same_start(const Matrix& left, const Matrix& right) {
  return left.data == right.data && left.size() > 0 && right.size() > 0;
}

bool depends_on(const Gemm& gemm, const Gemm& writer) {
  if (&gemm != &writer && same_start(gemm.out, writer.out)) return true;
  return std::ranges::any_of(gemm.terms(), [&](const Term& term) {
    return same_start(term.a, writer.out) || same_start(term.b, writer.out);
  });
}

void check_norm_weight(const Matrix& weight, Index group, Index cols) {
  if (group == 0) {
    ensure(is_vector(weight, weight.cols) && divides(weight.cols, cols),
           "a norm's weight to be a vector whose size divides the row");
  } else {
    ensure(is_vector(weight, cols) && divides(group, cols),
           "a norm with a group to have whole groups, and a weight for each column");
  }
}

void check_span(const Span& span, const Attention& op) {
  ensure(span.length >= 0 && span.past >= 0, "a span's length and past not to be negative");
  if (const auto& [bits, words, group] = op.selection; bits != nullptr) {
    ensure(group > 0 && ceil_div(span.past + span.length, group) <= 32 * words,
           "a selection to have a bit for each group of keys");
  }
  if (span.pages.empty()) return;
  const Index needed = ceil_div(span.past + span.length, kPageTokens);
  ensure(std::ssize(span.pages) >= needed, "a span to have a page for each of its positions");
  ensure(all_below(span.pages.first(needed), op.k.rows / kPageTokens),
         "a span's pages to lie in the KV cache");
}

void check_slice(const Matrix& logits, Index first_id, Indices labels, const Matrix& state) {
  ensure(is(logits, DType::F32) && logits.cols > 0 && first_id >= 0,
         "logits to be an f32 slice of the vocabulary");
  ensure(std::ssize(labels) == logits.rows &&
             std::ranges::all_of(labels, [](Index label) { return label >= 0; }),
         "a label for each row of logits");
  ensure(is(state, DType::F32, logits.rows, SoftmaxState::kColumns),
         "a softmax state for each row of logits");
}

}  // namespace

void check(const Matmul& op, DType compute) {
  for (const Gemm& gemm : op.gemms) check_gemm(gemm, compute);
  for (const Gemm& writer : op.gemms) {
    for (const Gemm& gemm : op.gemms) {
      ensure(!depends_on(gemm, writer), "no GEMM to use what one beside it writes");
    }
  }
}

void check(const LowRankUpdates& op, DType compute) {
  for (const auto& [x, a, b, scale, y] : op.updates) {
    ensure(is(x, compute) && x.rows <= LowRankUpdate::kMaxRows,
           "a low-rank update's input to be a few rows in the compute type");
    ensure((a.type == compute || a.type == DType::BF16) && a.rows > 0 &&
               is(a, a.type, a.rows, x.cols) && is(b, a.type, y.cols, a.rows),
           "a low-rank update's factors to be [rank, in] and [out, rank], in one type");
    ensure((is(y, compute) || is(y, DType::F32)) && y.rows == x.rows,
           "a low-rank update's output to have the rows of its input");
  }
}

void check(const Copy& op, DType /*compute*/) {
  ensure(has_either_layout(op.from) && has_either_layout(op.to) && op.from.cols == op.to.cols,
         "a copy between matrices of one width");
  ensure(holds_f32_or(op.to, DType::BF16), "a copy to write f32 or bf16");
  ensure(names_rows(op.from_rows, op.from, op.count()), "a copy to read rows of its source");
  ensure(names_rows(op.to_rows, op.to, op.count()), "a copy to write rows of its target");
  Matrix scales = op.row_scales;
  if (scales.row_stride == 0) scales.row_stride = 1;
  ensure(!scales || is(scales, DType::F32, op.count(), 1),
         "a copy to have a scale for each row, or none");
  ensure(op.accumulate || all_distinct(op.to_rows), "a copy to write each row once");
}

void check(const Fill& op, DType /*compute*/) {
  ensure(is(op.to, DType::F32), "a fill to write an f32 matrix");
}

void check(const ColumnSums& op, DType compute) {
  ensure(is(op.from, compute), "column sums to read the compute type");
  ensure(is_vector(op.sums, op.from.cols), "a sum for each column");
}

void check(const Norm& op, DType compute) {
  const Index width = op.width();
  ensure(has_rows(op.x) && holds_f32_or(op.x, compute), "a norm to read f32 or the compute type");
  check_norm_weight(op.weight, op.group, op.x.cols);
  ensure(!op.bias || is_like(op.bias, op.weight), "a norm's bias to be like its weight");
  ensure(op.epsilon >= 0, "a norm's epsilon not to be negative");
  ensure(has_rows(op.y) && holds_f32_or(op.y, compute) && same_shape(op.y, op.x),
         "a norm to write x's shape, in f32 or the compute type");
  if (!op.normalized && !op.inverse_deviation) return;
  ensure(is(op.normalized, compute, op.x.rows, op.x.cols) &&
             is(op.inverse_deviation, DType::F32, op.x.rows, op.x.cols / width),
         "a norm to keep both its normalized values and each group's inverse deviation");
}

void check(const NormBackward& op, DType compute) {
  const Index width = op.width();
  ensure(has_rows(op.dy) && holds_f32_or(op.dy, compute),
         "a norm's dy to be f32 or the compute type");
  ensure(is(op.normalized, compute, op.dy.rows, op.dy.cols),
         "a norm's normalized values to have dy's shape, in the compute type");
  check_norm_weight(op.weight, op.group, op.dy.cols);
  ensure(is(op.inverse_deviation, DType::F32, op.dy.rows, op.dy.cols / width),
         "an inverse deviation for each group of a norm");
  ensure(!op.dx || (has_rows(op.dx) && holds_f32_or(op.dx, compute) && same_shape(op.dx, op.dy)),
         "a norm's dx to have dy's shape, in f32 or the compute type");
  ensure((!op.dweight || is_like(op.dweight, op.weight)) &&
             (!op.dbias || is_like(op.dbias, op.weight)),
         "a norm's dweight and dbias to be like its weight");
}

void check(const RopeTable& op, DType /*compute*/) {
  ensure(is(op.table, DType::F32, std::ssize(op.positions), 2 * std::ssize(op.frequencies)),
         "a RoPE table to hold a cosine and a sine for each position and frequency");
}

void check(const Rope& op, DType compute) {
  ensure(is(op.x, compute) && divides(op.head_size, op.x.cols),
         "RoPE to rotate whole heads in the compute type");
  ensure(is(op.table, DType::F32) && op.table.rows == op.x.rows,
         "a row of the RoPE table for each token");
  ensure(
      op.table.cols % 2 == 0 && op.first_col >= 0 && op.first_col + op.table.cols <= op.head_size,
      "a RoPE table's pairs to fit in a head");
}

void check(const Attention& op, DType compute) {
  ensure(is(op.q, compute), "attention's queries to be in the compute type");
  ensure(is(op.k, compute) || is(op.k, DType::BF16), "keys in the compute type or in bf16");
  ensure(divides(op.head_size, op.k.cols) && divides(op.k.cols, op.q.cols),
         "whole heads, and as many query heads for each KV head");
  ensure(is(op.v, op.k.type) && op.v.rows == op.k.rows && divides(op.num_kv_heads(), op.v.cols),
         "a value of the same type for each key");
  ensure(is(op.out, compute, op.q.rows, op.heads() * op.value_size()),
         "attention to write a value in the compute type for each query");
  ensure(!op.remainder || is_like(op.remainder, op.out), "a remainder like attention's output");
  ensure(op.scale > 0 && op.window >= 0 && op.chunk >= 0,
         "attention to have a positive scale, and a window and a chunk from 0");
  ensure(!op.sinks || is_vector(op.sinks, op.heads()), "a sink for each head");
  ensure(op.soft_cap >= 0, "attention's soft cap not to be negative");
  ensure(!op.lse || is(op.lse, DType::F32, op.q.rows, op.heads()),
         "a log-sum for each token and head");
  Index next = 0;
  Index keys = 0;
  for (const Span& span : op.spans) {
    ensure(span.begin == next, "each span to begin where the last one ended");
    check_span(span, op);
    ensure(!span.pages.empty() || span.first_key_row() == keys,
           "each span's keys to follow the last one's");
    keys += span.key_count();
    next += span.length;
  }
  ensure(next == op.q.rows, "the spans to cover the queries");
  const auto lacks_cache = [](const Span& span) { return span.pages.empty(); };
  ensure(keys == op.k.rows || std::ranges::none_of(op.spans, lacks_cache),
         "a key for each position where there is no KV cache");
}

void check(const AttentionBackward& op, DType compute) {
  const Attention& forward = op.forward;
  check(forward, compute);
  ensure(static_cast<bool>(forward.lse), "attention's backward pass to have the log-sums");
  ensure(
      forward.k.type == compute &&
          std::ranges::all_of(forward.spans, [](const Span& span) { return span.pages.empty(); }),
      "attention's backward pass to have no cache");
  ensure(is_like(op.dout, forward.out) && is_like(op.dq, forward.q) && is_like(op.dk, forward.k) &&
             is_like(op.dv, forward.v),
         "attention's gradients to be like their values");
  ensure(!op.dsinks || (forward.sinks && is_like(op.dsinks, forward.sinks)),
         "the sinks' gradient to be like the sinks");
}

void check(const Activation& op, DType compute) {
  ensure(has_rows(op.x) && holds_f32_or(op.x, compute) && is_like(op.y, op.x) &&
             (!op.up || is_like(op.up, op.x)),
         "an activation's matrices to be alike, in f32 or the compute type");
  ensure(op.function == Nonlinearity::SoftCap ? op.soft_cap > 0 : op.soft_cap == 0,
         "a positive cap for a soft cap, and none for another activation");
}

void check(const ActivationBackward& op, DType compute) {
  ensure(is(op.x, compute) && is_like(op.dy, op.x) && is_like(op.dx, op.x),
         "an activation's matrices to be alike, in the compute type");
  ensure(op.function != Nonlinearity::SoftCap, "a soft cap to have no backward step of its own");
  ensure((!op.up && !op.dup) || (is_like(op.up, op.x) && is_like(op.dup, op.x)),
         "a gated activation to have both up and dup, like x");
}

void check(const Dropout& op, DType compute) {
  ensure(is(op.from, compute) && is_like(op.to, op.from),
         "dropout's matrices to be alike, in the compute type");
  ensure(std::ssize(op.token_keys) == op.from.rows, "a dropout key for each token");
  ensure(op.rate >= 0 && op.rate < 1, "a dropout rate in [0, 1)");
}

void check(const FoldLogits& op, DType compute) {
  check_slice(op.logits, op.first_id, op.labels, op.state);
  if (!op.weights && !op.mixture) return;
  ensure(is(op.weights, compute, op.logits.rows, op.logits.cols) && is(op.mixture, DType::F32) &&
             op.mixture.rows == op.logits.rows,
         "both a weight for each logit and an f32 mixture for each token");
}

void check(const FinishLogprobs& op, DType compute) {
  const Index tokens = op.state.rows;
  ensure(is(op.state, DType::F32, tokens, SoftmaxState::kColumns) &&
             is(op.logprobs, DType::F32, tokens, 1),
         "a softmax state and a log-probability for each token");
  if (!op.mixture && !op.label_rows) return;
  ensure(is(op.mixture, DType::F32, tokens, op.mixture.cols) &&
             is(op.label_rows, compute, tokens, op.mixture.cols) &&
             std::ssize(op.dlogprobs) == tokens,
         "an f32 mixture, a row of the head and a gradient for each token");
}

void check(const LogitGradient& op, DType compute) {
  check_slice(op.logits, op.first_id, op.labels, op.state);
  ensure(is(op.dlogits, compute, op.logits.rows, op.logits.cols) &&
             std::ssize(op.dlogprobs) == op.logits.rows,
         "a gradient for each token, and one in the compute type for each logit");
}

void check(const SumSquares& op, DType /*compute*/) {
  ensure(is_vector(op.values, op.values.cols) && is_vector(op.sum, 1),
         "a sum of squares to take a vector to one number");
}

void check(const Update& op, DType /*compute*/) {
  ensure(is_vector(op.weights, op.weights.cols) && is_like(op.gradient, op.weights),
         "an update's weights and gradient to be vectors of one size");
  if (!op.first_moment && !op.second_moment) return;
  ensure(is_like(op.first_moment, op.weights) && is_like(op.second_moment, op.weights),
         "AdamW to have both moments, like its weights");
  ensure(op.step >= 1 && op.beta1 >= 0 && op.beta1 < 1 && op.beta2 >= 0 && op.beta2 < 1,
         "AdamW's step to count from 1, and its betas to lie in [0, 1)");
}

}  // namespace graft

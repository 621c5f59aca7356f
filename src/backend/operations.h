#pragma once

// The arguments of the operations that every model needs. backend.h names the other groups.
//
// A matrix is f32, "compute" (the backend's compute type) or "any". It is row-major, with any row
// stride, unless it says "either layout". Vectors are f32 matrices of one row. Spans are host
// memory, read before the call returns. All arithmetic is f32; only a store rounds.

#include <array>
#include <cstdint>
#include <span>

#include "backend/functions.h"
#include "base/random.h"
#include "tensor/matrix.h"

namespace graft {

using Indices = std::span<const std::int32_t>;

struct Term {
  static constexpr Index kW8A8Group = 64;
  /// A group whose values are all smaller than this counts as zeros.
  static constexpr float kMinRounded = 1e-36F;

  Matrix a;  // [m, k], compute, either layout
  Matrix b;  // [k, n], any, either layout; rounded to the compute type as it is read
  /// The tuned CPU path then rounds each kW8A8Group neighbours along k, of both factors, to whole
  /// multiples of a 127th of their largest, and sums their products exactly. Hopper rounds both to
  /// FP8 (e4m3), with a power of two for each of the output's rows and columns that all such terms
  /// share, except in GEMMs too small or ragged to gain. Others ignore it.
  /// `a` and the GEMM's output must be row-major.
  bool low_precision = false;
};

/// out = alpha * (a0 b0 + a1 b1 + ...) + bias. A layer and its LoRA update are one such sum.
struct Gemm {
  static constexpr int kMaxTerms = 8;
  /// From this size on, a GPU may round LoRA's update to the output's type before it adds the rest.
  static constexpr Index kLargeOutput = Index{1} << 20;

  Matrix out;  // [m, n]: compute and row-major, or f32 in either layout
  std::array<Term, kMaxTerms> term_list;
  int term_count = 0;
  float alpha = 1;
  Matrix bias;              // optional, [1, n]; out must be row-major
  bool accumulate = false;  // add to out

  Gemm& add(const Matrix& a, const Matrix& b, bool low_precision = false) {
    term_list.at(term_count++) = {a, b, low_precision};
    return *this;
  }
  std::span<const Term> terms() const { return std::span(term_list).first(term_count); }
  bool has_bytes() const {
    for (const Term& term : terms()) {
      if (term.low_precision) return true;
    }
    return false;
  }
};

/// GEMMs that do not depend on one another, and so can share the threads.
struct Matmul {
  std::span<const Gemm> gemms;
};

/// y += scale * x a' b', for a few rows.
struct LowRankUpdate {
  static constexpr Index kMaxRows = 4;
  /// This many values after each row of `b` must be there to be read, whatever they are.
  static constexpr Index kReadableBeyond = 16;

  Matrix x;  // [rows, in], compute
  Matrix a;  // [rank, in], compute or bf16
  Matrix b;  // [out, rank], as a
  float scale = 1;
  Matrix y;  // [rows, out], f32 or compute
};

/// Many adapters' updates in one step of decoding. No two write the same values.
struct LowRankUpdates {
  std::span<const LowRankUpdate> updates;
};

/// to[to_rows[i]] = scale * from[from_rows[i]], where an empty list means i. It converts types,
/// looks up embeddings and, with `accumulate`, sums their gradients in the order of i.
struct Copy {
  Matrix from;  // any, either layout
  Matrix to;    // f32 or bf16, either layout
  Indices from_rows;
  Indices to_rows;  // distinct, unless accumulating
  bool accumulate = false;
  float scale = 1;
  Matrix row_scales;  // optional, [count, 1], f32: a further factor for each i; the stride may be 0

  constexpr Index count() const {
    if (!from_rows.empty()) return std::ssize(from_rows);
    return to_rows.empty() ? to.rows : std::ssize(to_rows);
  }
};

struct Fill {
  Matrix to;  // f32
  float value = 0;
};

/// sums += the sum of the rows: a bias's gradient.
struct ColumnSums {
  Matrix from;  // compute
  Matrix sums;  // [1, cols]
};

/// Normalises each group of columns: a whole row, one head, or one of several residual streams.
struct Norm {
  Matrix x;  // [tokens, groups * width], f32 or compute
  Matrix weight;
  Matrix bias;  // optional
  float epsilon = 0;
  bool centered = false;  // LayerNorm, rather than RMSNorm
  Matrix y;               // f32 or compute
  // Optional together. With them the backward pass has no need of x.
  Matrix normalized;         // compute: y before weight and bias
  Matrix inverse_deviation;  // [tokens, groups], f32
  float offset = 0;          // added to each weight
  bool accumulate = false;   // add to y
  Index group = 0;           // if not 0, the groups' width, and the weight is as wide as the row

  constexpr Index width() const { return group > 0 ? group : weight.cols; }
};

struct NormBackward {
  Matrix dy;  // f32 or compute
  Matrix normalized;
  Matrix inverse_deviation;
  Matrix weight;
  bool centered = false;
  Matrix dx;                // optional, f32 or compute
  bool accumulate = false;  // add to dx
  Matrix dweight;           // optional, added to
  Matrix dbias;             // optional, added to
  float offset = 0;
  Index group = 0;

  constexpr Index width() const { return group > 0 ? group : weight.cols; }
};

/// table[t] = the cosines, then the sines, of the f32 products positions[t] * frequencies.
struct RopeTable {
  Indices positions;
  std::span<const float> frequencies;
  Matrix table;  // [tokens, 2 * frequencies], f32
};

/// In place, rotates columns i and i + table.cols / 2 of each head by the table's angle i. Columns
/// from table.cols on stay. `inverse` rotates back, which is also the gradient.
struct Rope {
  Matrix x;  // [tokens, heads * head_size], compute
  Matrix table;
  Index head_size = 0;
  bool inverse = false;
  bool interleaved = false;  // angle i rotates columns 2 i and 2 i + 1 instead
  float magnitude = 1;       // multiplies the columns that rotate, in either direction
  Index first_col = 0;       // this many columns of each head come before those that rotate
};

/// Tokens in one page of a KV cache.
inline constexpr Index kPageTokens = 64;

/// Consecutive rows of a batch that belong to one sequence.
struct Span {
  Index begin = 0;
  Index length = 0;
  /// The position of the first of these rows.
  Index past = 0;
  /// With a KV cache, position p is in row pages[p / kPageTokens] * kPageTokens + p % kPageTokens.
  /// Without one this is empty, and the spans' keys follow one another, each with its past.
  Indices pages;
  /// With a cache, the sequence's row in each recurrent state. It counts as zero if `past` is 0.
  Index state_row = 0;
  /// Without a KV cache, the sum of the pasts of the spans before it.
  Index earlier_pasts = 0;

  /// Without a KV cache.
  constexpr Index first_key_row() const { return begin + earlier_pasts; }
  constexpr Index key_count() const { return past + length; }

  constexpr Index key_row(Index position) const {
    if (pages.empty()) return first_key_row() + position;
    return pages[position / kPageTokens] * kPageTokens + position % kPageTokens;
  }
};

/// The keys that each query may see, beside the other rules. Key position p is in group
/// g = p / `group`, which is open if bit g % 32 of word g / 32 is set.
struct KeySelection {
  /// [tokens, words] in the backend's memory. Null for all keys.
  const std::uint32_t* bits = nullptr;
  Index words = 0;
  Index group = 1;
};

/// A soft cap takes x to cap * tanh(x / cap), and 0 means none. This is its slope where it gave
/// `capped`.
inline double soft_cap_slope(double capped, double cap) {
  return cap == 0 ? 1 : 1 - (capped / cap) * (capped / cap);
}

/// Causal attention within each span. The spans tile the rows of q, in order.
struct Attention {
  Matrix q;  // [tokens, heads * head_size], compute
  Matrix k;  // [keys or cache rows, num_kv_heads * head_size], compute or, in a cache, bf16
  Matrix v;  // [as k, num_kv_heads * value_size]. Head h reads KV head h / (heads / num_kv_heads)
  std::span<const Span> spans;
  Index head_size = 0;
  float scale = 1;     // positive
  Index window = 0;    // a token sees this many, itself included; 0 for all
  Matrix out;          // [tokens, heads * value_size], compute
  Matrix lse;          // optional, [tokens, heads], f32: log of the sum of exp(score)
  float soft_cap = 0;  // on each score, scale * q.k
  Index chunk = 0;     // if not 0, a token sees only those whose position / chunk is its own
  Matrix sinks;        // optional, [1, heads]: one more score in each softmax, of no value
  KeySelection selection;
  /// Optional, as out: what rounding took from it. The backward pass subtracts dout . out from each
  /// dout . v, and where the values share an offset little but that rounding would be left.
  Matrix remainder;

  constexpr Index heads() const { return q.cols / head_size; }
  constexpr Index num_kv_heads() const { return k.cols / head_size; }
  constexpr Index value_size() const { return v.cols / num_kv_heads(); }
};

struct AttentionBackward {
  Attention forward;  // as it ran, with lse and without a KV cache
  Matrix dout;
  Matrix dq;  // all three compute, and overwritten
  Matrix dk;
  Matrix dv;
  Matrix dsinks;  // optional, added to
};

/// y = f(x), times `up` if given. All f32 or all compute, and y may be x.
struct Activation {
  Nonlinearity function = Nonlinearity::Silu;
  Matrix x;
  Matrix up;
  Matrix y;
  float soft_cap = 0;  // for SoftCap alone
};

/// All compute. Not for SoftCap, whose slope is taken by the operations that read capped values.
struct ActivationBackward {
  Nonlinearity function = Nonlinearity::Silu;
  Matrix x;
  Matrix up;  // optional, with dup
  Matrix dy;
  Matrix dx;
  Matrix dup;
};

/// to = from / (1 - rate) where kept, else 0. Its own gradient.
struct Dropout {
  Matrix from;  // compute
  Matrix to;    // compute
  std::span<const std::uint64_t> token_keys;
  std::uint64_t module_key = 0;
  float rate = 0;
  bool accumulate = false;
  Index first_col = 0;  // the module's number for column 0

  /// The mask is a function of the token, the module and the column alone.
  constexpr std::uint64_t row_key(Index row) const {
    return derive_key(token_keys[row], module_key);
  }
  constexpr bool keeps(std::uint64_t key, Index col) const {
    const std::uint64_t bits = scramble(key + (first_col + col) * kGoldenGamma);
    return static_cast<float>(bits >> 40) * 0x1p-24F >= rate;
  }
};

/// The columns of a running softmax over the vocabulary, [tokens, kColumns] in f32. The label is
/// kept out of the sum so that 1 - p(label) has no cancellation when the model is sure.
struct SoftmaxState {
  static constexpr Index kMax = 0;         // the largest logit so far, the label's included
  static constexpr Index kOthers = 1;      // the sum of exp(logit - max), without the label
  static constexpr Index kLabelLogit = 2;  // set by the slice that holds the label
  static constexpr Index kColumns = 3;
};

/// Takes one slice of the vocabulary into the running softmax. The slice at 0 starts it.
struct FoldLogits {
  Matrix logits;  // [tokens, slice], f32
  Index first_id = 0;
  Indices labels;
  Matrix state;
  // Optional together. The caller then adds weights * (the head's slice) to the mixture.
  Matrix weights;  // [tokens, slice], compute: exp(logit - new max), and 0 at the label
  Matrix mixture;  // [tokens, hidden], f32: times exp(old max - new max); zeroed by the first slice
  float soft_cap = 0;  // that the logits went through; each weight is multiplied by its slope
};

/// Ends the running softmax. With total = others + exp(label logit - max):
struct FinishLogprobs {
  Matrix state;
  Matrix logprobs;  // [tokens, 1], f32: label logit - max - log(total)
  // Optional together: mixture = dlogprobs * (others * label_rows - mixture) / total, which is the
  // gradient at the head's input.
  Matrix mixture;
  Matrix label_rows;  // [tokens, hidden], compute: the head's row for each label
  std::span<const float> dlogprobs;
  float soft_cap = 0;  // as in FoldLogits; each label's row is multiplied by its slope
};

/// dlogits = dlogprobs * (one-hot label - softmax) on one slice, from the finished state.
struct LogitGradient {
  Matrix logits;  // f32
  Index first_id = 0;
  Indices labels;
  Matrix state;
  std::span<const float> dlogprobs;
  Matrix dlogits;      // compute
  float soft_cap = 0;  // that the logits went through; dlogits is the gradient before it
};

struct SumSquares {
  Matrix values;  // [1, n], f32
  Matrix sum;     // [1, 1], f32
};

/// One step of PyTorch's AdamW or, without moments, its SGD. Leaves the gradient zero.
struct Update {
  Matrix weights;  // all [1, n], f32
  Matrix gradient;
  Matrix first_moment;
  Matrix second_moment;
  float gradient_scale = 1;  // clipping
  double learning_rate = 0;
  double weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  Index step = 1;
};

}  // namespace graft

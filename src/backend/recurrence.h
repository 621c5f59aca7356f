#pragma once

// The operations that carry a state from token to token. The terms are those of operations.h.
// Their spans tile the rows, in order. Each starts from nothing, unless a cache holds its past.

#include <memory>

#include "backend/backend.h"

namespace graft {

/// Within each span and channel, y[t] = f(the sum over j of weight[j] * x[t - lag(j)]).
struct Convolution {
  static constexpr Index kMaxTaps = 64;

  static constexpr auto kGroup = &Backend::recurrence;

  Matrix x;       // [tokens, channels], compute
  Matrix weight;  // [channels, taps], f32
  std::span<const Span> spans;
  Index dilation = 1;
  Nonlinearity function = Nonlinearity::Silu;  // not SoftCap
  Matrix y;                                    // as x, and not x itself
  /// Optional, [sequences, history() * channels], f32: each sequence's last inputs, the oldest
  /// first. Read, and then brought up to date.
  Matrix past_inputs;

  constexpr Index taps() const { return weight.cols; }
  constexpr Index lag(Index tap) const { return (taps() - 1 - tap) * dilation; }
  constexpr Index history() const { return lag(0); }

  /// [history(), channels].
  constexpr Matrix past_of(const Span& span) const {
    return Matrix::dense(past_inputs.at(span.state_row), DType::F32, history(), x.cols);
  }
};

struct ConvolutionBackward {
  static constexpr auto kGroup = &Backend::recurrence;

  Convolution forward;  // as it ran, without a cache; y is not read
  Matrix dy;
  Matrix dx;       // optional, compute
  Matrix dweight;  // optional, added to
};

/// The gated delta rule. Each value head has a memory S, [key_size, value_size], and each token
/// does
///
///     S *= exp(-exp(decay_log) * softplus(decay + decay_bias))
///     S += sigmoid(strength) * k' (v - k S)
///     out = q S / sqrt(key_size)
///
/// where q and k are first divided by the root of their squares' sum plus kEpsilon.
struct DeltaRule {
  static constexpr auto kGroup = &Backend::recurrence;
  static constexpr float kEpsilon = 1e-6F;
  static constexpr Index kSnapshotTokens = 128;

  Matrix q;           // [tokens, num_k_heads * key_size], compute
  Matrix k;           // as q
  Matrix v;           // [tokens, heads * value_size], compute
  Matrix strength;    // [tokens, heads], compute
  Matrix decay;       // as strength
  Matrix decay_log;   // [1, heads]
  Matrix decay_bias;  // [1, heads]
  std::span<const Span> spans;
  Index key_size = 0;
  bool tiled_heads = false;  // see key_head
  Matrix out;                // as v
  /// Optional, [sequences, heads * key_size * value_size], f32: each sequence's S. Read, and then
  /// brought up to date.
  Matrix memory;
  /// Optional, and not with `memory`: [snapshot_count(tokens), as memory], f32. For the backward
  /// pass, S after every kSnapshotTokens tokens of a span that goes on. Some rows may stay unset.
  Matrix snapshots;

  constexpr Index heads() const { return strength.cols; }
  constexpr Index num_k_heads() const { return q.cols / key_size; }
  constexpr Index value_size() const { return v.cols / heads(); }
  constexpr Index key_head(Index head) const {
    return tiled_heads ? head % num_k_heads() : head / (heads() / num_k_heads());
  }

  /// Snapshots lie at least kSnapshotTokens rows apart, so one long span needs the most.
  static Index snapshot_count(Index tokens) { return (tokens - 1) / kSnapshotTokens; }
  constexpr Matrix snapshot_before(Index row, Index head) const {
    return head_of(snapshots, row / kSnapshotTokens - 1, head);
  }
  constexpr Matrix memory_of(const Span& span, Index head) const {
    return head_of(memory, span.state_row, head);
  }
  constexpr Matrix head_of(const Matrix& states, Index row, Index head) const {
    return Matrix::dense(states.at(row, head * key_size * value_size()), DType::F32, key_size,
                         value_size());
  }
};

struct DeltaRuleBackward {
  static constexpr auto kGroup = &Backend::recurrence;

  DeltaRule forward;  // as it ran, with snapshots; out is not read
  Matrix dout;
  Matrix dq;  // these five compute, and overwritten
  Matrix dk;
  Matrix dv;
  Matrix dstrength;
  Matrix ddecay;
  Matrix ddecay_log;   // optional, added to
  Matrix ddecay_bias;  // optional, added to
};

void check(const Convolution& op, DType compute);
void check(const ConvolutionBackward& op, DType compute);
void check(const DeltaRule& op, DType compute);
void check(const DeltaRuleBackward& op, DType compute);

class RecurrentOperations {
 public:
  virtual ~RecurrentOperations() = default;

  virtual void run(const Convolution& op) = 0;
  virtual void run(const ConvolutionBackward& op) = 0;
  virtual void run(const DeltaRule& op) = 0;
  virtual void run(const DeltaRuleBackward& op) = 0;
};

}  // namespace graft

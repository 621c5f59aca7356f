#pragma once

// The differentiable operations. Each runs at once and, if the pass is recording and anything
// before it trains, puts its backward step on the tape. Modules must outlive the pass.

#include <array>
#include <initializer_list>

#include "ops/module.h"
#include "ops/pass.h"

namespace graft {

/// Sets the stream to the embedding of `ids`, or adds that to it.
void embed(Pass& pass, const Module& table, Indices ids, Stream& stream, bool add);

struct NormSettings {
  float epsilon = 0;
  bool centered = false;
};

Value norm(Pass& pass, const Stream& stream, const Module& module, const NormSettings& settings);
/// Normalises each group of columns that is as wide as the module.
Value norm(Pass& pass, const Value& x, const Module& module, const NormSettings& settings);

/// The rows of the stream that the batch asks about.
Value select_outputs(Pass& pass, const Stream& stream);

inline constexpr std::size_t kMaxLinears = 3;

/// Several linear layers of one input, each with its LoRA update. Their input's gradient is then
/// one sum. Gives a value for each module.
std::array<Value, kMaxLinears> linear(Pass& pass, const Value& x,
                                      std::initializer_list<const Module*> modules);

/// Adds a linear layer's output to the stream.
void add_linear(Pass& pass, const Value& x, const Module& module, Stream& stream);

/// A view of some columns. Every column of `x` must be in one such view that is read.
Value columns(Pass& pass, const Value& x, Index first, Index count);

/// f(x), times `up` if that has data.
Value activate(Pass& pass, Nonlinearity function, const Value& x, const Value& up);

/// The cosines and sines for the batch's positions.
Matrix rope_table(Pass& pass, std::span<const float> frequencies);
/// Turns `x` in place.
void rope(Pass& pass, const Value& x, const Matrix& table, Index head_size);

struct AttentionSettings {
  Index head_size = 0;
  float scale = 1;
  Index window = 0;
  /// If given, `k` and `v` are stored in it first, and attention reads it.
  const KeyValueCache* cache = nullptr;
};

Value attend(Pass& pass, const Value& q, const Value& k, const Value& v,
             const AttentionSettings& settings);

/// Writes each label's log-probability to `logprobs`, [outputs, 1] in f32. The loss whose gradient
/// is taken is their sum times -`loss_scale`. The logits exist a slice of the vocabulary at a time.
void head_loss(Pass& pass, const Value& x, const Module& head, float loss_scale,
               const Matrix& logprobs);

/// All logits, in f32, for sampling. It has no backward step.
void head_logits(Pass& pass, const Value& x, const Module& head, const Matrix& logits);

}  // namespace graft

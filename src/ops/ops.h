#pragma once

// The differentiable operations. Each runs at once and, if the pass is recording and anything
// before it trains, puts its backward step on the tape. Modules must outlive the pass.

#include <array>
#include <initializer_list>

#include "ops/module.h"
#include "ops/pass.h"

namespace graft {

/// Sets the residual stream to `scale` times the embedding of `ids`, or adds that to it.
void embed(Pass& pass, const Module& table, Indices ids, float scale, Residual& residual, bool add);
/// Sets the residual stream from the batch's tokens, in a table that a tensor group splits by ids.
void embed_tokens(Pass& pass, const Module& table, float scale, Residual& residual);

struct NormSettings {
  float epsilon = 0;
  bool centered = false;
  float offset = 0;
  /// If not 0, the module is as wide as the input, and normalises groups of this many columns.
  Index group = 0;
};

Value norm(Pass& pass, const Residual& residual, const Module& module,
           const NormSettings& settings);
/// Normalises each group of columns that is as wide as the module.
Value norm(Pass& pass, const Value& x, const Module& module, const NormSettings& settings);
/// The same without a weight, for groups of `width` columns.
Value weightless_norm(Pass& pass, const Value& x, Index width, float epsilon);
/// Adds the normalised `x` to the residual stream.
void add_norm(Pass& pass, const Value& x, const Module& module, const NormSettings& settings,
              Residual& residual);

/// A residual stream that is not yet set, in memory that lasts as long as the caller's. Its
/// gradient is zero.
Residual make_residual(Pass& pass, DType type, Index width);
/// Sets the residual stream to `x`, as its one reader.
void write_residual(Pass& pass, const Value& x, Residual& residual);
/// Some columns of the residual stream, in the compute type. A view if the residual stream has that
/// type, and then the residual stream must not change until the backward pass is over; else a copy.
Value view_residual(Pass& pass, const Residual& residual, Index first, Index count);
/// The whole residual stream as it is now, in the compute type.
Value copy_residual(Pass& pass, const Residual& residual);
/// Multiplies it in place, also by the one f32 value of `stored_factor` if that is given.
void scale_residual(Pass& pass, const Residual& residual, float factor,
                    const Matrix& stored_factor = {});

/// The rows of the residual stream that the batch asks about.
Value select_outputs(Pass& pass, const Residual& residual);

inline constexpr std::size_t kMaxLinears = 4;

/// Several linear layers of one input, each with its LoRA update. Their input's gradient is then
/// one sum. Gives a value for each module.
std::array<Value, kMaxLinears> linear(Pass& pass, const Value& x,
                                      std::initializer_list<const Module*> modules);

/// One linear layer whose output is not rounded to the compute type.
Value linear_f32(Pass& pass, const Value& x, const Module& module);

/// Adds a linear layer's output to the residual stream.
void add_linear(Pass& pass, const Value& x, const Module& module, Residual& residual);

/// A view of some columns. Every column of `x` must be in one such view that is read.
Value columns(Pass& pass, const Value& x, Index first, Index count);

/// The same for rows.
Value rows_of(Pass& pass, const Value& x, Range rows);

/// `x` again, for a second reader. Call it before either of them runs.
Value second_view(Pass& pass, const Value& x);

/// Their sum, in the compute type.
Value add(Pass& pass, const Value& left, const Value& right);

/// f(x), times `up` if that has data.
Value activate(Pass& pass, Nonlinearity function, const Value& x, const Value& up);

/// The head's logits go through `soft_cap`, unless that is 0.
struct Head {
  const Module& module;
  float soft_cap = 0;
};

/// Writes each label's log-probability to `logprobs`, [outputs, 1] in f32. The backward pass starts
/// from `Pass::dlogprobs`. The logits exist a slice of the vocabulary at a time. In a tensor group
/// the head has a shard of the vocabulary, and `x` gets a partial sum of its gradient.
void head_logprobs(Pass& pass, const Value& x, const Head& head, const Matrix& logprobs);

/// All logits, in f32, for sampling. It has no backward step.
void head_logits(Pass& pass, const Value& x, const Head& head, const Matrix& logits);

}  // namespace graft

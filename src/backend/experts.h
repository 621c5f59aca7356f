#pragma once

// Routing tokens to experts, running them, and combining what they give. The terms are those of
// operations.h.
//
// A token has a slot for each expert that it chose, in ascending order of the experts. Dispatch
// sorts all slots by expert, into "rows". None is ever dropped.

#include "backend/backend.h"
#include "graft/moe.h"

namespace graft {

/// Lies in the backend's memory, unlike other spans.
using Integers = std::span<std::int32_t>;

struct Route {
  static constexpr auto kGroup = &Backend::experts;

  RoutingRule rule;
  Matrix logits;          // [tokens, experts], f32
  Matrix selection_bias;  // optional, [1, experts]: added to the scores for the choice alone
  Matrix expert_scales;   // optional, [1, experts]: a last factor on the weights
  Integers choices;       // each slot's expert
  Matrix weights;         // [tokens, chosen], f32

  /// Scores can round to a tie where logits differ, so logits decide wherever they can.
  constexpr bool ranks_by_logit() const {
    const bool sums =
        rule.chosen_groups < rule.groups && rule.group_score == RoutingRule::GroupScore::TopTwoSum;
    return !selection_bias && !sums;
  }
};

/// Keeps a sum of sigmoids that have all vanished from being a divisor.
inline constexpr double kRoutingSumPadding = 1e-20;

struct RouteBackward {
  static constexpr auto kGroup = &Backend::experts;

  Route forward;
  Matrix dweights;        // f32
  Matrix dlogits;         // f32, overwritten
  Matrix dexpert_scales;  // optional, added to
};

/// For the load-balancing loss, adds up over each span how often an expert is among the `chosen`
/// largest logits, and its probability under their softmax.
struct TallyBalance {
  static constexpr auto kGroup = &Backend::experts;

  Matrix logits;
  Index chosen = 0;
  std::span<const Span> spans;
  Matrix counts;  // both [spans, experts], f32
  Matrix probabilities;
};

/// Adds the gradient of scale / (the span's length) * dot(counts, softmax(logits)), for each token.
struct BalanceGradient {
  static constexpr auto kGroup = &Backend::experts;

  Matrix logits;
  std::span<const Span> spans;
  Matrix counts;
  float scale = 1;
  Matrix dlogits;  // f32
};

/// The slots, by expert and then by token.
struct ExpertRows {
  Integers starts;  // each expert's first row, and then the end of the last
  Integers tokens;  // each row's token
  Matrix weights;   // [rows, 1], f32
  Integers places;  // each slot's row

  Index experts() const { return std::ssize(starts) - 1; }
};

struct Dispatch {
  static constexpr auto kGroup = &Backend::experts;

  Integers choices;
  Matrix weights;
  ExpertRows rows;
};

/// The same linear layer of every expert.
struct ExpertLayer {
  /// One or two for each expert, each [its part of the outputs, in], any, either layout.
  std::span<const Parameter> parts;
  Parameter bias;  // optional, [experts, out]
  /// Optional together: LoRA's [experts * rank, in] and [experts * out, rank]. Each expert's A may
  /// be padded with further rows.
  Parameter a;
  Parameter b;
  float scale = 1;
  /// With LoRA and a backward pass: [rows, rank], compute. It keeps scale * x a'.
  Matrix u;
  /// As in Term, for the GEMMs with `parts`.
  bool low_precision = false;

  Index inputs() const { return parts.front().value.cols; }
  Index outputs(Index experts) const {
    return std::ssize(parts) / experts * parts.front().value.rows;
  }
  Index rank() const { return b.value.cols; }
  bool trains() const { return parts.front().trains() || bias.trains() || a.trains(); }
  /// Whether its gradients need its input.
  bool reads_input() const { return parts.front().trains() || a.trains(); }
};

/// out[row] = down(gate(gate_up(x[its token]))), with the layers of the row's expert. Each of the
/// three results is rounded to the compute type.
struct Experts {
  static constexpr auto kGroup = &Backend::experts;

  Matrix x;  // [tokens, hidden], compute
  ExpertRows rows;
  ExpertLayer gate_up;
  ExpertLayer down;
  ExpertGate gate;
  bool weights_input = false;  // x is first multiplied by the row's weight
  Matrix wide;                 // for a backward pass, [rows, 2 * width], compute: gate_up's output
  Matrix out;                  // [rows, hidden], compute
};

/// Adds to the gradient of each parameter that has one. The gradient of out[row] is dy[its token],
/// times the row's weight unless that went on the input.
struct ExpertsBackward {
  static constexpr auto kGroup = &Backend::experts;

  Experts forward;  // `out` is not read
  Matrix dy;        // [tokens, hidden], f32 or compute
  Matrix drows;     // optional, [rows, hidden], compute: the gradient of what gate_up read
};

/// out[token] = the sum of weight * rows[place] over its slots, in their order, in f32.
struct Combine {
  static constexpr auto kGroup = &Backend::experts;

  Matrix rows;      // [tokens * chosen, hidden], compute
  Integers places;  // empty if row and slot are the same
  Matrix weights;   // optional, [tokens, chosen], f32
  Matrix out;       // f32 or compute
  bool accumulate = false;

  constexpr Index chosen() const { return rows.rows / out.rows; }
};

/// dweights[token, slot] = dot(dy[token], rows[place]), in the strategy's order.
struct CombineGradient {
  static constexpr auto kGroup = &Backend::experts;
  static constexpr Index kPlaneLanes = 32;

  MoeCombineGradientStrategy strategy = MoeCombineGradientStrategy::Serial;
  Matrix dy;  // f32 or compute
  Matrix rows;
  Integers places;
  Matrix dweights;
};

/// The row of a slot, which is counted over all tokens.
constexpr Index place_of(Integers places, Index slot) {
  return places.empty() ? slot : places[slot];
}

class ExpertOperations {
 public:
  virtual ~ExpertOperations() = default;

  virtual void run(const Route& op) = 0;
  virtual void run(const RouteBackward& op) = 0;
  virtual void run(const TallyBalance& op) = 0;
  virtual void run(const BalanceGradient& op) = 0;
  virtual void run(const Dispatch& op) = 0;
  virtual void run(const Experts& op) = 0;
  virtual void run(const ExpertsBackward& op) = 0;
  virtual void run(const Combine& op) = 0;
  virtual void run(const CombineGradient& op) = 0;
};

void check(const Route& op, DType compute);
void check(const RouteBackward& op, DType compute);
void check(const TallyBalance& op, DType compute);
void check(const BalanceGradient& op, DType compute);
void check(const Dispatch& op, DType compute);
void check(const Experts& op, DType compute);
void check(const ExpertsBackward& op, DType compute);
void check(const Combine& op, DType compute);
void check(const CombineGradient& op, DType compute);

}  // namespace graft

#include "backend/experts.h"

#include "backend/shapes.h"
#include "platform/error.h"

namespace graft {
namespace {

using namespace shapes;

void check_rule(const RoutingRule& rule) {
  ensure(divides(rule.groups, rule.experts) && rule.chosen_groups > 0 &&
             rule.chosen_groups <= rule.groups,
         "experts to lie in equal groups, of which some are open");
  const Index group_size = rule.experts / rule.groups;
  ensure(rule.chosen > 0 && rule.chosen <= rule.chosen_groups * group_size,
         "the open groups to hold the experts that a token takes");
  ensure(rule.chosen_groups == rule.groups || group_size > 1 ||
             rule.group_score == RoutingRule::GroupScore::Maximum,
         "a group to have a top two");
}

void check_tally(const Matrix& logits, std::span<const Span> spans, const Matrix& counts) {
  ensure(is(logits, DType::F32) && is(counts, DType::F32, std::ssize(spans), logits.cols),
         "f32 logits, and a count for each span and expert");
  Index end = 0;
  for (const Span& span : spans) {
    ensure(span.begin == end && span.length >= 0, "spans to tile the logits");
    end += span.length;
  }
  ensure(end == logits.rows, "spans to tile the logits");
}

void check_rows(const ExpertRows& rows) {
  ensure(rows.experts() > 0 && rows.places.size() == rows.tokens.size() &&
             is(rows.weights, DType::F32, std::ssize(rows.tokens), 1),
         "a token, a weight and a place for each row");
}

void check_parameter(const Parameter& parameter, Index rows, Index cols) {
  const auto& [value, gradient] = parameter;
  ensure(has_either_layout(value) && value.rows == rows && value.cols == cols,
         "the experts' parameters to fit their layers");
  ensure(!gradient || (gradient.type == DType::F32 && has_either_layout(gradient) &&
                       same_shape(gradient, value)),
         "a gradient to be f32, in its parameter's shape");
}

void check_layer(const ExpertLayer& layer, const Experts& op, Index in, Index out) {
  const Index experts = op.rows.experts();
  const Index each = std::ssize(layer.parts) / experts;
  ensure((each == 1 || each == 2) && each * experts == std::ssize(layer.parts) && out % each == 0,
         "each expert's layer to be one part, or two halves");
  for (const Parameter& part : layer.parts) {
    check_parameter(part, out / each, in);
    ensure(part.trains() == layer.parts.front().trains(), "all experts to train, or none");
  }
  if (layer.bias.value) {
    ensure(is(layer.bias.value, DType::F32), "the experts' biases to be rows of f32");
    check_parameter(layer.bias, experts, out);
  }
  if (!layer.a.value) return;
  const Index padded_rank = layer.a.value.rows / experts;
  ensure(padded_rank >= layer.rank(), "each expert's A to have a row for each of its B's columns");
  check_parameter(layer.a, experts * padded_rank, in);
  check_parameter(layer.b, experts * out, layer.rank());
  ensure(layer.a.trains() == layer.b.trains(), "LoRA's factors to train together");
  ensure(!op.wide || is(layer.u, op.x.type, op.wide.rows, layer.rank()),
         "LoRA's inner values to be kept with the wide ones");
}

void check_slots(const Matrix& rows, Integers places, const Matrix& tokens, DType compute) {
  ensure(has_rows(tokens) && holds_f32_or(tokens, compute) && is(rows, compute) &&
             rows.cols == tokens.cols && divides(tokens.rows, rows.rows),
         "as many rows for each token, and all of one width");
  ensure(places.empty() || std::ssize(places) == rows.rows, "a place for each slot");
}

}  // namespace

void check(const Route& op, DType /*compute*/) {
  check_rule(op.rule);
  ensure(is(op.logits, DType::F32, op.logits.rows, op.rule.experts), "a logit for each expert");
  for (const Matrix& vector : {op.selection_bias, op.expert_scales}) {
    ensure(!vector || is_vector(vector, op.rule.experts), "a number for each expert, or none");
  }
  ensure(is(op.weights, DType::F32, op.logits.rows, op.rule.chosen) &&
             std::ssize(op.choices) == op.weights.size(),
         "a choice and a weight for each slot");
}

void check(const RouteBackward& op, DType compute) {
  check(op.forward, compute);
  ensure(is_like(op.dweights, op.forward.weights) && is_like(op.dlogits, op.forward.logits),
         "routing's gradients to be like its values");
  ensure(!op.dexpert_scales || is_like(op.dexpert_scales, op.forward.expert_scales),
         "a gradient for each expert's scale");
}

void check(const TallyBalance& op, DType /*compute*/) {
  check_tally(op.logits, op.spans, op.counts);
  ensure(is_like(op.probabilities, op.counts) && op.chosen > 0 && op.chosen <= op.logits.cols,
         "a sum for each count, and some of the experts to be chosen");
}

void check(const BalanceGradient& op, DType /*compute*/) {
  check_tally(op.logits, op.spans, op.counts);
  ensure(is_like(op.dlogits, op.logits), "a gradient for each logit");
}

void check(const Dispatch& op, DType /*compute*/) {
  check_rows(op.rows);
  ensure(is(op.weights, DType::F32) && op.weights.size() == std::ssize(op.choices) &&
             op.choices.size() == op.rows.tokens.size(),
         "a weight and a row for each choice");
}

void check(const Experts& op, DType compute) {
  check_rows(op.rows);
  const Index rows = std::ssize(op.rows.tokens);
  ensure(is(op.x, compute) && is(op.out, compute, rows, op.x.cols),
         "experts to read and write rows of one width, in the compute type");
  ensure(!op.gate_up.parts.empty() && !op.down.parts.empty(), "experts to have two layers");
  const Index width = op.down.inputs();
  check_layer(op.gate_up, op, op.x.cols, 2 * width);
  check_layer(op.down, op, width, op.x.cols);
  ensure(!op.wide || is(op.wide, compute, rows, 2 * width), "wide values for each row");
  ensure(op.gate.limit > 0 || (op.gate.limit == 0 && !op.gate.interleaved),
         "only a clamped gate to be interleaved");
  ensure(op.gate.function != Nonlinearity::SoftCap, "a gate whose function has a gradient");
}

void check(const ExpertsBackward& op, DType compute) {
  check(op.forward, compute);
  ensure(static_cast<bool>(op.forward.wide), "the experts' wide values to have been kept");
  ensure(has_rows(op.dy) && holds_f32_or(op.dy, compute) && same_shape(op.dy, op.forward.x),
         "a gradient for each token's output");
  ensure(!op.drows || is_like(op.drows, op.forward.out), "a gradient for each row's input");
}

void check(const Combine& op, DType compute) {
  check_slots(op.rows, op.places, op.out, compute);
  ensure(!op.weights || is(op.weights, DType::F32, op.out.rows, op.chosen()),
         "a weight for each slot, or none");
}

void check(const CombineGradient& op, DType compute) {
  check_slots(op.rows, op.places, op.dy, compute);
  ensure(is(op.dweights, DType::F32, op.dy.rows, op.rows.rows / op.dy.rows),
         "a gradient for each slot");
}

}  // namespace graft

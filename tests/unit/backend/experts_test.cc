#include <cmath>

#include "backend/expert_cases.h"
#include "backend/finite_differences.h"

namespace graft::testing {
namespace {

constexpr DType kF32 = DType::F32;

struct Shape {
  const char* name;
  Index tokens = 9;
  RoutingRule rule = {4, 2};
  Index hidden = 21;
  Index width = 13;
  Index gate_up_parts = 1;
  Index rank = 0;
  bool full = false;
  bool column_major = false;
  bool weights_input = false;
  ExpertGate gate;
  /// Every token takes the last experts.
  bool crowded = false;
  /// As models lay them out, which a GPU's fastest kernels need.
  bool dense = false;
};

constexpr ExpertGate kClamped{.interleaved = true, .limit = 0.5F, .sharpness = 1.702F};

class Case {
 public:
  Case(DType compute, const Shape& shape) : trial(compute), shape_(shape) {
    const Route route = make_route(trial, shape.rule, shape.tokens);
    for (Index e = 0; shape.crowded && e < shape.rule.experts; ++e) {
      trial.run(Fill{route.logits.col_range(e, 1), static_cast<float>(e)});
    }
    const Dispatch dispatch = make_dispatch(trial, route);
    trial.run(route);
    trial.run(dispatch);
    const Index rows = std::ssize(route.choices);
    back = {
        {.x = trial.random(compute, shape.tokens, shape.hidden),
         .rows = dispatch.rows,
         .gate_up = layer(compute, gate_up_, shape.gate_up_parts, shape.hidden, 2 * shape.width),
         .down = layer(compute, down_, 1, shape.width, shape.hidden),
         .gate = shape.gate,
         .weights_input = shape.weights_input,
         .wide = blank(compute, rows, 2 * shape.width),
         .out = blank(compute, rows, shape.hidden)},
        trial.random(kF32, shape.tokens, shape.hidden),
        blank(compute, rows, shape.hidden)};
  }

  Trial trial;
  ExpertsBackward back;
  std::vector<Parameter> trained;

 private:
  Matrix blank(DType type, Index rows, Index cols) {
    return trial.blank(type, rows, cols, {.gap = shape_.dense ? 8 : 3});
  }

  // Scaled so that each layer's outputs are about as large as its inputs.
  Parameter parameter(DType type, Index rows, Index cols, bool trains, Storage storage = {}) {
    Parameter result{trial.blank(type, rows, cols, storage)};
    trial.randomize(result.value, -1.5 / std::sqrt(cols), 1.5 / std::sqrt(cols));
    if (!trains) return result;
    result.gradient = trial.random(kF32, rows, cols, storage);
    return trained.emplace_back(result);
  }

  ExpertLayer layer(DType compute, std::vector<Parameter>& parts, Index each, Index in, Index out) {
    const Index experts = shape_.rule.experts;
    for (Index i = 0; i < experts * each; ++i) {
      parts.push_back(parameter(shape_.full ? kF32 : DType::BF16, out / each, in, shape_.full,
                                {shape_.column_major, shape_.dense ? 0 : 3}));
    }
    ExpertLayer result{.parts = parts, .scale = 0.75F};
    if (shape_.full) result.bias = parameter(kF32, experts, out, true);
    if (shape_.rank == 0) return result;
    result.a = parameter(kF32, experts * shape_.rank, in, true);
    result.b = parameter(kF32, experts * out, shape_.rank, true);
    result.u = blank(compute, shape_.tokens * shape_.rule.chosen, shape_.rank);
    return result;
  }

  Shape shape_;
  std::vector<Parameter> gate_up_;
  std::vector<Parameter> down_;
};

TEST_P(BackendTest, Experts) {
  const Shape shapes[] = {
      {.name = "one token", .tokens = 1, .rule = {6, 3}},
      {.name = "every expert", .rule = {3, 3}, .gate_up_parts = 2, .rank = 3},
      {.name = "empty experts", .tokens = 4, .rule = {16, 2}, .full = true},
      {.name = "weighted input",
       .rank = 2,
       .column_major = true,
       .weights_input = true,
       .gate = {Nonlinearity::GeluTanh}},
      {.name = "clamped pairs", .rank = 2, .full = true, .column_major = true, .gate = kClamped},
      {.name = "wide clamped pairs", .tokens = 2, .hidden = 5, .width = 531, .gate = kClamped},
      {.name = "clamped halves", .gate_up_parts = 2, .gate = {.limit = 0.5F}},
      {.name = "many experts",
       .tokens = 60,
       .rule = {12, 2},
       .hidden = 9,
       .width = 7,
       .rank = 1,
       .full = true},
      {.name = "all on one",
       .tokens = 401,
       .rule = {3, 1},
       .hidden = 7,
       .width = 5,
       .rank = 1,
       .full = true,
       .crowded = true},
      {.name = "decode",
       .tokens = 11,
       .rule = {3, 2},
       .hidden = 160,
       .width = 32,
       .rank = 3,
       .crowded = true,
       .dense = true},
      {.name = "aligned",
       .tokens = 140,
       .rule = {5, 2},
       .hidden = 264,
       .width = 40,
       .gate_up_parts = 2,
       .rank = 8,
       .dense = true},
      {.name = "aligned, all on one",
       .tokens = 261,
       .rule = {3, 1},
       .hidden = 24,
       .width = 8,
       .rank = 16,
       .column_major = true,
       .crowded = true,
       .dense = true},
      {.name = "aligned, trained",
       .tokens = 40,
       .hidden = 72,
       .width = 16,
       .full = true,
       .dense = true},
  };
  for (const Shape& shape : shapes) {
    SCOPED_TRACE(shape.name);
    Case made(compute(), shape);
    const Experts& op = made.back.forward;
    // In bf16, a value between the layers that rounds the other way moves all that follows it.
    const Tolerance each{compute() == kF32 ? 4e-6 : kRoundBf16};
    made.trial.compare(op, {{"wide", op.wide, each},
                            {"out", op.out, each},
                            {"first u", op.gate_up.u, each},
                            {"second u", op.down.u, each}});
    std::vector<Output> gradients = {{"drows", made.back.drows, each}};
    for (const Parameter& parameter : made.trained) {
      gradients.push_back(
          {"parameter", parameter.gradient, {each.absolute * std::sqrt(shape.tokens)}});
    }
    made.trial.compare(made.back, gradients);

    // What is not asked for is left out, and changes nothing else.
    made.back.drows = {};
    made.trial.compare(made.back, {gradients.begin() + 1, gradients.end()});
    Experts unsaved = op;
    unsaved.wide = unsaved.gate_up.u = unsaved.down.u = {};
    made.trial.compare(unsaved, {{"out", op.out, each}});
  }
}

TEST(Experts, HaveTheGradientOfFiniteDifferences) {
  for (const bool weights_input : {false, true}) {
    // This gate's limit is out of reach, since a difference across it has no one slope.
    const ExpertGate gate =
        weights_input ? ExpertGate{} : ExpertGate{Nonlinearity::Silu, true, 9, 1.702F};
    Case made(kF32, {"",
                     3,
                     {2, 2, RoutingRule::Scores::Sigmoid},
                     4,
                     3,
                     2,
                     2,
                     true,
                     false,
                     weights_input,
                     gate});
    Trial& trial = made.trial;
    const Experts& op = made.back.forward;
    const Matrix weights = trial.blank(kF32, 3, 2);
    for (Index slot = 0; slot < 6; ++slot) {
      set(weights, slot / 2, slot % 2, get(op.rows.weights, op.rows.places[slot], 0));
    }
    const Combine output{op.out, op.rows.places, weights_input ? Matrix{} : weights,
                         trial.blank(kF32, 3, 4)};
    const Combine dx{made.back.drows, op.rows.places, weights_input ? weights : Matrix{},
                     trial.blank(kF32, 3, 4)};
    const auto forward = [&] {
      trial.run(op);
      trial.run(output);
    };
    for (const Parameter& parameter : made.trained) trial.run(Fill{parameter.gradient});
    forward();
    trial.run(made.back);
    trial.run(dx);
    expect_gradient(forward, output.out, made.back.dy, op.x, dx.out);
    for (const auto& [value, gradient] : made.trained) {
      expect_gradient(forward, output.out, made.back.dy, value, gradient);
    }
  }
}

}  // namespace
}  // namespace graft::testing

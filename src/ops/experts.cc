#include "ops/experts.h"

#include "ops/expert_exchange.h"
#include "ops/ops.h"

namespace graft {
namespace {

MoeCombineGradientStrategy strategy_of(const RouterTraining* training) {
  return training != nullptr ? training->strategy : MoeCombineGradientStrategy::Serial;
}

struct Routing {
  Integers choices;
  Value weights;
};

Routing route(Pass& pass, const Value& logits, const Mixture& mixture) {
  const Index tokens = logits.data.rows;
  const Route op{.rule = mixture.rule,
                 .logits = logits.data,
                 .selection_bias = mixture.selection_bias,
                 .expert_scales = mixture.expert_scales.value,
                 .choices = take_integers(pass, tokens * mixture.rule.chosen),
                 .weights = pass.take(DType::F32, tokens, mixture.rule.chosen)};
  pass.run(op);
  const Value weights =
      pass.value(op.weights, logits.gradient != nullptr || mixture.expert_scales.trains());
  if (weights.gradient != nullptr) {
    pass.tape.record([op, logits, weights, dscales = mixture.expert_scales.gradient](Pass& back) {
      back.run(
          RouteBackward{op, weights.gradient->matrix, back.gradient_or_spare(logits), dscales});
    });
  }
  return {op.choices, weights};
}

// Goes before `route`, so that its gradient is added after that one is written.
void balance(Pass& pass, const Value& logits, const Mixture& mixture) {
  const RouterTraining* training = mixture.training;
  if (training == nullptr || !training->counts) return;
  if (training->tallies) {
    pass.run(TallyBalance{logits.data, mixture.rule.chosen, pass.batch.spans, training->counts,
                          training->probabilities});
  }
  if (logits.gradient == nullptr) return;
  pass.tape.record([logits, training](Pass& back) {
    back.run(BalanceGradient{logits.data, back.batch.spans, training->counts,
                             training->balance_scale, logits.gradient->matrix});
  });
}

// `kept_rows` is 0 without a backward pass.
ExpertLayer layer_of(Pass& pass, const Module& module, const Segment& segment, Index kept_rows) {
  const Lora lora = segment.lora_of(module);
  const bool keeps_u = lora && kept_rows > 0;
  return {.parts = module.parts,
          .bias = module.bias,
          .a = lora.a,
          .b = lora.b,
          .scale = lora.scale,
          .u = keeps_u ? pass.saved.take(pass.compute, kept_rows, lora.rank()) : Matrix{},
          .low_precision = pass.low_precision.head_and_experts && !module.parts.front().trains()};
}

// `op` has all but its layers and its wide values.
void run_here(Pass& pass, Experts& op, const Mixture& mixture, const Segment& segment,
              bool runs_backward) {
  const Index kept_rows = runs_backward ? op.out.rows : 0;
  op.gate_up = layer_of(pass, *mixture.gate_up, segment, kept_rows);
  op.down = layer_of(pass, *mixture.down, segment, kept_rows);
  if (runs_backward) op.wide = pass.saved.take(pass.compute, kept_rows, 2 * op.down.inputs());
  pass.run(op);
}

const ExpertExchange* run_on_their_ranks(Pass& pass, const Experts& op, const Mixture& mixture,
                                         const Segment& segment, bool runs_backward) {
  ExpertExchange* exchange =
      pass.tape.keep(send_to_experts(pass, op, runs_backward && pass.trains(*mixture.gate_up)));
  Experts& own = exchange->own;
  own.out = pass.scratch.take(pass.compute, exchange->rows(), op.x.cols);
  if (exchange->rows() > 0) run_here(pass, own, mixture, segment, runs_backward);
  return_from_experts(pass, *exchange, own.out, op.out);
  return exchange;
}

void backward_on_their_ranks(Pass& pass, const Experts& op, const ExpertExchange& exchange,
                             const Matrix& dy, const Matrix& drows) {
  const ArenaScope temporaries(pass.scratch);
  const Matrix dout = send_output_gradients(pass, op, exchange, dy);
  const Matrix own_drows = drows ? pass.scratch.take(pass.compute, dout.rows, dout.cols) : Matrix{};
  if (exchange.rows() > 0) pass.run(ExpertsBackward{exchange.own, dout, own_drows});
  if (drows) return_from_experts(pass, exchange, own_drows, drows);
}

struct MixedExperts {
  Experts op;
  /// Null if all experts are on this rank.
  const ExpertExchange* exchange;
  bool runs_backward;
  Value x;
  Value weights;
  Value y;
  MoeCombineGradientStrategy strategy;
};

void backward(Pass& pass, const MixedExperts& mixed) {
  const auto& [op, exchange, runs_backward, x, weights, y, strategy] = mixed;
  const Matrix dy = pass.gradient_for(y);
  const Matrix dx = pass.gradient_for(x);
  const Matrix dweights = pass.gradient_for(weights);
  if (dweights && !op.weights_input) {
    pass.run(CombineGradient{strategy, dy, op.out, op.rows.places, dweights});
  }
  if (!runs_backward) return;
  // The outputs have served, and their memory is as large as the inputs' gradients.
  const Matrix drows = dx || (dweights && op.weights_input) ? op.out : Matrix{};
  if (exchange != nullptr) {
    backward_on_their_ranks(pass, op, *exchange, dy, drows);
  } else {
    pass.run(ExpertsBackward{op, dy, drows});
  }
  if (dweights && op.weights_input) {
    pass.run(
        CombineGradient{MoeCombineGradientStrategy::Serial, op.x, drows, op.rows.places, dweights});
  }
  if (dx) pass.run(Combine{drows, op.rows.places, op.weights_input ? weights.data : Matrix{}, dx});
}

// All three values have the segment's rows.
void mix_segment(Pass& pass, const Value& x, const Value& logits, const Mixture& mixture,
                 const Segment& segment, const Value& y, bool accumulate) {
  const Routing routing = route(pass, logits, mixture);
  const bool weights_train = routing.weights.gradient != nullptr;
  const bool runs_backward =
      pass.recording && (x.gradient != nullptr || pass.trains(*mixture.gate_up) ||
                         pass.trains(*mixture.down) || (weights_train && mixture.weights_input));
  const Index rows = std::ssize(routing.choices);
  Experts op{.x = x.data,
             .rows = dispatch(pass, routing.choices, routing.weights.data, mixture.rule.experts),
             .gate = mixture.gate,
             .weights_input = mixture.weights_input};
  const ArenaScope temporaries(pass.scratch);
  op.out = (runs_backward || weights_train ? pass.saved : pass.scratch)
               .take(pass.compute, rows, x.data.cols);
  const ExpertExchange* exchange = nullptr;
  if (pass.splits_experts()) {
    exchange = run_on_their_ranks(pass, op, mixture, segment, runs_backward);
  } else {
    run_here(pass, op, mixture, segment, runs_backward);
  }
  pass.run(Combine{op.out, op.rows.places, op.weights_input ? Matrix{} : routing.weights.data,
                   y.data, accumulate});
  if (y.gradient == nullptr) return;
  const MixedExperts mixed{
      op, exchange, runs_backward, x, routing.weights, y, strategy_of(mixture.training)};
  pass.tape.record([mixed](Pass& back) { backward(back, mixed); });
}

// A segment whose adapter reaches the experts is mixed by itself, and those between such together.
Value mix(Pass& pass, const Value& x, const Value& logits, const Mixture& mixture,
          const Matrix& out, bool accumulate) {
  balance(pass, logits, mixture);
  const Value y = pass.value(out, x.gradient != nullptr || logits.gradient != nullptr ||
                                      mixture.expert_scales.trains() ||
                                      pass.trains(*mixture.gate_up) || pass.trains(*mixture.down));
  Index done = 0;
  const auto mix_until = [&](Index end, const Segment& segment) {
    const Range rows{done, end - done};
    if (rows.count == 0) return;
    mix_segment(pass, rows_of(pass, x, rows), rows_of(pass, logits, rows), mixture, segment,
                rows_of(pass, y, rows), accumulate);
    done = end;
  };
  for (const Segment& segment : pass.segments) {
    if (!segment.lora_of(*mixture.gate_up) && !segment.lora_of(*mixture.down)) continue;
    ensure(pass.batch.dropout == 0, "no dropout on the experts' LoRA");
    mix_until(segment.tokens.first, {});
    mix_until(segment.tokens.end(), segment);
  }
  mix_until(out.rows, {});
  return y;
}

void join_residual(const Value& y, Residual& residual) {
  if (y.gradient == nullptr) return;
  y.gradient->matrix = residual.gradient;
  residual.needs_gradient = true;
}

}  // namespace

Integers take_integers(Pass& pass, Index count) {
  return {reinterpret_cast<std::int32_t*>(pass.take(DType::F32, 1, count).data),
          static_cast<std::size_t>(count)};
}

ExpertRows dispatch(Pass& pass, Integers choices, const Matrix& weights, Index experts) {
  const Index count = std::ssize(choices);
  const ExpertRows rows{.starts = take_integers(pass, experts + 1),
                        .tokens = take_integers(pass, count),
                        .weights = pass.take(DType::F32, count, 1),
                        .places = take_integers(pass, count)};
  pass.run(Dispatch{choices, weights, rows});
  return rows;
}

Value mix_experts(Pass& pass, const Value& x, const Value& logits, const Mixture& mixture) {
  return mix(pass, x, logits, mixture, pass.take(pass.compute, x.data.rows, x.data.cols), false);
}

void add_experts(Pass& pass, const Value& x, const Value& logits, const Mixture& mixture,
                 Residual& residual) {
  join_residual(mix(pass, x, logits, mixture, residual.data, true), residual);
}

void add_weighted(Pass& pass, const Value& x, const Value& logit, const RouterTraining* training,
                  Residual& residual) {
  constexpr RoutingRule kAlways{.experts = 1, .chosen = 1, .scores = RoutingRule::Scores::Sigmoid};
  const Value weight = route(pass, logit, {kAlways}).weights;
  pass.run(Combine{x.data, {}, weight.data, residual.data, true});
  const Value y = pass.value(residual.data, x.gradient != nullptr || weight.gradient != nullptr);
  join_residual(y, residual);
  if (y.gradient == nullptr) return;
  pass.tape.record(
      [x, weight, dy = residual.gradient, strategy = strategy_of(training)](Pass& back) {
        if (const Matrix dweight = back.gradient_for(weight)) {
          back.run(CombineGradient{strategy, dy, x.data, {}, dweight});
        }
        if (const Matrix dx = back.gradient_for(x)) {
          back.run(Copy{.from = dy, .to = dx, .row_scales = weight.data});
        }
      });
}

}  // namespace graft

#include "ops/recurrence.h"

#include <numeric>

#include "backend/recurrence.h"
#include "ops/branches.h"

namespace graft {
namespace {

// A branch's state at its first token is not kept, so these run over its whole sequence.

Convolution for_some(Pass& pass, Convolution op, const Branches& branches) {
  op.x = branches.gather(pass, op.x);
  op.y = branches.take(pass, op.y.cols);
  op.spans = branches.sequences;
  return op;
}

DeltaRule for_some(Pass& pass, DeltaRule op, const Branches& branches) {
  for (Matrix* input : {&op.q, &op.k, &op.v, &op.strength, &op.decay})
    *input = branches.gather(pass, *input);
  op.out = branches.take(pass, op.out.cols);
  op.spans = branches.sequences;
  return op;
}

template <class Op>
void run_in_batch(Pass& pass, const Op& op, Matrix Op::*result) {
  if (!pass.batch.has_branches()) return pass.run(op);
  for_branches(pass, [&](const Branches& branches) {
    const Op some = for_some(pass, op, branches);
    pass.run(some);
    branches.keep_own(pass, some.*result, op.*result);
  });
}

void run_in_batch(Pass& pass, const ConvolutionBackward& op) {
  if (!pass.batch.has_branches()) return pass.run(op);
  const ArenaScope temporaries(pass.scratch);
  const GatheredGradient dx(pass, op.dx);
  for_branches(pass, [&](const Branches& branches) {
    const Convolution forward = for_some(pass, op.forward, branches);
    const ConvolutionBackward some{forward, branches.spread_own(pass, op.dy),
                                   op.dx ? branches.take(pass, op.dx.cols) : Matrix{}, op.dweight};
    pass.run(some);
    dx.add(pass, branches, some.dx);
  });
  dx.finish(pass);
}

Matrix take_snapshots(Arena& arena, const DeltaRule& op) {
  return arena.take(DType::F32, DeltaRule::snapshot_count(op.v.rows), op.key_size * op.v.cols);
}

void run_in_batch(Pass& pass, const DeltaRuleBackward& op) {
  if (!pass.batch.has_branches()) return pass.run(op);
  using Op = DeltaRuleBackward;
  constexpr std::array kGradients{&Op::dq, &Op::dk, &Op::dv, &Op::dstrength, &Op::ddecay};
  const ArenaScope temporaries(pass.scratch);
  std::array<GatheredGradient, kGradients.size()> sums;
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = {pass, op.*kGradients[i]};
  for_branches(pass, [&](const Branches& branches) {
    Op some = op;
    some.forward = for_some(pass, op.forward, branches);
    some.forward.snapshots = take_snapshots(pass.scratch, some.forward);
    pass.run(some.forward);
    some.dout = branches.spread_own(pass, op.dout);
    for (const auto gradient : kGradients)
      some.*gradient = branches.take(pass, (op.*gradient).cols);
    pass.run(some);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i].add(pass, branches, some.*kGradients[i]);
  });
  for (const GatheredGradient& sum : sums) sum.finish(pass);
}

}  // namespace

Value convolve(Pass& pass, const Value& x, const Module& module,
               const ConvolutionSettings& settings) {
  const Convolution op{.x = x.data,
                       .weight = module.weight.value,
                       .spans = pass.batch.spans,
                       .dilation = settings.dilation,
                       .function = settings.function,
                       .y = pass.take(pass.compute, x.data.rows, x.data.cols),
                       .past_inputs = settings.past_inputs};
  run_in_batch(pass, op, &Convolution::y);
  const Value y = pass.value(op.y, x.gradient != nullptr || module.trains());
  if (y.gradient == nullptr) return y;
  pass.tape.record([op, x, y, dweight = module.weight.gradient](Pass& back) {
    ConvolutionBackward step{op, y.gradient->matrix, back.gradient_for(x), dweight};
    step.forward.x = back.recall(x);
    run_in_batch(back, step);
  });
  return y;
}

Value delta_rule(Pass& pass, const DeltaRuleInputs& inputs, const DeltaRuleSettings& settings) {
  const Matrix& v = inputs.v.data;
  DeltaRule op{.q = inputs.q.data,
               .k = inputs.k.data,
               .v = v,
               .strength = inputs.strength.data,
               .decay = inputs.decay.data,
               .decay_log = inputs.decay_log.value,
               .decay_bias = inputs.decay_bias.value,
               .spans = pass.batch.spans,
               .key_size = settings.key_size,
               .tiled_heads = settings.tiled_heads,
               .out = pass.scratch.take(pass.compute, v.rows, v.cols),
               .memory = settings.memory};
  const Value out =
      pass.value(op.out, inputs.q.gradient || inputs.k.gradient || inputs.v.gradient ||
                             inputs.strength.gradient || inputs.decay.gradient ||
                             inputs.decay_log.trains() || inputs.decay_bias.trains());
  if (out.gradient != nullptr) {
    if (!pass.batch.has_branches()) op.snapshots = take_snapshots(pass.saved, op);
    pass.tape.record([op, inputs, out](Pass& back) {
      run_in_batch(
          back, DeltaRuleBackward{
                    op, out.gradient->matrix, back.gradient_or_spare(inputs.q),
                    back.gradient_or_spare(inputs.k), back.gradient_or_spare(inputs.v),
                    back.gradient_or_spare(inputs.strength), back.gradient_or_spare(inputs.decay),
                    inputs.decay_log.gradient, inputs.decay_bias.gradient});
    });
  }
  run_in_batch(pass, op, &DeltaRule::out);
  return out;
}

Value ungroup_columns(Pass& pass, const Value& x, std::initializer_list<Index> widths) {
  const Index group = std::reduce(widths.begin(), widths.end());
  ensure(x.data.cols % group == 0, "whole groups of columns");
  const Value y =
      pass.value(pass.take(x.data.type, x.data.rows, x.data.cols), x.gradient != nullptr);
  Index to = 0;
  Index first = 0;
  for (const Index width : widths) {
    for (Index from = first; from < x.data.cols; from += group, to += width) {
      pass.run(Copy{.from = x.data.col_range(from, width), .to = y.data.col_range(to, width)});
      if (y.gradient == nullptr) continue;
      pass.tape.record([x, dy = y.gradient, from, to, width](Pass& back) {
        back.run(Copy{.from = dy->matrix.col_range(to, width),
                      .to = back.gradient_for(x).col_range(from, width)});
      });
    }
    first += width;
  }
  return y;
}

}  // namespace graft

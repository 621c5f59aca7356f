#include "ops/recurrence.h"

#include <numeric>

#include "backend/recurrence.h"

namespace graft {

Value convolve(Pass& pass, const Value& x, const Module& module,
               const ConvolutionSettings& settings) {
  const Convolution op{.x = x.data,
                       .weight = module.weight.value,
                       .spans = pass.batch.spans,
                       .dilation = settings.dilation,
                       .function = settings.function,
                       .y = pass.take(pass.compute, x.data.rows, x.data.cols),
                       .past_inputs = settings.past_inputs};
  pass.run(op);
  const Value y = pass.value(op.y, x.gradient != nullptr || module.trains());
  if (y.gradient == nullptr) return y;
  pass.tape.record([op, x, y, dweight = module.weight.gradient](Pass& back) {
    ConvolutionBackward step{op, y.gradient->matrix, back.gradient_for(x), dweight};
    step.forward.x = back.recall(x);
    back.run(step);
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
    op.snapshots =
        pass.saved.take(DType::F32, DeltaRule::snapshot_count(v.rows), op.key_size * v.cols);
    pass.tape.record([op, inputs, out](Pass& back) {
      back.run(DeltaRuleBackward{op, out.gradient->matrix, back.gradient_or_spare(inputs.q),
                                 back.gradient_or_spare(inputs.k), back.gradient_or_spare(inputs.v),
                                 back.gradient_or_spare(inputs.strength),
                                 back.gradient_or_spare(inputs.decay), inputs.decay_log.gradient,
                                 inputs.decay_bias.gradient});
    });
  }
  pass.run(op);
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

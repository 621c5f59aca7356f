#include "backend/recurrence.h"

#include <algorithm>

#include "backend/shapes.h"
#include "platform/error.h"

namespace graft {
namespace {

using namespace shapes;

// `states` is the cache, if there is one.
void check_spans(std::span<const Span> spans, Index tokens, const Matrix& states, Index width) {
  ensure(!states || is(states, DType::F32, states.rows, width),
         "a recurrent state to be a row of f32 for each sequence");
  Index next = 0;
  for (std::size_t i = 0; i < spans.size(); ++i) {
    const Span& span = spans[i];
    ensure(span.begin == next && span.length > 0, "each span to begin where the last one ended");
    next += span.length;
    if (!states) {
      ensure(span.past == 0, "a cache for a span that has a past");
      continue;
    }
    ensure(span.past >= 0 && span.state_row >= 0 && span.state_row < states.rows,
           "each span's state to lie in the cache");
    ensure(std::ranges::count(spans.first(i), span.state_row, &Span::state_row) == 0,
           "each span to have a state of its own");
  }
  ensure(next == tokens, "the spans to cover the tokens");
}

}  // namespace

void check(const Convolution& op, DType compute) {
  ensure(is(op.x, compute) && is_like(op.y, op.x) && op.y.data != op.x.data,
         "a convolution's input and output to be alike and apart, in the compute type");
  ensure(is(op.weight, DType::F32, op.x.cols, op.taps()) && op.taps() > 0 && op.dilation > 0,
         "a convolution to have taps for each channel, and a dilation from 1");
  ensure(op.taps() <= Convolution::kMaxTaps, "a convolution's taps to be within the limit");
  ensure(op.function != Nonlinearity::SoftCap, "no soft cap after a convolution");
  check_spans(op.spans, op.x.rows, op.past_inputs, op.history() * op.x.cols);
}

void check(const ConvolutionBackward& op, DType compute) {
  const Convolution& forward = op.forward;
  check(forward, compute);
  ensure(!forward.past_inputs, "a convolution's backward pass to have no cache");
  ensure(is_like(op.dy, forward.y) && (!op.dx || is_like(op.dx, forward.x)) &&
             (!op.dweight || is_like(op.dweight, forward.weight)),
         "a convolution's gradients to be like their values");
}

void check(const DeltaRule& op, DType compute) {
  const Index tokens = op.q.rows;
  ensure(is(op.q, compute) && is_like(op.k, op.q) && is(op.v, compute, tokens, op.v.cols) &&
             is_like(op.out, op.v),
         "the delta rule's queries, keys, values and output to agree, in the compute type");
  ensure(is(op.strength, compute, tokens, op.heads()) && is_like(op.decay, op.strength),
         "a strength and a decay for each token and head");
  ensure(divides(op.key_size, op.q.cols) && divides(op.heads(), op.v.cols) &&
             divides(op.num_k_heads(), op.heads()),
         "whole heads, and as many value heads for each key head");
  ensure(is_vector(op.decay_log, op.heads()) && is_vector(op.decay_bias, op.heads()),
         "a rate and a bias of decay for each head");
  const Index width = op.key_size * op.v.cols;
  ensure(!op.snapshots ||
             (!op.memory && is(op.snapshots, DType::F32, DeltaRule::snapshot_count(tokens), width)),
         "room for each snapshot of the delta rule's memory, and no cache beside them");
  check_spans(op.spans, tokens, op.memory, width);
}

void check(const DeltaRuleBackward& op, DType compute) {
  const DeltaRule& forward = op.forward;
  check(forward, compute);
  ensure(static_cast<bool>(forward.snapshots), "the delta rule's backward pass to have snapshots");
  ensure(is_like(op.dout, forward.out) && is_like(op.dq, forward.q) && is_like(op.dk, forward.k) &&
             is_like(op.dv, forward.v) && is_like(op.dstrength, forward.strength) &&
             is_like(op.ddecay, forward.decay) &&
             (!op.ddecay_log || is_like(op.ddecay_log, forward.decay_log)) &&
             (!op.ddecay_bias || is_like(op.ddecay_bias, forward.decay_bias)),
         "the delta rule's gradients to be like their values");
}

}  // namespace graft

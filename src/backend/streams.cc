#include "backend/streams.h"

#include "backend/shapes.h"
#include "platform/error.h"

namespace graft {

using shapes::divides;
using shapes::is;
using shapes::is_like;

namespace {

// `one` is as wide as each of the streams in `all`.
bool is_one_of(const Matrix& one, const Matrix& all, DType type) {
  return is(one, type) && is(all, type) && one.rows == all.rows && divides(one.cols, all.cols);
}

}  // namespace

void check(const MixStreams& op, DType compute) {
  ensure(is_one_of(op.y, op.x, compute), "a mean of whole streams, in the compute type");
  ensure(is_like(op.gates, op.x), "a gate for each value of the streams");
}

void check(const MixStreamsBackward& op, DType compute) {
  check(MixStreams{op.x, op.gates, op.dy}, compute);
  ensure(is_like(op.dx, op.x) && is_like(op.dgates, op.gates),
         "the gradients of a mean of streams to be like their values");
}

void check(const WriteStreams& op, DType compute) {
  ensure(is_one_of(op.x, op.streams, DType::F32), "a write to whole streams, in f32");
  ensure(is(op.logits, compute, op.x.rows, op.streams.cols / op.x.cols), "a logit for each stream");
}

void check(const WriteStreamsBackward& op, DType compute) {
  check(WriteStreams{op.x, op.logits, op.dstreams}, compute);
  ensure(is_like(op.dx, op.x) && is_like(op.dlogits, op.logits),
         "the gradients of a write to streams to be like their values");
}

void check(const GateValues& op, DType compute) {
  ensure(is_one_of(op.values, op.y, compute), "values for whole streams, in the compute type");
  ensure(is_like(op.queries, op.y) && is_like(op.keys, op.y), "a query and a key for each stream");
}

void check(const GateValuesBackward& op, DType compute) {
  check(GateValues{op.queries, op.keys, op.values, op.dy}, compute);
  ensure(is_like(op.dqueries, op.queries) && is_like(op.dkeys, op.keys) &&
             is_like(op.dvalues, op.values),
         "the gradients of gated values to be like their inputs");
}

}  // namespace graft

#include "backend/cpu/kernels/streams.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/streams.cc"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

void mix(const MixStreams& op, Index row) {
  const Row x = row_of(op.x, row);
  const Row gates = row_of(op.gates, row);
  const Row y = row_of(op.y, row);
  const Index width = op.y.cols;
  const Index all = op.x.cols;
  const Floats fraction = splat(1 / static_cast<float>(op.streams()));
  for_vectors(width, [&](Index at, auto extent) GRAFT_LAMBDA {
    Floats sum = splat(0);
    for (Index col = at; col < all; col += width) {
      sum = hn::MulAdd(sigmoid(load(gates, col, extent)).value, load(x, col, extent), sum);
    }
    store(fraction * sum, y, at, extent);
  });
}

void mix_backward(const MixStreamsBackward& op, Index row) {
  const Row dy = row_of(op.dy, row);
  const Floats fraction = splat(1 / static_cast<float>(op.streams()));
  for (Index col = 0; col < op.x.cols; col += op.dy.cols) {
    const Row x = row_of(op.x, row, col);
    const Row gates = row_of(op.gates, row, col);
    const Row dx = row_of(op.dx, row, col);
    const Row dgates = row_of(op.dgates, row, col);
    for_vectors(op.dy.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
      const Point gate = sigmoid(load(gates, at, extent));
      const Floats gradient = fraction * load(dy, at, extent);
      store(gradient * gate.value, dx, at, extent);
      store(gradient * gate.slope * load(x, at, extent), dgates, at, extent);
    });
  }
}

StreamKernels make_stream_kernels() { return {mix, mix_backward}; }

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

StreamKernels stream_kernels(Isa isa) { return GRAFT_BUILD_FOR(isa, make_stream_kernels)(); }

}  // namespace graft::cpu
#endif

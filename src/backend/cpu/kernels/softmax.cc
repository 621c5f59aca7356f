#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/softmax.cc"
#include <hwy/foreach_target.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::cpu::HWY_NAMESPACE {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Multiplies by the slope of a soft cap, if there is one.
class CapSlope {
 public:
  explicit HWY_INLINE CapSlope(float cap) : inverse_(cap == 0 ? 0 : 1 / cap) {}

  HWY_INLINE Floats times(Floats values, Floats capped) const {
    if (inverse_ == 0) return values;
    const Floats tanh = capped * splat(inverse_);
    // A masked score is infinite.
    return values * hn::Max(hn::NegMulAdd(tanh, tanh, splat(1)), splat(0));
  }

 private:
  float inverse_;
};

// One vector of queries of a tile. Its scores are minus infinity for keys that they do not see.
class ScoreColumn {
 public:
  HWY_INLINE ScoreColumn(const ScoreTile& tile, Index query)
      : first_keys_(hn::Zero(BitsTag())),
        last_keys_(hn::Zero(BitsTag())),
        scores_(f32_row(tile.scores.at(0, query))),
        stride_(tile.scores.row_stride),
        masked_(tile.seen != nullptr) {
    if (!masked_) return;
    first_keys_ = hn::LoadU(BitsTag(), tile.seen + query);
    last_keys_ = hn::LoadU(BitsTag(), tile.seen + kQueryBlock + query);
  }

  HWY_INLINE Floats at(Index key) const {
    const Floats scores = load(scores_, key * stride_);
    if (!masked_) return scores;
    const auto seen =
        hn::TestBit(key < 32 ? first_keys_ : last_keys_, hn::Set(BitsTag(), 1U << (key & 31)));
    return hn::IfThenElse(hn::RebindMask(FloatTag(), seen), scores, splat(-kInfinity));
  }

 private:
  Bits first_keys_;
  Bits last_keys_;
  Row scores_;
  Index stride_;
  bool masked_;
};

void fold_scores(const ScoreTile& tile, float* maxima, float* totals, float* corrections) {
  const Floats scale = splat(tile.scale * kLog2E);
  const Index keys = tile.scores.rows;
  const Index stride = tile.weights.row_stride;
  for (Index query = 0; query < tile.scores.cols; query += kLanes) {
    const ScoreColumn scores(tile, query);
    const Row weights = row_of(tile.weights, 0, query);
    const Floats old_max = load(f32_row(maxima), query);
    Floats max = old_max;
    for (Index key = 0; key < keys; ++key) max = hn::Max(max, scores.at(key));
    Floats total = splat(0);
    for (Index key = 0; key < keys; ++key) {
      const Floats weight = exp2((scores.at(key) - max) * scale);
      total += weight;
      store(weight, weights, key * stride);
    }
    const Floats correction = exp2((old_max - max) * scale);
    store(max, f32_row(maxima), query);
    store(hn::MulAdd(correction, load(f32_row(totals), query), total), f32_row(totals), query);
    store(correction, f32_row(corrections), query);
  }
}

void score_gradient(const ScoreTile& tile, const float* log_sums, const float* deltas,
                    const Matrix& dweights, const Matrix& dscores) {
  const Floats scale = splat(tile.scale);
  const CapSlope slope(tile.soft_cap);
  const Index keys = tile.scores.rows;
  const Index stride = tile.scores.row_stride;
  for (Index query = 0; query < tile.scores.cols; query += kLanes) {
    const ScoreColumn scores(tile, query);
    const Row weights = row_of(tile.weights, 0, query);
    const Row from = f32_row(dweights.at(0, query));
    const Row to = {dscores.at(0, query), weights.type};
    const Floats log_sum = load(f32_row(log_sums), query);
    const Floats delta = load(f32_row(deltas), query);
    for (Index key = 0; key < keys; ++key) {
      const Floats score = scores.at(key);
      // Rounding of a huge log_sum must not lift a weight above 1. The comparison keeps NaN.
      const Floats exponent = hn::MulSub(score, scale, log_sum) * splat(kLog2E);
      const Floats weight = exp2(hn::IfThenZeroElse(exponent > splat(0), exponent));
      store(weight, weights, key * stride);
      store(slope.times(scale * weight * (load(from, key * stride) - delta), score), to,
            key * stride);
    }
  }
}

template <class Extent>
HWY_INLINE Floats exp_of_logits(Row logits, Index at, Extent extent, float max) {
  return exp2((pad(load(logits, at, extent), extent, -kInfinity) - splat(max)) * splat(kLog2E));
}

HWY_INLINE auto lane_of(Index id, Index at) {
  const auto lanes = hn::Iota(IntTag(), 0);
  return hn::RebindMask(FloatTag(), lanes == hn::Set(IntTag(), static_cast<std::int32_t>(id - at)));
}

void fold_logits(const FoldLogits& op, Index row) {
  const Row logits = f32_row(op.logits.at(row));
  const Row weights = row_of(op.weights, row);
  const Index count = op.logits.cols;
  const Index label = op.labels[row] - op.first_id;
  const bool first = op.first_id == 0;
  float* state = op.state.floats(row);

  const float old_max = first ? std::numeric_limits<float>::lowest() : state[SoftmaxState::kMax];
  Floats maxima = splat(old_max);
  for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
    maxima = hn::Max(maxima, pad(load(logits, at, extent), extent, -kInfinity));
  });
  const float max = hn::GetLane(hn::MaxOfLanes(FloatTag(), maxima));
  const CapSlope slope(op.soft_cap);
  Floats others = splat(0);
  for_vectors(count, [&](Index at, auto extent) GRAFT_LAMBDA {
    const Floats weight =
        hn::IfThenZeroElse(lane_of(label, at), exp_of_logits(logits, at, extent, max));
    read_ahead(logits, at);
    others += weight;
    if (weights) store(slope.times(weight, load(logits, at, extent)), weights, at, extent);
  });

  const float correction = first ? 0 : std::exp(old_max - max);
  state[SoftmaxState::kOthers] =
      sum_of(others) + (first ? 0 : correction * state[SoftmaxState::kOthers]);
  state[SoftmaxState::kMax] = max;
  if (label >= 0 && label < count) state[SoftmaxState::kLabelLogit] = op.logits.floats(row)[label];
  if (!op.mixture || correction == 1) return;
  const Row mixture = f32_row(op.mixture.at(row));
  for_vectors(op.mixture.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
    store(first ? splat(0) : splat(correction) * load(mixture, at, extent), mixture, at, extent);
  });
}

void logit_gradient(const LogitGradient& op, Index row) {
  const Row logits = f32_row(op.logits.at(row));
  const Row to = row_of(op.dlogits, row);
  const Index label = op.labels[row] - op.first_id;
  const float* state = op.state.floats(row);
  const float max = state[SoftmaxState::kMax];
  const float others = state[SoftmaxState::kOthers];
  const Floats scale =
      splat(op.scale / (others + std::exp(state[SoftmaxState::kLabelLogit] - max)));
  const CapSlope slope(op.soft_cap);
  for_vectors(op.logits.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
    const Floats weight = exp_of_logits(logits, at, extent, max);
    const Floats gradient = scale * hn::IfThenElse(lane_of(label, at), splat(-others), weight);
    store(slope.times(gradient, load(logits, at, extent)), to, at, extent);
  });
}

SoftmaxKernels make_softmax_kernels() {
  return {fold_scores, score_gradient, fold_logits, logit_gradient};
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

SoftmaxKernels softmax_kernels(Isa isa) { return GRAFT_BUILD_FOR(isa, make_softmax_kernels)(); }

}  // namespace graft::cpu
#endif

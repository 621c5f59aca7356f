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
template <bool Masked>
class ScoreColumn {
 public:
  HWY_INLINE ScoreColumn(const ScoreTile& tile, Index query)
      : first_keys_(Masked ? hn::LoadU(BitsTag(), tile.seen + query) : hn::Zero(BitsTag())),
        last_keys_(Masked ? hn::LoadU(BitsTag(), tile.seen + kQueryBlock + query) : first_keys_),
        scores_(f32_row(tile.scores.at(0, query))) {}

  HWY_INLINE Floats at(Index key) const {
    const Floats scores = load(scores_, key * kQueryBlock);
    if constexpr (!Masked) return scores;
    const auto seen =
        hn::TestBit(key < 32 ? first_keys_ : last_keys_, hn::Set(BitsTag(), 1U << (key & 31)));
    return hn::IfThenElse(hn::RebindMask(FloatTag(), seen), scores, splat(-kInfinity));
  }

 private:
  Bits first_keys_;
  Bits last_keys_;
  Row scores_;
};

// As round_high_half, without its care for NaN. Any here stems from a bf16 or from arithmetic, so
// its low half is zero and carries nothing.
HWY_INLINE Bits nearest(Floats values) {
  const Bits bits = bits_of(values);
  return bits + (hn::ShiftRight<16>(bits) & hn::Set(BitsTag(), 1)) + hn::Set(BitsTag(), 0x7fff);
}

// A word for each lane, of its value in both.
HWY_INLINE Floats pair_down(Bits first, Bits second) {
  return floats_of(hn::ShiftRight<16>(first) | (second & hn::Set(BitsTag(), 0xffff0000)));
}

HWY_INLINE Floats sum_of_pair(Floats pair) {
  const Bits bits = bits_of(pair);
  return floats_of(hn::ShiftLeft<16>(bits)) + floats_of(bits & hn::Set(BitsTag(), 0xffff0000));
}

// The values of both, one after the other.
HWY_INLINE Floats pair_across(Bits first, Bits second) {
  const hn::Repartition<std::uint16_t, FloatTag> halves;
  return hn::BitCast(
      FloatTag(), hn::ConcatOdd(halves, hn::BitCast(halves, second), hn::BitCast(halves, first)));
}

template <DType Compute, bool Masked>
HWY_NOINLINE void fold_tile(const ScoreTile& tile, const RunningSoftmax& softmax,
                            std::byte* weights) {
  const Floats scale = splat(tile.scale * kLog2E);
  const Index keys = tile.scores.rows;
  for (Index query = 0; query < tile.scores.cols; query += kLanes) {
    const ScoreColumn<Masked> scores(tile, query);
    const Floats old_max = load(f32_row(softmax.maxima), query);
    Floats even_max = hn::Max(old_max, scores.at(keys - 1));
    Floats odd_max = old_max;
    for (Index key = 0; key + 1 < keys; key += 2) {
      even_max = hn::Max(even_max, scores.at(key));
      odd_max = hn::Max(odd_max, scores.at(key + 1));
    }
    const Floats max = hn::Max(even_max, odd_max);
    const auto weight_of = [&](Index key)
                               GRAFT_LAMBDA { return exp2((scores.at(key) - max) * scale); };
    const Row out = f32_row(weights + query * kWordBytes);
    Floats total = splat(0);
    Floats rounded_total = splat(0);
    for (Index key = 0; key < keys; key += 2) {
      const Floats first = weight_of(key);
      const Floats second = key + 1 < keys ? weight_of(key + 1) : splat(0);
      total = total + first + second;
      if constexpr (Compute == DType::F32) {
        store(first, out, key * kQueryBlock);
        store(second, out, (key + 1) * kQueryBlock);
      } else {
        const Floats pair = pair_down(nearest(first), nearest(second));
        store(pair, out, key / 2 * kQueryBlock);
        rounded_total += sum_of_pair(pair);
      }
    }
    const Floats correction = exp2((old_max - max) * scale);
    const auto add_to = [&](float* sums, Floats more) GRAFT_LAMBDA {
      store(hn::MulAdd(correction, load(f32_row(sums), query), more), f32_row(sums), query);
    };
    store(max, f32_row(softmax.maxima), query);
    add_to(softmax.totals, total);
    if constexpr (Compute != DType::F32) add_to(softmax.rounded_totals, rounded_total);
    store(correction, f32_row(softmax.corrections), query);
  }
}

template <DType Compute>
void fold_scores(const ScoreTile& tile, const RunningSoftmax& softmax, std::byte* weights) {
  (tile.seen ? fold_tile<Compute, true> : fold_tile<Compute, false>)(tile, softmax, weights);
}

struct Gradients {
  Floats weights;
  Floats dscores;
};

template <bool Masked>
class GradientColumn {
 public:
  HWY_INLINE GradientColumn(const ScoreTile& tile, const ScoreGradient& op, Index query)
      : scores_(tile, query),
        scale_(splat(tile.scale)),
        lse_(load(f32_row(op.lse), query)),
        delta_(load(f32_row(op.deltas), query)),
        dweights_(f32_row(op.dweights + query)),
        slope_(tile.soft_cap) {}

  HWY_INLINE Gradients at(Index key) const {
    const Floats score = scores_.at(key);
    // Rounding of a huge lse must not lift a weight above 1. The comparison keeps NaN.
    const Floats exponent = hn::MulSub(score, scale_, lse_) * splat(kLog2E);
    const Floats weight = exp2(hn::IfThenZeroElse(exponent > splat(0), exponent));
    const Floats pull = load(dweights_, key * kQueryBlock) - delta_;
    return {weight, slope_.times(scale_ * weight * pull, score)};
  }

 private:
  ScoreColumn<Masked> scores_;
  Floats scale_;
  Floats lse_;
  Floats delta_;
  Row dweights_;
  CapSlope slope_;
};

template <bool Masked>
HWY_NOINLINE void f32_gradient(const ScoreTile& tile, const ScoreGradient op) {
  const Index keys = tile.scores.rows;
  for (Index query = 0; query < tile.scores.cols; query += kLanes) {
    const GradientColumn<Masked> column(tile, op, query);
    for (Index key = 0; key < keys; ++key) {
      const Gradients own = column.at(key);
      store(own.weights, f32_row(op.weights), key * kQueryBlock + query);
      store(own.dscores, f32_row(op.dscores), key * kQueryBlock + query);
    }
  }
}

// Two keys and two vectors of queries at a time, which fill whole words in either direction.
template <bool Masked>
HWY_NOINLINE void bf16_gradient(const ScoreTile& tile, const ScoreGradient op) {
  const Index keys = tile.scores.rows;
  const Index queries = tile.scores.cols;
  for (Index query = 0; query < queries; query += 2 * kLanes) {
    const GradientColumn<Masked> left(tile, op, query);
    const GradientColumn<Masked> right(tile, op, std::min(query + kLanes, queries - kLanes));
    const auto write_row = [&](Index key, Bits(&dscores)[2]) GRAFT_LAMBDA {
      const Gradients first = left.at(key);
      const Gradients second = right.at(key);
      dscores[0] = nearest(first.dscores);
      dscores[1] = nearest(second.dscores);
      const Index word = (key * kQueryBlock + query) / 2;
      store(pair_across(nearest(first.weights), nearest(second.weights)), f32_row(op.weights),
            word);
      store(pair_across(dscores[0], dscores[1]), f32_row(op.dscores), word);
    };
    for (Index key = 0; key < keys; key += 2) {
      Bits upper[2];
      Bits lower[2] = {hn::Zero(BitsTag()), hn::Zero(BitsTag())};
      write_row(key, upper);
      if (key + 1 < keys) write_row(key + 1, lower);
      const Index word = key / 2 * kQueryBlock + query;
      store(pair_down(upper[0], lower[0]), f32_row(op.dscore_panel), word);
      store(pair_down(upper[1], lower[1]), f32_row(op.dscore_panel), word + kLanes);
    }
  }
}

template <DType Compute>
void score_gradient(const ScoreTile& tile, const ScoreGradient& op) {
  if constexpr (Compute == DType::F32) {
    (tile.seen ? f32_gradient<true> : f32_gradient<false>)(tile, op);
  } else {
    (tile.seen ? bf16_gradient<true> : bf16_gradient<false>)(tile, op);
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
      splat(-op.dlogprobs[row] / (others + std::exp(state[SoftmaxState::kLabelLogit] - max)));
  const CapSlope slope(op.soft_cap);
  for_vectors(op.logits.cols, [&](Index at, auto extent) GRAFT_LAMBDA {
    const Floats weight = exp_of_logits(logits, at, extent, max);
    const Floats gradient = scale * hn::IfThenElse(lane_of(label, at), splat(-others), weight);
    store(slope.times(gradient, load(logits, at, extent)), to, at, extent);
  });
}

SoftmaxKernels make_softmax_kernels(DType compute) {
  const bool f32 = compute == DType::F32;
  return {f32 ? fold_scores<DType::F32> : fold_scores<DType::BF16>,
          f32 ? score_gradient<DType::F32> : score_gradient<DType::BF16>, fold_logits,
          logit_gradient};
}

}  // namespace
}  // namespace graft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::cpu {

SoftmaxKernels softmax_kernels(Isa isa, DType compute) {
  return GRAFT_BUILD_FOR(isa, make_softmax_kernels)(compute);
}

}  // namespace graft::cpu
#endif

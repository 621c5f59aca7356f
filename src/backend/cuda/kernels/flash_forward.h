#pragma once

#include "backend/cuda/kernels/flash.h"

namespace graft::cuda {

/// The softmax of a lane's two rows, over the keys so far.
struct RunningSoftmax {
  std::array<float, 2> max{kNoScore, kNoScore};
  std::array<float, 2> sum{};
  std::array<float, 2> rounded_sum{};

  /// Turns scores into terms, and gives the factors for all earlier terms.
  template <int Cols>
  __device__ std::array<float, 2> add(Strip<Cols>& scores, float factor) {
    // Two chains for each row, which the lane runs side by side.
    Sums largest = scores[0];
    for_strip<Cols>([&](int part, int i) { largest[i] = fmaxf(largest[i], scores[part][i]); });
    std::array<float, 2> shrink;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own = warp_max<4>(fmaxf(largest[2 * half], largest[2 * half + 1]));
      const float new_max = fmaxf(max[half], own * factor);
      shrink[half] = quick_exp2(max[half] - new_max);
      max[half] = new_max;
      sum[half] *= shrink[half];
      rounded_sum[half] *= shrink[half];
    }
    for_strip<Cols>([&](int part, int i) {
      scores[part][i] = quick_exp2(fmaf(scores[part][i], factor, -max[i / 2]));
      sum[i / 2] += scores[part][i];
    });
    return shrink;
  }

  template <std::size_t Count>
  __device__ void add_rounded(const std::array<Fragment, Count>& terms) {
#pragma unroll
    for (int i = 0; i < 4 * int{Count}; ++i) {
      const std::uint32_t pair = terms[i / 4][i % 4];
      rounded_sum[i % 2] += widen(DType::BF16, pair) + widen(DType::BF16, pair >> 16);
    }
  }
};

template <class Shape>
__device__ inline void write_attention(const AttentionWork& job, const KeptQueries<Shape>& queries,
                                       const RunningSoftmax& softmax, Strip<Shape::kWidth>& out) {
  constexpr int kWidth = Shape::kWidth;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = warp_sum<4>(softmax.sum[half]);
    const float rounded_total = warp_sum<4>(softmax.rounded_sum[half]);
    const int row = strip_row(half);
    if (row >= queries.count()) continue;
    const SplitResult result(job, queries.token(row), queries.head(row), softmax.max[half] * kLn2,
                             total, lane() % 4 == 0);
    // Weights that add up to 1 pass an offset of the values on exactly, however they are rounded.
    const float factor = result.end.factor * (rounded_total > 0 ? total / rounded_total : 1);
    write_strip<kWidth>(out, half, factor, result.out);
    if (result.remainder.count == 0) continue;
    for_strip<kWidth>([&](int part, int i) {
      if (i / 2 == half) out[part][i] = remainder_of(DType::BF16, factor * out[part][i]);
    });
    write_strip<kWidth>(out, half, 1, result.remainder);
  }
}

template <int Width, bool Hopper>
__device__ inline void flash_forward(const AttentionWork& job) {
  using Shape = FlashShape<FlashPass::Forward, Width, Hopper>;
  using Tiles = Pipeline<Shape>;
  const Attention& op = job.op;
  const KeptQueries<Shape> queries(op, job.heads, job.splits);
  if (queries.count() <= 0) return;
  const auto use = [&](const auto& await) {
    const Scoring scoring(op);
    const Sight sight = queries.sight();
    RunningSoftmax softmax;
    Strip<Width> out{};
    await([&](int step) {
      if (!queries.warp_has_any()) return;
      Strip<Shape::kPassing> scores;
      Tiles::start_scores(scores, Tiles::kept(0), Tiles::passing(step, 0));
      Tiles::finish(scores);
      scoring.cap<Shape::kPassing>(scores);
      queries.mask(scores, sight, step);
      const std::array shrink = softmax.add<Shape::kPassing>(scores, scoring.factor);
      for_strip<Width>([&](int part, int i) { out[part][i] *= shrink[i / 2]; });
      const auto terms = Tiles::rounded(scores);
      softmax.add_rounded(terms);
      Tiles::start_weighted(out, terms, Tiles::passing(step, 1));
      Tiles::finish(out);
    });
    write_attention(job, queries, softmax, out);
  };
  Tiles::run(
      queries.steps(), [&] { queries.fetch(0, op.q, op.head_size); },
      [&](int step) { queries.fetch_keys(step); }, use);
}

}  // namespace graft::cuda

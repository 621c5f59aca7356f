#include "backend/cuda/kernels/flash.h"

namespace graft::cuda {
namespace {

template <int Width>
__device__ inline void attend_in_tiles(const AttentionWork& job) {
  constexpr int kKept = FlashShape<Width>::kKept;
  constexpr int kPassing = FlashShape<Width>::kForwardPassing;
  const Attention& op = job.op;
  const KeptQueries queries(op);
  if (queries.count() <= 0) return;
  queries.fetch(HeadTile<kKept, Width>::after(0), op.q, op.head_size);

  Strip<Width> out{};
  std::array max{kNoScore, kNoScore};
  std::array sum{0.0F, 0.0F};
  std::array rounded_sum{0.0F, 0.0F};
  const auto add_tile = [&](Strip<kPassing>& scores, const auto& /*keys*/, const auto& values) {
    std::array new_max = max;
    for_strip<kPassing>(
        [&](int part, int i) { new_max[i / 2] = fmaxf(new_max[i / 2], scores[part][i]); });
    new_max = {warp_max<4>(new_max[0]), warp_max<4>(new_max[1])};
    const std::array shrink{quick_exp2(max[0] - new_max[0]), quick_exp2(max[1] - new_max[1])};
    max = new_max;
    sum = {sum[0] * shrink[0], sum[1] * shrink[1]};
    rounded_sum = {rounded_sum[0] * shrink[0], rounded_sum[1] * shrink[1]};
    for_strip<kPassing>([&](int part, int i) {
      scores[part][i] = quick_exp2(scores[part][i] - max[i / 2]);
      sum[i / 2] += scores[part][i];
      rounded_sum[i / 2] += rounded_to(DType::BF16, scores[part][i]);
    });
    for_strip<Width>([&](int part, int i) { out[part][i] *= shrink[i / 2]; });
    add_weighted<Width>(out, scores, values);
  };
  for_key_tiles<kPassing, Width>(op, queries, job.splits, kKept, add_tile);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = warp_sum<4>(sum[half]);
    const float rounded_total = warp_sum<4>(rounded_sum[half]);
    const int row = strip_row(half);
    if (row >= queries.count()) continue;
    const SplitResult result(job, queries.token(row), queries.head(row), max[half] * kLn2, total,
                             lane() % 4 == 0);
    // Shares that add up to 1 pass an offset of the values on exactly, however they are rounded.
    const float factor = result.end.factor * (rounded_total > 0 ? total / rounded_total : 1);
    write_strip<Width>(out, half, factor, result.out);
    if (result.remainder.count == 0) continue;
    for_strip<Width>([&](int part, int i) {
      if (i / 2 == half) out[part][i] = remainder_of(DType::BF16, factor * out[part][i]);
    });
    write_strip<Width>(out, half, 1, result.remainder);
  }
}

}  // namespace

GRAFT_KERNEL_WITH(flash_64, FlashShape<64>::kThreads) { attend_in_tiles<64>(job); }
GRAFT_KERNEL_WITH(flash_128, FlashShape<128>::kThreads) { attend_in_tiles<128>(job); }
GRAFT_KERNEL_WITH(flash_256, FlashShape<256>::kThreads) { attend_in_tiles<256>(job); }

}  // namespace graft::cuda

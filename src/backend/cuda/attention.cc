#include "backend/cuda/attention.h"

namespace graft::cuda {
namespace {

/// The tensor-core kernels for one width of heads.
struct Flash {
  Index width;
  Kernel<AttentionWork> forward;
  Kernel<AttentionGradient> queries;
  Kernel<AttentionGradient> keys;
  Index forward_bytes;
  Index backward_bytes;
  Index column_parts;

  template <int Width>
  static constexpr Flash of(Kernel<AttentionWork> forward, Kernel<AttentionGradient> queries,
                            Kernel<AttentionGradient> keys) {
    using Shape = FlashShape<Width>;
    return {Width,
            forward,
            queries,
            keys,
            Shape::kForwardBytes,
            Shape::kBackwardBytes,
            Width / Shape::kGradientColumns};
  }
};

constexpr std::array kFlashes{
    Flash::of<64>(kernel::flash_64, kernel::flash_queries_64, kernel::flash_keys_64),
    Flash::of<128>(kernel::flash_128, kernel::flash_queries_128, kernel::flash_keys_128),
    Flash::of<256>(kernel::flash_256, kernel::flash_queries_256, kernel::flash_keys_256)};

bool has_aligned_bf16_rows(const Matrix& m) {
  constexpr std::uintptr_t kBytes = 16;
  return m.type == DType::BF16 && reinterpret_cast<std::uintptr_t>(m.data) % kBytes == 0 &&
         m.row_stride % kRun == 0;
}

/// Null if the plain kernels must do it.
const Flash* flash_for(const Attention& op, std::initializer_list<Matrix> gradients = {}) {
  if (op.head_size % kRun != 0 || op.value_size() % kRun != 0 ||
      !std::ranges::all_of(std::array{op.q, op.k, op.v, op.out}, has_aligned_bf16_rows) ||
      (op.remainder && !has_aligned_bf16_rows(op.remainder)) ||
      !std::ranges::all_of(gradients, has_aligned_bf16_rows)) {
    return nullptr;
  }
  const auto* found = std::ranges::find_if(kFlashes, [&](const Flash& flash) {
    return flash.width >= std::max(op.head_size, op.value_size());
  });
  return found != kFlashes.end() ? found : nullptr;
}

Grid over_kept_rows(const Attention& op, Index rows, Index shared_bytes) {
  using Shape = FlashShape<64>;
  return {{first_tile(rows, std::ssize(op.spans), Shape::kKept), op.key_heads(), 1},
          {Shape::kThreads, 1},
          shared_bytes};
}

// It follows the longest past only in powers of two, so that a step's graph lasts.
int split_count(const Attention& op, Index blocks, Index wanted_blocks) {
  constexpr Index kLeastKeys = 4 * kPageTokens;
  constexpr Index kMostSplits = 32;
  Index longest = 0;
  for (const Span& span : op.spans) longest = std::max(longest, span.past);
  const auto by_length =
      static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(longest / kLeastKeys)));
  return static_cast<int>(
      std::clamp<Index>(std::min(by_length, wanted_blocks / blocks), 1, kMostSplits));
}

}  // namespace

void attend(Launcher& gpu, Attention op) {
  if (op.q.rows == 0) return;
  const Flash* flash = flash_for(op);
  Grid grid = flash != nullptr ? over_kept_rows(op, op.q.rows * op.heads() / op.key_heads(),
                                                flash->forward_bytes)
                               : over_warps(op.q.rows, op.value_size()).times(op.heads());
  const Index wanted_blocks = gpu.multiprocessors() * (flash != nullptr ? 4 : 32);
  const int splits = split_count(op, grid.blocks[0] * grid.blocks[1], wanted_blocks);
  grid.blocks[2] = splits;
  op.spans = gpu.staged(op.spans);
  AttentionWork work{op, splits, op.out, op.log_sum};
  if (splits > 1) {
    work.out = gpu.take(DType::F32, op.q.rows, op.out.cols * splits);
    work.log_sum = gpu.take(DType::F32, op.q.rows, op.heads() * splits);
  }
  gpu.launch(flash != nullptr ? flash->forward : kernel::attend, grid, work);
  if (splits > 1) {
    gpu.launch(kernel::merge_splits, over_teams(op.q.rows * op.heads(), op.value_size() * 2 * kRun),
               work);
  }
}

void attend_backward(Launcher& gpu, AttentionBackward op) {
  const Attention& forward = op.forward;
  const Index tokens = forward.q.rows;
  if (tokens == 0) return;
  op.forward.spans = gpu.staged(forward.spans);
  const auto by_head = [&] { return gpu.take(DType::F32, tokens, forward.heads()); };
  const AttentionGradient job{op, by_head(), op.dsinks ? by_head() : Matrix{}};
  gpu.launch(kernel::attention_means, over_teams(tokens * forward.heads(), forward.value_size()),
             job);
  if (op.dsinks) gpu.add_column_sums(job.dsinks, {}, op.dsinks);

  if (const Flash* flash = flash_for(forward, {op.dout, op.dq, op.dk, op.dv})) {
    gpu.launch(flash->queries,
               over_kept_rows(forward, tokens * forward.heads() / forward.key_heads(),
                              flash->backward_bytes),
               job);
    Grid over_keys = over_kept_rows(forward, forward.k.rows, flash->backward_bytes);
    over_keys.blocks[2] = flash->column_parts;
    return gpu.launch(flash->keys, over_keys, job);
  }
  const Index sums = forward.head_size + forward.value_size();
  gpu.launch(kernel::query_gradient, over_warps(tokens, sums).times(forward.heads()), job);
  gpu.launch(kernel::key_gradient, over_warps(forward.k.rows, sums).times(forward.key_heads()),
             job);
}

}  // namespace graft::cuda

#include "backend/cuda/attention.h"

namespace graft::cuda {
namespace {

template <class Argument>
struct FlashKernel {
  Kernel<Argument> kernel;
  int kept;
  int threads;
  int shared_bytes;

  template <class Shape>
  static constexpr FlashKernel of(Kernel<Argument> kernel) {
    static_assert(Shape::kBytes <= (Shape::kHopper ? kHopperSharedBytes : kMaxSharedBytes));
    return {kernel, Shape::kKept, Shape::kThreads, Shape::kBytes};
  }

  Grid over(const Attention& op, Index rows) const {
    return {{first_tile(rows, std::ssize(op.spans), kept) * op.num_kv_heads(), 1, 1},
            {threads, 1},
            shared_bytes};
  }
};

/// The tensor-core kernels for one width of heads.
struct Flash {
  Index width;
  bool hopper;
  FlashKernel<AttentionWork> forward;
  FlashKernel<AttentionGradient> queries;
  FlashKernel<AttentionGradient> keys;
  Index column_parts;

  template <int Width, bool Hopper>
  static constexpr Flash of(Kernel<AttentionWork> forward, Kernel<AttentionGradient> queries,
                            Kernel<AttentionGradient> keys) {
    using Keys = FlashShape<FlashPass::Keys, Width, Hopper>;
    return {
        Width,
        Hopper,
        FlashKernel<AttentionWork>::of<FlashShape<FlashPass::Forward, Width, Hopper>>(forward),
        FlashKernel<AttentionGradient>::of<FlashShape<FlashPass::Queries, Width, Hopper>>(queries),
        FlashKernel<AttentionGradient>::of<Keys>(keys),
        Width / Keys::kGradientColumns};
  }
};

#define GRAFT_FLASH(name, width, hopper)                                           \
  Flash::of<width, hopper>(kernel::name##_##width, kernel::name##_queries_##width, \
                           kernel::name##_keys_##width)
constexpr std::array kFlashes{
    GRAFT_FLASH(flash, 64, false),        GRAFT_FLASH(flash, 128, false),
    GRAFT_FLASH(flash, 256, false),       GRAFT_FLASH(hopper_flash, 64, true),
    GRAFT_FLASH(hopper_flash, 128, true), GRAFT_FLASH(hopper_flash, 256, true)};
#undef GRAFT_FLASH

bool has_aligned_bf16_rows(const Matrix& m) { return m.type == DType::BF16 && has_aligned_rows(m); }

Index query_rows(const Attention& op) { return op.q.rows * op.heads() / op.num_kv_heads(); }

/// Null if the plain kernels must do it.
const Flash* flash_for(const Launcher& gpu, const Attention& op,
                       std::initializer_list<Matrix> gradients = {}) {
  if (op.head_size % kRun != 0 || op.value_size() % kRun != 0 ||
      !std::ranges::all_of(std::array{op.q, op.k, op.v, op.out}, has_aligned_bf16_rows) ||
      (op.remainder && !has_aligned_bf16_rows(op.remainder)) ||
      !std::ranges::all_of(gradients, has_aligned_bf16_rows)) {
    return nullptr;
  }
  // In decoding, wgmma's 128 rows would be nearly empty.
  constexpr Index kMinRowsEach = 32;
  const bool hopper = gpu.on_hopper() && query_rows(op) >= kMinRowsEach * std::ssize(op.spans);
  const auto* found = std::ranges::find_if(kFlashes, [&](const Flash& flash) {
    return flash.hopper == hopper && flash.width >= std::max(op.head_size, op.value_size());
  });
  return found != kFlashes.end() ? found : nullptr;
}

// It follows the longest past only in powers of two, so that a step's graph lasts.
int split_count(const Attention& op, Index blocks, Index wanted_blocks) {
  constexpr Index kMinKeys = 4 * kPageTokens;
  constexpr Index kMaxSplits = 32;
  Index longest = 0;
  for (const Span& span : op.spans) longest = std::max(longest, span.past);
  const auto by_length =
      static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(longest / kMinKeys)));
  return static_cast<int>(
      std::clamp<Index>(std::min(by_length, wanted_blocks / blocks), 1, kMaxSplits));
}

}  // namespace

void attend(Launcher& gpu, Attention op) {
  if (op.q.rows == 0) return;
  const Flash* flash = flash_for(gpu, op);
  Grid grid = flash != nullptr ? flash->forward.over(op, query_rows(op))
                               : over_warps(op.q.rows, op.value_size()).times(op.heads());
  const Index wanted_blocks = gpu.multiprocessors() * (flash == nullptr ? 32
                                                       : flash->hopper  ? 1
                                                                        : 4);
  const int splits = split_count(op, grid.blocks[0] * grid.blocks[1], wanted_blocks);
  grid.blocks[2] = splits;
  op.spans = gpu.staged(op.spans);
  AttentionWork work{op, HeadCounts::of(op), splits, op.out, op.lse};
  if (splits > 1) {
    work.out = gpu.take(DType::F32, op.q.rows, op.out.cols * splits);
    work.lse = gpu.take(DType::F32, op.q.rows, op.heads() * splits);
  }
  gpu.launch(flash != nullptr ? flash->forward.kernel : kernel::attend, grid, work);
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
  const Index queries = tokens * forward.heads();
  const AttentionGradient job{
      op, HeadCounts::of(forward),
      gpu.take(DType::F32, 1, queries * Index{sizeof(QueryTotals) / sizeof(float)}).data,
      op.dsinks ? gpu.take(DType::F32, tokens, forward.heads()) : Matrix{}};
  gpu.launch(kernel::query_totals, over_small_teams(queries, forward.value_size()), job);
  if (op.dsinks) gpu.add_column_sums(job.dsinks, {}, op.dsinks);

  if (const Flash* flash = flash_for(gpu, forward, {op.dout, op.dq, op.dk, op.dv})) {
    gpu.launch(flash->queries.kernel, flash->queries.over(forward, query_rows(forward)), job);
    Grid over_keys = flash->keys.over(forward, forward.k.rows);
    over_keys.blocks[2] = flash->column_parts;
    return gpu.launch(flash->keys.kernel, over_keys, job);
  }
  const Index sums = forward.head_size + forward.value_size();
  gpu.launch(kernel::query_gradient, over_warps(tokens, sums).times(forward.heads()), job);
  gpu.launch(kernel::key_gradient, over_warps(forward.k.rows, sums).times(forward.num_kv_heads()),
             job);
}

}  // namespace graft::cuda

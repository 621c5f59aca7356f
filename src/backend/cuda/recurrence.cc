#include "backend/cuda/groups.h"
#include "platform/error.h"

namespace graft::cuda {
namespace {

/// Up to this many tokens for each sequence, a chunk would be mostly padding.
constexpr Index kMaxSteps = 4;

/// How many numbers span_tile takes for tiles of this length.
Index tile_count(std::span<const Span> spans, Index tokens, Index length) {
  return first_tile(tokens, std::ssize(spans), length);
}

Grid over_patches(const Convolution& op) {
  return over_runs(tile_count(op.spans, op.x.rows, kConvolvedRows), op.x.cols);
}

/// For each of `count` stretches of tokens and each head, a warp for 16 columns of its memory.
Grid over_sweeps(const DeltaChunks& job, Index count) {
  return {{count, job.op.heads(), ceil_div(job.layout.value_squares * kWarp, kDeltaThreads)},
          {kDeltaThreads, 1},
          job.layout.tuned ? kDeltaSweepBytes : 0};
}

class GpuRecurrence final : public RecurrentOperations {
 public:
  explicit GpuRecurrence(Launcher& gpu) : gpu_(gpu) {}

  void run(const Convolution& given) override {
    gpu_.begin();
    const Convolution op = staged(given);
    gpu_.launch(kernel::convolve, over_patches(op), op);
    if (op.past_inputs)
      gpu_.launch(kernel::keep_past_inputs, over_items(std::ssize(op.spans) * op.x.cols), op);
  }

  void run(const ConvolutionBackward& op) override {
    gpu_.begin();
    const Matrix& x = op.forward.x;
    ConvolutionGradient job{op, gpu_.take(DType::F32, x.rows, x.cols),
                            Launcher::rows_per_partial(x.rows)};
    job.op.forward = staged(op.forward);
    gpu_.launch(kernel::convolution_slopes, over_patches(op.forward), job);
    if (op.dx) gpu_.launch(kernel::convolution_input_gradient, over_patches(op.forward), job);
    if (!op.dweight) return;
    job.partials = gpu_.take(DType::F32, ceil_div(x.rows, job.rows_each), op.dweight.size());
    gpu_.launch(kernel::convolution_weight_partials, over_values(job.partials), job);
    gpu_.add_partials({job.partials, op.dweight});
  }

  void run(const DeltaRule& op) override {
    gpu_.begin();
    if (op.memory &&
        std::ranges::all_of(op.spans, [](const Span& span) { return span.length <= kMaxSteps; }))
      return run_steps(staged(op));
    const DeltaChunks job = prepare(staged(op), false);
    gpu_.launch(job.layout.tuned ? kernel::delta_forward_128 : kernel::delta_forward_any,
                over_sweeps(job, std::ssize(op.spans)), job);
  }

  void run(const DeltaRuleBackward& back) override {
    gpu_.begin();
    const DeltaChunks chunks = prepare(staged(back.forward), true);
    const DeltaRule& op = chunks.op;
    const DeltaLayout& layout = chunks.layout;
    const Index tokens = op.q.rows;
    const auto values = [&](int parts) {
      return take_records(op.heads(), DeltaLayout::chunk_count(op), layout.values_bytes(parts));
    };
    const auto memories = [&] {
      return take_records(op.heads(), op.snapshots.rows, layout.memory_bytes());
    };
    DeltaGradient job{
        .op = back,
        .chunks = chunks,
        .errors = values(layout.gradient_parts()),
        .derrors = values(layout.gradient_parts()),
        .dout = values(layout.input_parts()),
        .memories = memories(),
        .dmemories = memories(),
        .sums = take_records(op.num_k_heads(), DeltaLayout::chunk_count(op), layout.sums_bytes()),
        .dlog = gpu_.take(DType::F32, tokens, op.heads()),
        .dbias = gpu_.take(DType::F32, tokens, op.heads())};
    job.op.forward = op;
    const Index stretches = tile_count(op.spans, tokens, DeltaRule::kSnapshotTokens);
    gpu_.launch(layout.tuned ? kernel::delta_reverse_128 : kernel::delta_reverse_any,
                over_sweeps(chunks, std::ssize(op.spans)), job);
    gpu_.launch(layout.tuned ? kernel::delta_errors_128 : kernel::delta_errors_any,
                over_sweeps(chunks, stretches), job);
    gpu_.launch(layout.tuned ? kernel::delta_gradients_128 : kernel::delta_gradients_any,
                {{stretches, op.num_k_heads(), 1}, {kBlockThreads, 1}, kDeltaBoardBytes}, job);
    if (back.ddecay_log) gpu_.add_column_sums(job.dlog, {}, back.ddecay_log);
    if (back.ddecay_bias) gpu_.add_column_sums(job.dbias, {}, back.ddecay_bias);
  }

 private:
  Convolution staged(Convolution op) {
    op.spans = gpu_.staged(op.spans);
    // Many tokens repay a copy in which each tap's weights follow one another.
    constexpr Index kManyTokens = 64;
    if (op.x.rows < kManyTokens) return op;
    const Matrix by_tap = gpu_.take(DType::F32, op.taps(), op.x.cols);
    gpu_.convert(op.weight.transposed(), by_tap);
    op.weight = by_tap.transposed();
    return op;
  }

  DeltaRule staged(DeltaRule op) {
    if (std::max(op.key_size, op.value_size()) > kLargestDeltaHead) {
      fail_input(
          "on a GPU Gated DeltaNet's heads may have {} values, and this model's have {}; use "
          "@device=cpu",
          kLargestDeltaHead, std::max(op.key_size, op.value_size()));
    }
    op.spans = gpu_.staged(op.spans);
    return op;
  }

  Matrix take_records(Index heads, Index count, Index bytes) {
    return gpu_.take(DType::F32, heads, count * bytes / Index{sizeof(float)});
  }

  void run_steps(const DeltaRule& op) {
    const auto like = [&](const Matrix& m) { return gpu_.take(DType::F32, m.rows, m.cols); };
    const DeltaSteps job{op, like(op.q), like(op.k), like(op.decay), like(op.strength)};
    gpu_.launch(kernel::delta_step_inputs, over_teams(op.q.rows * op.num_k_heads(), op.key_size),
                job);
    const Index blocks = ceil_div(op.value_size() * kDeltaLanes, kDeltaThreads);
    gpu_.launch(
        op.key_size <= DeltaLayout::kTunedSize ? kernel::delta_steps_128 : kernel::delta_steps_any,
        {{std::ssize(op.spans), op.heads(), blocks}, {kDeltaThreads, 1}}, job);
  }

  DeltaChunks prepare(const DeltaRule& op, bool for_backward) {
    const DeltaLayout layout = DeltaLayout::of(op);
    const Index count = DeltaLayout::chunk_count(op);
    const auto terms = [&] { return take_records(op.heads(), count, DeltaLayout::kTermsBytes); };
    const DeltaChunks job{op, layout, take_records(op.num_k_heads(), count, layout.keys_bytes()),
                          terms(), for_backward ? terms() : Matrix{}};
    gpu_.launch(
        layout.tuned ? kernel::delta_prepare_128 : kernel::delta_prepare_any,
        {{count, op.heads() / op.num_k_heads(), op.num_k_heads()}, {kWarp, 1}, kDeltaBoardBytes},
        job);
    return job;
  }

  Launcher& gpu_;
};

}  // namespace

std::unique_ptr<RecurrentOperations> make_recurrence(Launcher& gpu) {
  return std::make_unique<GpuRecurrence>(gpu);
}

}  // namespace graft::cuda

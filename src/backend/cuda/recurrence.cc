#include "backend/cuda/groups.h"
#include "base/error.h"

namespace graft::cuda {
namespace {

/// For each of `count` stretches of tokens and each head, threads for its memory's `lines`.
Grid over_lines(Index count, Index heads, Index lines) {
  return {{count, heads, ceil_div(lines * kDeltaLanes, kDeltaThreads)}, {kDeltaThreads, 1}};
}

class GpuRecurrence final : public RecurrentOperations {
 public:
  explicit GpuRecurrence(Launcher& gpu) : gpu_(gpu) {}

  void run(const Convolution& given) override {
    gpu_.begin();
    Convolution op = given;
    op.spans = gpu_.staged(op.spans);
    gpu_.launch(kernel::convolve, over_values(op.x), op);
    if (op.past_inputs)
      gpu_.launch(kernel::keep_past_inputs, over_items(std::ssize(op.spans) * op.x.cols), op);
  }

  void run(const ConvolutionBackward& op) override {
    gpu_.begin();
    const Matrix& x = op.forward.x;
    ConvolutionGradient job{op, gpu_.take(DType::F32, x.rows, x.cols),
                            Launcher::rows_per_partial(x.rows)};
    job.op.forward.spans = gpu_.staged(op.forward.spans);
    gpu_.launch(kernel::convolution_slopes, over_values(x), job);
    if (op.dx) gpu_.launch(kernel::convolution_input_gradient, over_values(x), job);
    if (!op.dweight) return;
    job.partials = gpu_.take(DType::F32, ceil_div(x.rows, job.rows_each), op.dweight.size());
    gpu_.launch(kernel::convolution_weight_partials, over_values(job.partials), job);
    gpu_.add_partials({job.partials, op.dweight});
  }

  void run(const DeltaRule& op) override {
    gpu_.begin();
    gpu_.launch(kernel::delta_columns, over_columns(op), prepare(op));
  }

  void run(const DeltaRuleBackward& back) override {
    gpu_.begin();
    const DeltaRule& op = back.forward;
    const Index tokens = op.q.rows;
    const Index spans = std::ssize(op.spans);
    const Index keys = op.heads() * op.key_size;
    const auto take = [&](Index cols) { return gpu_.take(DType::F32, tokens, cols); };
    DeltaGradient job{.op = back,
                      .work = prepare(op),
                      .derrors = take(op.v.cols),
                      .dq = take(keys),
                      .dk_read = take(keys),
                      .dk_written = take(keys),
                      .anchors = gpu_.take(DType::F32, DeltaRule::snapshot_count(tokens), keys),
                      .steps = take(op.heads()),
                      .dbias = take(op.heads())};
    job.op.forward = job.work.op;
    job.work.errors = take(op.v.cols);
    const Index runs = first_tile(tokens, spans, DeltaRule::kSnapshotTokens);
    gpu_.launch(kernel::delta_columns, over_columns(op), job.work);
    gpu_.launch(kernel::delta_columns_backward, over_columns(op), job);
    gpu_.launch(kernel::delta_rows, over_lines(runs, op.heads(), op.key_size), job);
    gpu_.launch(kernel::delta_rows_backward, over_lines(spans, op.heads(), op.key_size), job);
    gpu_.launch(kernel::delta_tokens, over_teams(tokens * op.heads(), op.key_size), job);
    gpu_.launch(kernel::delta_decays, over_items(runs * op.heads()), job);
    gpu_.launch(kernel::delta_keys, over_teams(tokens * op.key_heads(), op.key_size), job);
    if (back.ddecay_log) gpu_.add_column_sums(job.steps, {}, back.ddecay_log);
    if (back.ddecay_bias) gpu_.add_column_sums(job.dbias, {}, back.ddecay_bias);
  }

 private:
  static Grid over_columns(const DeltaRule& op) {
    return over_lines(std::ssize(op.spans), op.heads(), op.value_size());
  }

  DeltaWork prepare(DeltaRule op) {
    if (std::max(op.key_size, op.value_size()) > kLargestDeltaHead) {
      fail_input(
          "on a GPU the delta rule's heads may have {} values, and this model's have {}; use "
          "--device cpu",
          kLargestDeltaHead, std::max(op.key_size, op.value_size()));
    }
    op.spans = gpu_.staged(op.spans);
    const auto like = [&](const Matrix& m) { return gpu_.take(DType::F32, m.rows, m.cols); };
    const DeltaWork work{op, like(op.q), like(op.k), like(op.decay), like(op.strength)};
    gpu_.launch(kernel::delta_prepare, over_teams(op.q.rows * op.key_heads(), op.key_size), work);
    return work;
  }

  Launcher& gpu_;
};

}  // namespace

std::unique_ptr<RecurrentOperations> make_recurrence(Launcher& gpu) {
  return std::make_unique<GpuRecurrence>(gpu);
}

}  // namespace graft::cuda

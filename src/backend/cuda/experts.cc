#include "backend/cuda/expert_layers.h"
#include "backend/cuda/groups.h"

namespace graft::cuda {
namespace {

class GpuExperts final : public ExpertOperations {
 public:
  explicit GpuExperts(Launcher& gpu) : gpu_(gpu) {}

  void run(const Route& op) override {
    gpu_.begin();
    gpu_.launch(kernel::route, over_warps(op.logits.rows, op.rule.experts + op.rule.groups), op);
  }

  void run(const RouteBackward& op) override {
    gpu_.begin();
    const Matrix dscales = op.dexpert_scales ? f32_like(op.dlogits) : Matrix{};
    gpu_.launch(kernel::route_backward, over_warps(op.dlogits.rows), {op, dscales});
    gpu_.add_column_sums(dscales, {}, op.dexpert_scales);
  }

  void run(const TallyBalance& op) override {
    gpu_.begin();
    Tally tally{op, f32_like(op.logits), f32_like(op.logits)};
    tally.op.spans = gpu_.staged(op.spans);
    gpu_.launch(kernel::tally, over_warps(op.logits.rows), tally);
    gpu_.launch(kernel::span_sums, over_values(op.counts),
                {tally.op.spans, tally.counts, op.counts});
    gpu_.launch(kernel::span_sums, over_values(op.counts),
                {tally.op.spans, tally.probs, op.probabilities});
  }

  void run(const BalanceGradient& op) override {
    gpu_.begin();
    BalanceGradient job = op;
    job.spans = gpu_.staged(op.spans);
    gpu_.launch(kernel::balance_gradient, over_warps(op.logits.rows), job);
  }

  void run(const Dispatch& op) override {
    gpu_.begin();
    gpu_.launch(kernel::dispatch, {{op.rows.experts(), 1, 1}}, op);
  }

  void run(const Experts& op) override {
    gpu_.begin();
    const Index width = op.down.inputs();
    const Matrix wide = op.wide ? op.wide : take_rows(op, 2 * width);
    GroupedLayer(gpu_, op.gate_up, op.rows.starts)
        .forward(by_row(op, op.x, op.weights_input), wide);
    const Matrix gated = take_rows(op, width);
    gpu_.launch(kernel::gate_experts, over_runs(gated), {op.gate, wide, gated});
    GroupedLayer(gpu_, op.down, op.rows.starts).forward(gated, op.out);
  }

  void run(const ExpertsBackward& back) override {
    gpu_.begin();
    const Experts& op = back.forward;
    const Index width = op.down.inputs();
    const Matrix dwide = take_rows(op, 2 * width);
    {
      const ArenaScope temporaries(gpu_.workspace());
      const Matrix gated = op.down.reads_input() ? take_rows(op, width) : Matrix{};
      const Matrix dgated = take_rows(op, width);
      gpu_.launch(kernel::gate_experts, over_runs(gated), {op.gate, op.wide, gated});
      GroupedLayer(gpu_, op.down, op.rows.starts)
          .backward(gated, by_row(op, back.dy, !op.weights_input), dgated);
      gpu_.launch(kernel::gate_experts, over_runs(dgated), {op.gate, op.wide, {}, dgated, dwide});
    }
    const Matrix x = op.gate_up.reads_input() ? by_row(op, op.x, op.weights_input) : Matrix{};
    GroupedLayer(gpu_, op.gate_up, op.rows.starts).backward(x, dwide, back.drows);
  }

  void run(const Combine& op) override {
    gpu_.begin();
    gpu_.launch(kernel::combine, over_runs(op.out), op);
  }

  void run(const CombineGradient& op) override {
    gpu_.begin();
    if (op.strategy == MoeCombineGradientStrategy::Plane) {
      gpu_.launch(kernel::combine_gradient_plane, over_teams(op.rows.rows, kWarp), op);
    } else {
      gpu_.launch(kernel::combine_gradient_serial, over_items(op.rows.rows), op);
    }
  }

 private:
  Matrix f32_like(const Matrix& m) { return gpu_.take(DType::F32, m.rows, m.cols); }
  Matrix take_rows(const Experts& op, Index width) {
    return gpu_.take(op.x.type, std::ssize(op.rows.tokens), width);
  }

  /// For each row, its token's.
  Matrix by_row(const Experts& op, const Matrix& tokens, bool weighted) {
    const Matrix rows = take_rows(op, tokens.cols);
    gpu_.launch(kernel::copy, over_runs(rows),
                {{.from = tokens,
                  .to = rows,
                  .from_rows = op.rows.tokens,
                  .row_scales = weighted ? op.rows.weights : Matrix{}}});
    return rows;
  }

  Launcher& gpu_;
};

}  // namespace

std::unique_ptr<ExpertOperations> make_experts(Launcher& gpu) {
  return std::make_unique<GpuExperts>(gpu);
}

}  // namespace graft::cuda

#include "backend/cpu/cpu_backend.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/cpu/attention.h"
#include "backend/cpu/groups.h"
#include "backend/cpu/int8_matmul.h"
#include "backend/cpu/kernels/low_rank.h"
#include "backend/cpu/matmul.h"
#include "backend/cpu/quantized_operands.h"
#include "backend/cpu/w8a8_matmul.h"
#include "backend/host_backend.h"
#include "platform/error.h"

namespace graft {
namespace cpu {
namespace {

// Sums down the rows are shared out by column, which keeps their order.
constexpr Index kColumnsPerTask = 128;
constexpr Index kValuesPerTask = 16384;

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(DType compute, Isa isa, int threads, QuantizedDots dots)
      : HostBackend(compute),
        workers_(isa, compute, threads),
        device_{*this, workers_, isa, dots},
        matmul_(workers_) {}

  std::string description() const override {
    const int threads = workers_.pool.size();
    return fmt::format("cpu ({}, {} thread{})", isa_name(device_.isa), threads,
                       threads == 1 ? "" : "s");
  }

  DType cache_type() const override {
    return device_.dots == QuantizedDots::Int8 ? DType::BF16 : compute_type();
  }

  void run(const Matmul& op) override {
    const Matmul rest = w8a8_matmul_.take_from(op);
    if (device_.dots == QuantizedDots::Float || !allows_int8_dots) {
      matmul_.run(rest);
    } else {
      matmul_.run(int8_matmul_.take_from(rest));
      int8_matmul_.run();
    }
    w8a8_matmul_.run();
  }

  void run(const Attention& op) override { attention_.run(op); }
  void run(const AttentionBackward& op) override { attention_.run(op); }
  void run(const Norm& op) override { each_row(op, op.x, rows_.norm); }
  void run(const Rope& op) override { each_row(op, op.x, rows_.rope); }
  void run(const Activation& op) override { each_row(op, op.x, rows_.activation); }
  void run(const ActivationBackward& op) override { each_row(op, op.x, rows_.activation_backward); }
  void run(const Dropout& op) override { each_row(op, op.from, rows_.dropout); }
  void run(const FoldLogits& op) override { each_row(op, op.logits, softmax_.fold_logits); }
  void run(const LogitGradient& op) override { each_row(op, op.logits, softmax_.logit_gradient); }

  void run(const LowRankUpdates& op) override {
    Index bytes = 0;
    for (const LowRankUpdate& update : op.updates) bytes = std::max(bytes, low_rank_bytes(update));
    workers_.reserve_own(bytes);
    workers_.pool.run(std::ssize(op.updates), [&](Index task, int worker) {
      low_rank_(op.updates[task], reinterpret_cast<float*>(workers_.own(worker)));
    });
  }

  void run(const Copy& op) override {
    if (op.accumulate && !op.to_rows.empty()) {
      workers_.for_ranges(op.to.cols, kColumnsPerTask, [&](Index col, Index cols) {
        for (Index i = 0; i < op.count(); ++i) copy_row(op, i, col, cols);
      });
    } else {
      workers_.for_rows(op.count(), op.to.cols, [&](Index i) { copy_row(op, i, 0, op.to.cols); });
    }
  }

  void run(const Fill& op) override {
    const bool zeros = std::bit_cast<std::uint32_t>(op.value) == 0;
    workers_.for_rows(op.to.rows, op.to.cols, [&](Index row) {
      // This file is not built for wide vectors, and the C library is.
      if (zeros) {
        std::memset(op.to.floats(row), 0, op.to.cols * sizeof(float));
      } else {
        std::fill_n(op.to.floats(row), op.to.cols, op.value);
      }
    });
  }

  void run(const ColumnSums& op) override { add_column_sums(op.from, {}, op.sums); }

  void run(const NormBackward& op) override {
    if (op.dweight) add_column_sums(op.dy, op.normalized, op.dweight);
    if (op.dbias) add_column_sums(op.dy, {}, op.dbias);
    if (op.dx) each_row(op, op.dy, rows_.norm_backward);
  }

  void run(const RopeTable& op) override {
    // A sine costs as much as many plain values.
    workers_.for_rows(op.table.rows, 32 * op.table.cols, [&](Index row) {
      float* table = op.table.floats(row);
      for (std::size_t i = 0; i < op.frequencies.size(); ++i) {
        const float angle = static_cast<float>(op.positions[row]) * op.frequencies[i];
        table[i] = std::cos(angle);
        table[op.frequencies.size() + i] = std::sin(angle);
      }
    });
  }

  void run(const FinishLogprobs& op) override {
    workers_.for_rows(op.state.rows, 64 + op.mixture.cols, [&](Index row) {
      const float* state = op.state.floats(row);
      const double label = double{state[SoftmaxState::kLabelLogit]} - state[SoftmaxState::kMax];
      const double others = state[SoftmaxState::kOthers];
      const double total = others + std::exp(label);
      *op.logprobs.floats(row) = static_cast<float>(label - std::log1p(others + std::expm1(label)));
      if (!op.mixture) return;
      const double pull = others * soft_cap_slope(state[SoftmaxState::kLabelLogit], op.soft_cap);
      const double scale = -op.dlogprobs[row];
      rows_.blend(row_of(op.label_rows, row), static_cast<float>(-scale * pull / total),
                  row_of(op.mixture, row), static_cast<float>(scale / total), op.mixture.cols);
    });
  }

  void run(const SumSquares& op) override {
    const Index tasks = ceil_div(op.values.cols, kValuesPerTask);
    auto* sums = reinterpret_cast<double*>(workers_.shared.reserve(tasks * Index{sizeof(double)}));
    workers_.for_ranges(op.values.cols, kValuesPerTask, [&](Index first, Index count) {
      // Short runs in f32 keep the rounding of a long sum small.
      constexpr Index kRun = 512;
      double sum = 0;
      for (Index at = 0; at < count; at += kRun) {
        const Row values = row_of(op.values, 0, first + at);
        sum += rows_.dot(values, values, std::min(kRun, count - at));
      }
      sums[first / kValuesPerTask] = sum;
    });
    *op.sum.floats() = static_cast<float>(std::accumulate(sums, sums + tasks, 0.0));
  }

  void run(const Update& op) override {
    workers_.for_ranges(op.weights.cols, kValuesPerTask,
                        [&](Index first, Index count) { rows_.update(op, first, count); });
  }

  ExpertOperations& experts() override { return *experts_; }
  RecurrentOperations& recurrence() override { return *recurrence_; }
  SamplingOperations& sampling() override { return *sampling_; }
  SelectionOperations& selection() override { return *selection_; }
  StreamOperations& streams() override { return *streams_; }

 private:
  template <class Op>
  void each_row(const Op& op, const Matrix& extent, void (*kernel)(const Op&, Index)) {
    workers_.for_rows(extent.rows, extent.cols, [&](Index row) { kernel(op, row); });
  }

  void copy_row(const Copy& op, Index i, Index col, Index cols) const {
    const Index from = op.from_rows.empty() ? i : op.from_rows[i];
    const Index to = op.to_rows.empty() ? i : op.to_rows[i];
    const Index run = op.from.row_major() && op.to.row_major() ? cols : 1;
    const float scale = op.row_scales ? op.scale * *op.row_scales.floats(i) : op.scale;
    for (Index at = col; at < col + cols; at += run) {
      blend_any(workers_, op.from.block(from, 1, at, run), scale, row_of(op.to, to, at),
                op.accumulate ? 1 : 0);
    }
  }

  // Sums `from`, times `factors` if given, over its rows and its groups of `sums.cols` columns.
  void add_column_sums(const Matrix& from, const Matrix& factors, const Matrix& sums) {
    workers_.for_ranges(sums.cols, kColumnsPerTask, [&](Index first, Index count) {
      const Row to = row_of(sums, 0, first);
      for (Index row = 0; row < from.rows; ++row) {
        for (Index col = first; col < from.cols; col += sums.cols) {
          if (factors) {
            rows_.add_products(row_of(from, row, col), row_of(factors, row, col), to, count);
          } else {
            rows_.blend(row_of(from, row, col), 1, to, 1, count);
          }
        }
      }
    });
  }

  Workers workers_;
  Device device_;
  const RowKernels& rows_ = workers_.kernels.row;
  const SoftmaxKernels& softmax_ = workers_.kernels.softmax;
  const LowRankKernel low_rank_ = low_rank_kernel(device_.isa);
  MatmulRunner matmul_;
  Int8MatmulRunner int8_matmul_{workers_, device_.isa};
  W8A8MatmulRunner w8a8_matmul_{workers_, device_.isa};
  AttentionRunner attention_{workers_, device_.isa};
  std::shared_ptr<ExpertOperations> experts_ = make_experts(device_);
  std::shared_ptr<RecurrentOperations> recurrence_ = make_recurrence(device_);
  std::shared_ptr<SamplingOperations> sampling_ = make_sampling();
  std::shared_ptr<SelectionOperations> selection_ = make_selection(device_);
  std::shared_ptr<StreamOperations> streams_ = make_streams(device_);
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(DType compute_type, Isa isa, int threads,
                                          QuantizedDots dots) {
  return std::make_unique<cpu::CpuBackend>(compute_type, isa, threads, dots);
}

}  // namespace graft

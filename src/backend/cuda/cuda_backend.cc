#include "backend/cuda/cuda_backend.h"

#include <cmath>
#include <numeric>

#include "backend/cuda/attention.h"
#include "backend/cuda/gemms.h"
#include "backend/cuda/groups.h"
#include "backend/cuda/memory.h"
#include "base/units.h"
#include "platform/error.h"

namespace graft {
namespace cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(DType compute, const Gpu& gpu)
      : queue_(std::make_shared<Queue>(gpu)), memory_(queue_), gpu_(queue_, compute) {
    set_caps(kGpuCaps);
  }

  const std::shared_ptr<Queue>& queue() const { return queue_; }

  std::string description() const override {
    const Gpu& gpu = queue_->context().gpu();
    return fmt::format("cuda ({}, sm_{}, {})", gpu.name, gpu.architecture,
                       format_bytes(gpu.memory));
  }

  DType compute_type() const override { return gpu_.compute_type(); }

  Index free_memory() const override {
    // For the operations' workspace, the graphs, and NCCL's buffers.
    const Index kept_back = queue_->context().gpu().memory / 16;
    return std::max<Index>(queue_->context().free_memory() - kept_back, 0);
  }

  Buffer allocate(Index bytes) override { return queue_->allocate(bytes); }
  Buffer upload(std::span<const std::byte> bytes) override { return memory_.upload(bytes); }
  Transfers* transfers() override { return &memory_; }
  void expect_repeat() override { queue_->expect_repeat(); }

  Buffer view(const Matrix& matrix) override {
    const Index bytes = storage_bytes(matrix.type, matrix.size());
    Buffer copy = allocate_host(bytes);
    memory_.wait(
        memory_.start_download(matrix.data, {copy.get(), static_cast<std::size_t>(bytes)}));
    return copy;
  }

  void upload(std::span<const float> from, const Matrix& to) override {
    // A short list travels as a table, for which nobody waits.
    constexpr std::size_t kMaxStaged = 1 << 18;
    if (from.size() > kMaxStaged) return write_bytes(*this, std::as_bytes(from), to.data);
    if (from.empty()) return;
    gpu_.begin();
    const std::span<const float> table = gpu_.staged(from);
    gpu_.launch(kernel::copy_words, over_items(std::ssize(table)), {table, to.floats()});
  }

  void download(const Matrix& from, std::span<float> to) override {
    memory_.wait(memory_.start_download(from.data, std::as_writable_bytes(to)));
    queue_->finish();
  }

  void finish() override { queue_->finish(); }

  void run(const Matmul& op) override {
    gpu_.begin();
    multiply(gpu_, op.gemms);
  }

  void run(const LowRankUpdates& op) override {
    gpu_.begin();
    Index rank = 0;
    Index inputs = 0;
    Index outputs = 0;
    for (const LowRankUpdate& update : op.updates) {
      rank = std::max(rank, update.a.rows);
      inputs = std::max(inputs, update.x.cols);
      outputs = std::max(outputs, update.y.cols);
    }
    const Index count = std::ssize(op.updates);
    const LowRankWork work{gpu_.staged(op.updates), gpu_.take(DType::F32, count * kFewRows, rank)};
    gpu_.launch(kernel::low_rank_down, over_teams(rank, inputs).times(count), work);
    gpu_.launch(kernel::low_rank_up, over_items(outputs).times(count), work);
  }

  void run(const Copy& op) override {
    gpu_.begin();
    RowCopy job{op};
    job.op.from = gpu_.staged(op.from);
    job.op.from_rows = gpu_.staged(op.from_rows);
    job.op.to_rows = gpu_.staged(op.to_rows);
    if (op.accumulate && !op.to_rows.empty()) chain_steps(op.to_rows, job);
    gpu_.launch(copy_kernel(op.from),
                over_runs(job.firsts.empty() ? op.count() : std::ssize(job.firsts), op.to.cols),
                job);
  }

  void run(const Fill& op) override { gpu_.launch(kernel::fill, over_runs(op.to), op); }

  void run(const ColumnSums& op) override {
    gpu_.begin();
    gpu_.add_column_sums(op.from, {}, op.sums);
  }

  void run(const Norm& op) override {
    gpu_.launch(kernel::norm, over_small_teams(op.x.size() / op.width(), op.width()), op);
  }

  void run(const NormBackward& op) override {
    gpu_.begin();
    // First, since dx may be dy.
    if (op.dweight) gpu_.add_column_sums(op.dy, op.normalized, op.dweight);
    if (op.dbias) gpu_.add_column_sums(op.dy, {}, op.dbias);
    if (op.dx)
      gpu_.launch(kernel::norm_backward, over_small_teams(op.dy.size() / op.width(), op.width()),
                  op);
  }

  void run(const RopeTable& op) override {
    gpu_.begin();
    gpu_.launch(kernel::rope_table, over_items(op.table.size() / 2),
                {gpu_.staged(op.positions), gpu_.staged(op.frequencies), op.table});
  }

  void run(const Rope& op) override {
    gpu_.launch(kernel::rope, over_runs(op.x.size() / op.head_size, op.table.cols / 2), op);
  }

  void run(const Attention& op) override {
    gpu_.begin();
    attend(gpu_, op);
  }

  void run(const AttentionBackward& op) override {
    gpu_.begin();
    attend_backward(gpu_, op);
  }

  void run(const Activation& op) override { gpu_.launch(kernel::activate, over_runs(op.x), op); }
  void run(const ActivationBackward& op) override {
    gpu_.launch(kernel::activate_backward, over_runs(op.x), op);
  }

  void run(const Dropout& op) override {
    gpu_.begin();
    Dropout job = op;
    job.token_keys = gpu_.staged(op.token_keys);
    gpu_.launch(kernel::drop_out, over_runs(op.from), job);
  }

  void run(const FoldLogits& op) override {
    gpu_.begin();
    FoldLogits job = op;
    job.labels = gpu_.staged(op.labels);
    gpu_.launch(kernel::fold_logits, over_teams(op.logits.rows, op.logits.cols), job);
  }

  void run(const FinishLogprobs& op) override {
    gpu_.begin();
    FinishLogprobs job = op;
    job.dlogprobs = gpu_.staged(op.dlogprobs);
    gpu_.launch(kernel::finish_logprobs,
                over_runs(op.state.rows, std::max<Index>(op.mixture.cols, 1)), job);
  }

  void run(const LogitGradient& op) override {
    gpu_.begin();
    LogitGradient job = op;
    job.labels = gpu_.staged(op.labels);
    job.dlogprobs = gpu_.staged(op.dlogprobs);
    gpu_.launch(kernel::logit_gradient, over_runs(op.logits), job);
  }

  void run(const SumSquares& op) override {
    // The same on every GPU, so that the sum is too.
    constexpr Index kMaxBlocks = 1024;
    gpu_.begin();
    const Index blocks = std::clamp<Index>(over_runs(op.values).blocks[0] / 4, 1, kMaxBlocks);
    const Matrix partials = gpu_.take(DType::F32, blocks, 1);
    gpu_.launch(kernel::square_partials, {{blocks, 1, 1}}, {op.values, partials});
    gpu_.add_partials({partials, op.sum, false});
  }

  void run(const Update& op) override {
    const auto single = [](double value) { return static_cast<float>(value); };
    const auto correction = [&](double beta) { return single(1 / (1 - std::pow(beta, op.step))); };
    gpu_.launch(
        kernel::update, over_runs(op.weights),
        {op, single(op.learning_rate), single(op.weight_decay), single(1 - op.beta1),
         single(1 - op.beta2), correction(op.beta1), correction(op.beta2), single(op.epsilon)});
  }

  ExpertOperations& experts() override { return *experts_; }
  RecurrentOperations& recurrence() override { return *recurrence_; }
  SamplingOperations& sampling() override { return *sampling_; }
  SelectionOperations& selection() override { return *selection_; }
  StreamOperations& streams() override { return *streams_; }

 private:
  // Steps that add to one row go to one thread, in their order.
  void chain_steps(Indices rows, RowCopy& job) {
    order_.resize(rows.size());
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::sort(order_, {}, [&](std::int32_t step) { return std::pair(rows[step], step); });
    firsts_.clear();
    next_.assign(rows.size(), -1);
    for (std::size_t i = 0; i < order_.size(); ++i) {
      if (i > 0 && rows[order_[i - 1]] == rows[order_[i]]) {
        next_[order_[i - 1]] = order_[i];
      } else {
        firsts_.push_back(order_[i]);
      }
    }
    job.firsts = gpu_.staged(Indices(firsts_));
    job.next = gpu_.staged(Indices(next_));
  }

  std::shared_ptr<Queue> queue_;
  Memory memory_;
  Launcher gpu_;
  std::unique_ptr<ExpertOperations> experts_ = make_experts(gpu_);
  std::unique_ptr<RecurrentOperations> recurrence_ = make_recurrence(gpu_);
  std::unique_ptr<SamplingOperations> sampling_ = make_sampling(gpu_);
  std::unique_ptr<SelectionOperations> selection_ = make_selection(gpu_);
  std::unique_ptr<StreamOperations> streams_ = make_streams(gpu_);
  std::vector<std::int32_t> order_;
  std::vector<std::int32_t> firsts_;
  std::vector<std::int32_t> next_;
};

}  // namespace

const std::shared_ptr<Queue>& queue_of(Backend& backend) {
  const auto* own = dynamic_cast<const CudaBackend*>(&backend);
  ensure(own != nullptr, "a CUDA backend");
  return own->queue();
}

}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(DType compute_type, const Gpu& gpu) {
  return std::make_unique<cuda::CudaBackend>(compute_type, gpu);
}

}  // namespace graft

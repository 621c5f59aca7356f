#include "backend/cpu/w8a8_matmul.h"

#include <cstring>

#include "backend/cpu/quantized_operands.h"

namespace graft::cpu {
namespace {

// Whole strips on every instruction set.
constexpr Index kTaskRows = 24;
// Weights pass through this much memory as floats.
constexpr Index kSlabBytes = 128 << 10;

Index group_count(Index depth) { return ceil_div(depth, Term::kW8A8Group); }

bool same_rows(const Matrix& one, const Matrix& other) {
  const auto key = [](const Matrix& a) { return std::tuple(a.data, a.rows, a.cols, a.row_stride); };
  return key(one) == key(other);
}

}  // namespace

W8A8MatmulRunner::W8A8MatmulRunner(Workers& workers, Isa isa)
    : workers_(workers),
      kernels_(w8a8_kernels(isa, workers.kernels.compute)),
      width_(workers.kernels.gemm.widest_panel),
      held_(workers.pool.size()) {}

Matmul W8A8MatmulRunner::take_from(const Matmul& op) {
  jobs_.clear();
  if (std::ranges::none_of(op.gemms, &Gemm::has_bytes)) return op;
  rest_.assign(op.gemms.begin(), op.gemms.end());
  for (Gemm& gemm : rest_) {
    if (gemm.has_bytes() && gemm.out.size() > 0) take(gemm);
  }
  return {rest_};
}

void W8A8MatmulRunner::take(Gemm& gemm) {
  Gemm own = gemm;
  own.term_count = 0;
  const int count = std::exchange(gemm.term_count, 0);
  for (const Term& term : std::span(gemm.term_list).first(count)) {
    const bool is_words = term.a.row_major() && (term.a.type == DType::F32 || term.a.cols % 2 == 0);
    if (term.a.cols > 0)
      (term.low_precision || is_words ? own : gemm).add(term.a, term.b, term.low_precision);
  }
  gemm.bias = {};
  if (gemm.term_count == 0) gemm.out = {};
  own.accumulate |= gemm.term_count > 0;
  jobs_.push_back({own});
}

Index W8A8MatmulRunner::strip_bytes(const Matrix& a) const {
  return group_count(a.cols) * kernels_.strip_group_bytes;
}

Index W8A8MatmulRunner::column_bytes(const Term& term) const {
  if (!term.low_precision) return float_bytes(term.a.type, term.a.cols);
  return group_count(term.a.cols) * kernels_.panel_group_bytes / kernels_.panel_cols;
}

void W8A8MatmulRunner::run() {
  if (jobs_.empty()) return;
  round_rows();
  Index all_cols = 0;
  for (const Job& job : jobs_) all_cols += job.gemm.out.cols;
  Index tasks = 0;
  Index max_bytes = 0;
  for (Job& job : jobs_) {
    const Matrix& out = job.gemm.out;
    Index bytes = 1;
    for (const Term& term : job.gemm.terms()) bytes += column_bytes(term);
    job.block_cols = workers_.block_cols(out.cols, bytes, all_cols, workers_.pool.size());
    job.first_task = tasks;
    tasks += ceil_div(out.cols, job.block_cols) * ceil_div(out.rows, kTaskRows);
    max_bytes = std::max(max_bytes, bytes * job.block_cols);
  }
  workers_.reserve_own(kSlabBytes + max_bytes);
  std::ranges::fill(held_, HeldBlock{});
  workers_.pool.run(
      tasks, [this](Index task, int worker) { run_task(task, worker); },
      ThreadPool::Order::Meeting);
}

void W8A8MatmulRunner::round_rows() {
  const Index rows = kernels_.strip_rows;
  const auto bytes_of = [&](const Matrix& a) { return ceil_div(a.rows, rows) * strip_bytes(a); };
  // Calls `body(a, its strips, the strips of an earlier term with the same rows or null)`. Queries,
  // keys and values have the same.
  const auto for_operands = [this](const auto& body) {
    const Matrix* last = nullptr;
    std::byte* const* last_strips = nullptr;
    for (Job& job : jobs_) {
      for (int i = 0; i < job.gemm.term_count; ++i) {
        const Term& term = job.gemm.term_list[i];
        if (!term.low_precision) continue;
        body(term.a, job.strips[i],
             last != nullptr && same_rows(*last, term.a) ? last_strips : nullptr);
        last = &term.a;
        last_strips = &job.strips[i];
      }
    }
  };
  Index bytes = 0;
  for_operands([&](const Matrix& a, std::byte*& /*strips*/, std::byte* const* same) {
    if (same == nullptr) bytes += bytes_of(a);
  });
  std::byte* memory = workers_.shared.reserve(bytes);
  for_operands([&](const Matrix& a, std::byte*& strips, std::byte* const* same) {
    strips = same != nullptr ? *same : std::exchange(memory, memory + bytes_of(a));
    if (same != nullptr) return;
    workers_.for_rows(ceil_div(a.rows, rows), rows * a.cols, [&](Index strip) {
      kernels_.round_strip(a.row_range(strip * rows, std::min(rows, a.rows - strip * rows)),
                           strips + strip * strip_bytes(a));
    });
  });
}

void W8A8MatmulRunner::round_block(const Matrix& b, std::byte* floats, std::byte* panels) const {
  const DType compute = workers_.kernels.compute;
  // A slab follows the order in which the weights are stored.
  const Index slab_cols = b.row_major() ? round_up(b.cols, width_) : width_;
  const Index slab_groups = kSlabBytes / float_bytes(compute, Term::kW8A8Group * slab_cols);
  const Index all_groups = group_count(b.rows);
  for (Index col = 0; col < b.cols; col += slab_cols) {
    for (Index first = 0; first < all_groups; first += slab_groups) {
      const Index groups = std::min(slab_groups, all_groups - first);
      const Index row = first * Term::kW8A8Group;
      const Matrix slab = b.block(row, std::min(groups * Term::kW8A8Group, b.rows - row), col,
                                  std::min(slab_cols, b.cols - col));
      const Panels wide = {floats, word_count(compute, groups * Term::kW8A8Group), width_};
      if (slab.size() < groups * Term::kW8A8Group * slab_cols) {
        std::memset(floats, 0, wide.bytes(slab_cols));
      }
      pack_any(workers_, slab, wide);
      for (Index panel = 0; panel < slab_cols / width_; ++panel) {
        const Index group = (col + panel * width_) / kernels_.panel_cols * all_groups + first;
        kernels_.round_panels(floats + panel * wide.panel_bytes(), groups,
                              panels + group * kernels_.panel_group_bytes,
                              all_groups * kernels_.panel_group_bytes);
      }
    }
  }
}

void W8A8MatmulRunner::run_task(Index task, int worker) {
  const Job& job = *(std::ranges::upper_bound(jobs_, task, {}, &Job::first_task) - 1);
  const Gemm& gemm = job.gemm;
  const Index chunks = ceil_div(gemm.out.rows, kTaskRows);
  const Index chunk = (task - job.first_task) % chunks;
  const Index col = (task - job.first_task) / chunks * job.block_cols;
  const Index cols = std::min(job.block_cols, gemm.out.cols - col);
  const bool packed = std::exchange(held_[worker].task, task - chunk) == task - chunk;

  std::byte* const floats = workers_.own(worker);
  std::array<Panels, Gemm::kMaxTerms> panels;
  std::byte* memory = floats + kSlabBytes;
  for (int i = 0; i < gemm.term_count; ++i) {
    const auto& [a, b, low_precision] = gemm.term_list[i];
    panels[i] = {memory, word_count(a.type, a.cols), kernels_.panel_cols};
    memory += round_up(cols, width_) * column_bytes(gemm.term_list[i]);
    if (packed) continue;
    if (low_precision) {
      round_block(b.col_range(col, cols), floats, panels[i].data);
    } else {
      pack_any(workers_, b.col_range(col, cols), panels[i]);
    }
  }

  const Index end = std::min((chunk + 1) * kTaskRows, gemm.out.rows);
  for (Index row = chunk * kTaskRows; row < end; row += kernels_.strip_rows) {
    const Matrix out = gemm.out.block(row, std::min(kernels_.strip_rows, end - row), col, cols);
    multiply_strip(job, panels, row,
                   {.out = out,
                    .alpha = gemm.alpha,
                    .addend = gemm.accumulate ? out : Matrix{},
                    .bias = gemm.bias.col_range(col, cols).floats()});
  }
}

void W8A8MatmulRunner::multiply_strip(const Job& job, std::span<const Panels> panels, Index row,
                                      const Epilogue& epilogue) const {
  std::array<W8A8Term, Gemm::kMaxTerms> bytes;
  std::array<PackedTerm, Gemm::kMaxTerms> floats;
  std::size_t byte_count = 0;
  std::size_t float_count = 0;
  for (int i = 0; i < job.gemm.term_count; ++i) {
    const Matrix& a = job.gemm.term_list[i].a;
    if (job.gemm.term_list[i].low_precision) {
      bytes[byte_count++] = {job.strips[i] + row / kernels_.strip_rows * strip_bytes(a),
                             panels[i].data, group_count(a.cols)};
    } else {
      floats[float_count++] = {Words::rows_of(a.row_range(row, epilogue.out.rows)), panels[i]};
    }
  }
  kernels_.multiply(std::span(bytes).first(byte_count), std::span(floats).first(float_count),
                    epilogue);
}

}  // namespace graft::cpu

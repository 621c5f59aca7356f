#include "backend/cpu/byte_matmul.h"

#include <cstring>

#include "backend/cpu/quantized_operands.h"

namespace graft::cpu {
namespace {

// Whole strips on every instruction set, whose sums fit the first cache.
constexpr Index kTaskRows = 48;
// Weights pass through floats this many values of each column at a time.
constexpr Index kSlabDepth = 8 * Term::kByteGroup;

Index group_count(Index depth) { return ceil_div(depth, Term::kByteGroup); }

bool same_rows(const Matrix& one, const Matrix& other) {
  const auto key = [](const Matrix& a) { return std::tuple(a.data, a.rows, a.cols, a.row_stride); };
  return key(one) == key(other);
}

}  // namespace

ByteMatmulRunner::ByteMatmulRunner(Workers& workers, Isa isa)
    : workers_(workers),
      kernels_(byte_kernels(isa, workers.kernels.compute)),
      width_(workers.kernels.product.widest_panel),
      held_(workers.pool.size()) {}

Matmul ByteMatmulRunner::take_from(const Matmul& op) {
  jobs_.clear();
  if (std::ranges::none_of(op.products, &Product::has_bytes)) return op;
  rest_.assign(op.products.begin(), op.products.end());
  for (Product& product : rest_) {
    if (product.has_bytes() && product.out.size() > 0) take(product);
  }
  return {rest_};
}

void ByteMatmulRunner::take(Product& product) {
  Product own = product;
  own.term_count = 0;
  const int count = std::exchange(product.term_count, 0);
  for (const Term& term : std::span(product.term_list).first(count)) {
    const bool is_words = term.a.row_major() && (term.a.type == DType::F32 || term.a.cols % 2 == 0);
    if (term.a.cols > 0)
      (term.in_bytes || is_words ? own : product).add(term.a, term.b, term.in_bytes);
  }
  product.bias = {};
  if (product.term_count == 0) product.out = {};
  own.accumulate |= product.term_count > 0;
  jobs_.push_back({own});
}

Index ByteMatmulRunner::strip_bytes(const Matrix& a) const {
  return group_count(a.cols) * kernels_.strip_group_bytes;
}

Index ByteMatmulRunner::panel_bytes(const Term& term) const {
  if (term.in_bytes) return group_count(term.a.cols) * kernels_.panel_group_bytes;
  return float_bytes(term.a.type, term.a.cols * width_);
}

void ByteMatmulRunner::run() {
  if (jobs_.empty()) return;
  round_rows();
  Index tasks = 0;
  Index most_bytes = 0;
  for (Job& job : jobs_) {
    job.first_task = tasks;
    tasks += ceil_div(job.product.out.cols, width_) * ceil_div(job.product.out.rows, kTaskRows);
    Index bytes = 0;
    for (const Term& term : job.product.terms()) bytes += panel_bytes(term);
    most_bytes = std::max(most_bytes, bytes);
  }
  workers_.reserve_own(float_bytes(DType::F32, kSlabDepth * width_) + most_bytes);
  std::ranges::fill(held_, HeldPanel{});
  workers_.pool.run(tasks, [this](Index task, int worker) { run_task(task, worker); });
}

void ByteMatmulRunner::round_rows() {
  const Index rows = kernels_.strip_rows;
  const auto bytes_of = [&](const Matrix& a) { return ceil_div(a.rows, rows) * strip_bytes(a); };
  // Calls `body(a, its strips, the strips of an earlier term with the same rows or null)`. Queries,
  // keys and values have the same.
  const auto for_operands = [this](const auto& body) {
    const Matrix* last = nullptr;
    std::byte* const* last_strips = nullptr;
    for (Job& job : jobs_) {
      for (int i = 0; i < job.product.term_count; ++i) {
        const Term& term = job.product.term_list[i];
        if (!term.in_bytes) continue;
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

void ByteMatmulRunner::pack(const Term& term, const Matrix& b, std::byte* floats,
                            std::byte* panel) const {
  const DType compute = workers_.kernels.compute;
  if (!term.in_bytes) return pack_any(workers_, b, {panel, word_count(compute, b.rows), width_});
  for (Index first = 0; first < b.rows; first += kSlabDepth) {
    const Index depth = std::min(kSlabDepth, b.rows - first);
    const Index groups = group_count(depth);
    if (b.cols < width_ || depth % Term::kByteGroup != 0) {
      std::memset(floats, 0, float_bytes(compute, groups * Term::kByteGroup * width_));
    }
    pack_any(workers_, b.row_range(first, depth), {floats, word_count(compute, depth), width_});
    kernels_.round_panel(floats, groups, panel + group_count(first) * kernels_.panel_group_bytes);
  }
}

void ByteMatmulRunner::run_task(Index task, int worker) {
  const Job& job = *(std::ranges::upper_bound(jobs_, task, {}, &Job::first_task) - 1);
  const Product& product = job.product;
  const Index chunks = ceil_div(product.out.rows, kTaskRows);
  const Index chunk = (task - job.first_task) % chunks;
  const Index row = chunk * kTaskRows;
  const Index col = (task - job.first_task) / chunks * width_;
  const Matrix out = product.out.block(row, std::min(kTaskRows, product.out.rows - row), col,
                                       std::min(width_, product.out.cols - col));
  const bool packed = std::exchange(held_[worker].task, task - chunk) == task - chunk;

  // The slab of floats is free once the panels are packed.
  std::byte* const floats = workers_.own(worker);
  const Matrix sums = Matrix::dense(floats, DType::F32, out.rows, width_).col_range(0, out.cols);
  std::array<std::byte*, Product::kMaxTerms> panels{};
  std::array<PackedTerm, Product::kMaxTerms> float_terms;
  std::size_t count = 0;
  std::byte* memory = floats + float_bytes(DType::F32, kSlabDepth * width_);
  for (int i = 0; i < product.term_count; ++i) {
    const Term& term = product.term_list[i];
    panels[i] = std::exchange(memory, memory + panel_bytes(term));
    if (!packed) pack(term, term.b.col_range(col, out.cols), floats, panels[i]);
    if (term.in_bytes) continue;
    float_terms[count++] = {Words::rows_of(term.a.row_range(row, out.rows)),
                            {panels[i], word_count(term.a.type, term.a.cols), width_}};
  }
  // The kernel adds to whole strips and panels, where stale bytes could be slow subnormal numbers.
  if (count == 0 || out.size() < kTaskRows * width_) {
    std::memset(floats, 0, float_bytes(DType::F32, kTaskRows * width_));
  }
  if (count > 0) workers_.kernels.product.multiply(std::span(float_terms).first(count), {sums});

  for (int i = 0; i < product.term_count; ++i) {
    const Term& term = product.term_list[i];
    for (Index at = 0; term.in_bytes && at < out.rows; at += kernels_.strip_rows) {
      kernels_.multiply(job.strips[i] + (row + at) / kernels_.strip_rows * strip_bytes(term.a),
                        panels[i], group_count(term.a.cols), sums.floats(at));
    }
  }
  workers_.kernels.product.finish(sums, {.out = out,
                                         .alpha = product.alpha,
                                         .addend = product.accumulate ? out : Matrix{},
                                         .bias = product.bias.col_range(col, out.cols).floats()});
}

}  // namespace graft::cpu

#include "backend/cpu/matmul.h"

#include <unistd.h>

#include <cstring>

namespace graft::cpu {
namespace {

// A whole number of tiles and of vectors, on every instruction set.
constexpr Index kChunkRows = 48;
constexpr Index kMinBlockCols = 64;
constexpr Index kMaxBlockCols = 512;
constexpr Index kSumsBytes = kChunkRows * kMaxBlockCols * 4;
// Up to here, reading `b` again for each row is quicker than packing it.
constexpr Index kUnpackedRows = 3;
// A longer sum is cut into passes, so that a tile's rows of `a` stay close.
Index kPassWords = getenv("PW") ? atoi(getenv("PW")) : 768;
// With one chunk of rows, `b` is used once. Short passes then keep it in the first cache.
Index kThinPassWords = getenv("TW") ? atoi(getenv("TW")) : 64;

Index second_cache_bytes() {
  if (getenv("L2")) return atoi(getenv("L2")) << 10;
  const Index bytes = ::sysconf(_SC_LEVEL2_CACHE_SIZE);
  return bytes > 0 ? bytes : 512 << 10;
}

// Packing favours a large `b`, and stores favour a row-major output. LoRA's dB = dY' u is
// therefore taken as its transpose, u' dY.
bool better_transposed(const Product& product) {
  const Matrix& out = product.out;
  if (out.type != DType::F32 || product.bias || product.term_count == 0) return false;
  if (out.cols <= kChunkRows && out.rows > kChunkRows) return !product.term_list[0].a.row_major();
  return !out.row_major() && out.rows > kChunkRows;
}

Product transposed(const Product& product) {
  Product result = product;
  result.out = product.out.transposed();
  for (int i = 0; i < product.term_count; ++i) {
    result.term_list[i] = {product.term_list[i].b.transposed(),
                           product.term_list[i].a.transposed()};
  }
  return result;
}

Index total_words(const Product& product, DType compute) {
  Index words = 0;
  for (const Term& term : product.terms()) words += word_count(compute, term.a.cols);
  return words;
}

void scatter(const Matrix& sums, const Product& product, const Matrix& out) {
  for (Index col = 0; col < out.cols; ++col) {
    auto* column = reinterpret_cast<float*>(out.at(0, col));
    for (Index row = 0; row < out.rows; ++row) {
      const float before = product.accumulate ? column[row] : 0;
      column[row] = before + product.alpha * sums.floats(row)[col];
    }
  }
}

}  // namespace

MatmulRunner::MatmulRunner(Workers& workers)
    : workers_(workers), block_bytes_(second_cache_bytes() / 2), held_(workers.pool.size()) {}

MatmulRunner::Plan MatmulRunner::make_plan(const Product& product) const {
  const DType compute = workers_.kernels.compute;
  Plan plan{.product = better_transposed(product) ? transposed(product) : product};
  const Matrix& out = plan.product.out;
  plan.chunks = ceil_div(out.rows, kChunkRows);
  plan.unpacked =
      out.rows <= kUnpackedRows && std::ranges::all_of(plan.product.terms(), [&](const Term& term) {
        return term.a.type == compute && term.a.row_major() && term.b.row_stride == 1;
      });

  const Index words = std::max<Index>(total_words(plan.product, compute), 1);
  const bool streams = plan.chunks == 1 && plan.product.term_list[0].b.row_major();
  // Passes of equal length, cut where a packed square ends.
  const Index passes = ceil_div(words, streams ? kThinPassWords : kPassWords);
  plan.pass_words = round_up(ceil_div(words, passes), 16);

  const Index held_words = plan.chunks == 1 ? plan.pass_words : words;
  Index cols = block_bytes_ / (held_words * kWordBytes);
  // Without chunks of rows to share out, each thread needs blocks of its own.
  if (plan.chunks == 1) cols = std::min(cols, out.cols / (2 * Index{workers_.pool.size()}));
  const Index panel = workers_.kernels.product.widest_panel;
  cols = std::clamp(cols / panel * panel, kMinBlockCols, kMaxBlockCols);
  plan.block_cols = round_up(ceil_div(out.cols, ceil_div(out.cols, cols)), panel);
  return plan;
}

Index MatmulRunner::packed_bytes(const Plan& plan) const {
  const Index words =
      plan.chunks == 1 ? plan.pass_words : total_words(plan.product, workers_.kernels.compute);
  return plan.unpacked ? 0 : words * plan.block_cols * kWordBytes;
}

void MatmulRunner::prepare_left_operands() {
  const DType compute = workers_.kernels.compute;
  const auto for_each_awkward = [&](const auto& body) {
    for (Plan& plan : plans_) {
      for (int i = 0; i < plan.product.term_count && !plan.unpacked; ++i) {
        const Matrix& a = plan.product.term_list[i].a;
        const bool whole_words = compute == DType::F32 || a.cols % 2 == 0;
        if (a.type != compute || !a.row_major() || !whole_words) body(a, plan.prepared[i]);
      }
    }
  };
  Index bytes = 0;
  for_each_awkward([&](const Matrix& a, Panels& panels) {
    panels.words = word_count(compute, a.cols);
    panels.width = std::min(kChunkRows, round_up(a.rows, workers_.kernels.product.lanes));
    bytes += panels.bytes(a.rows);
  });
  std::byte* memory = workers_.shared.reserve(bytes);
  for_each_awkward([&](const Matrix& a, Panels& panels) {
    panels.data = memory;
    memory += panels.bytes(a.rows);
    workers_.for_ranges(a.rows, kChunkRows, [&](Index row, Index rows) {
      Panels chunk = panels;
      chunk.data += row / kChunkRows * panels.panel_bytes();
      workers_.kernels.product.pack(a.row_range(row, rows).transposed(), chunk);
    });
  });
}

void MatmulRunner::run(const Matmul& op) {
  plans_.clear();
  Index tasks = 0;
  Index own_bytes = 0;
  for (const Product& product : op.products) {
    if (product.out.size() == 0) continue;
    Plan& plan = plans_.emplace_back(make_plan(product));
    plan.first_task = tasks;
    tasks += ceil_div(plan.product.out.cols, plan.block_cols) * plan.chunks;
    own_bytes = std::max(own_bytes, packed_bytes(plan));
  }
  prepare_left_operands();
  workers_.reserve_own(kSumsBytes + own_bytes);
  std::ranges::fill(held_, PackedBlock{});
  workers_.pool.run(tasks, [this](Index task, int worker) { run_task(task, worker); });
}

void MatmulRunner::run_task(Index task, int worker) {
  const Plan& plan = *(std::ranges::upper_bound(plans_, task, {}, &Plan::first_task) - 1);
  const Product& product = plan.product;
  const Index chunk = (task - plan.first_task) % plan.chunks;
  const Index row = chunk * kChunkRows;
  const Index col = (task - plan.first_task) / plan.chunks * plan.block_cols;
  const Matrix out = product.out.block(row, std::min(kChunkRows, product.out.rows - row), col,
                                       std::min(plan.block_cols, product.out.cols - col));
  const Matrix sums = Matrix::dense(workers_.own(worker), DType::F32, out.rows, out.cols);

  Epilogue last{.out = sums};
  if (out.row_major()) {
    last = {.out = out,
            .alpha = product.alpha,
            .addend = product.accumulate ? out : Matrix{},
            .bias = product.bias ? product.bias.floats() + col : nullptr};
  }
  if (plan.unpacked) {
    std::memset(sums.data, 0, sums.size() * 4);
    for (const Term& term : product.terms()) {
      workers_.kernels.product.add_dots({term.a, term.b.col_range(col, out.cols)}, sums);
    }
    workers_.kernels.product.finish(sums, last);
  } else {
    const bool pack = std::exchange(held_[worker].task, task - chunk) != task - chunk;
    multiply_in_passes(plan, chunk, col, pack, workers_.own(worker) + kSumsBytes, sums, last);
  }
  if (!out.row_major()) scatter(sums, product, out);
}

void MatmulRunner::multiply_in_passes(const Plan& plan, Index chunk, Index col, bool pack,
                                      std::byte* memory, const Matrix& sums, Epilogue last) const {
  const ProductKernels& kernels = workers_.kernels.product;
  const DType compute = workers_.kernels.compute;
  const Index word_depth = compute == DType::F32 ? 1 : 2;
  const Index width = kernels.panel_width(sums.cols);
  std::array<PackedTerm, Product::kMaxTerms> pass;
  std::size_t pass_terms = 0;
  Index room = plan.pass_words;
  std::byte* free = memory;

  for (int i = 0; i < plan.product.term_count; ++i) {
    const Term& term = plan.product.term_list[i];
    const Words a = plan.prepared[i].data
                        ? plan.prepared[i].as_left(chunk)
                        : Words::rows_of(term.a.row_range(chunk * kChunkRows, sums.rows));
    const Index words = word_count(compute, term.a.cols);
    for (Index word = 0; word < words;) {
      if (room == 0) {
        kernels.multiply(std::span(pass).first(pass_terms),
                         {.out = sums, .alpha = last.alpha, .addend = last.addend});
        last.addend = sums;
        pass_terms = 0;
        room = plan.pass_words;
        if (plan.chunks == 1) free = memory;
      }
      const Panels b = {free, std::min(room, words - word), width};
      const Index first = word * word_depth;
      const Index depth = std::min(b.words * word_depth, term.b.rows - first);
      if (pack) kernels.pack(term.b.block(first, depth, col, sums.cols), b);
      pass[pass_terms++] = {{a.data + word * a.word_stride, a.row_stride, a.word_stride}, b};
      free += b.bytes(sums.cols);
      room -= b.words;
      word += b.words;
    }
  }
  kernels.multiply(std::span(pass).first(pass_terms), last);
}

}  // namespace graft::cpu

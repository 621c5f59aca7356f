#include "backend/cpu/matmul.h"

#include <cstring>

#include "backend/cpu/quantized_operands.h"

namespace graft::cpu {
namespace {

// A whole number of tiles and of vectors, on every instruction set.
constexpr Index kChunkRows = 48;
constexpr Index kSumsBytes = kChunkRows * kMaxBlockCols * 4;
// Up to here, reading `b` again for each row is quicker than packing it.
constexpr Index kUnpackedRows = 3;
// A longer sum is cut into slabs, so that a tile's rows of `a` stay in the first cache and a block
// of `b` in the second.
constexpr Index kSlabWords = 800;
// With one chunk of rows, `b` is used once. Thin slabs then keep it in the first cache.
constexpr Index kThinSlabWords = 64;
// Weights on the left are read once, and best in long runs.
constexpr Index kStreamedSlabWords = 2048;

bool is_read_in_place(const Matrix& a, DType compute) {
  return a.type == compute && a.row_major() && (compute == DType::F32 || a.cols % 2 == 0);
}

// For a few tokens, packing the weights would cost more than multiplying by them. As the left
// operand of the transposed GEMM, they are read where they lie. The tokens then fill whole
// vectors, and more than half a vector of padding undoes the gain.
bool streams_weights(const Gemm& gemm, const Kernels& kernels) {
  const Matrix& out = gemm.out;
  const Index lanes = kernels.gemm.lanes;
  const bool suits = out.rows > kUnpackedRows && out.rows <= kChunkRows &&
                     round_up(out.rows, lanes) - out.rows <= lanes / 2;
  return suits && out.cols > kChunkRows && out.row_major() && gemm.term_count > 0 &&
         is_read_in_place(gemm.term_list[0].b.transposed(), kernels.compute);
}

// Packing favours a large `b`, and stores favour a row-major output. LoRA's dB = dY' u is
// therefore taken as its transpose, u' dY.
bool better_transposed(const Gemm& gemm) {
  const Matrix& out = gemm.out;
  if (out.type != DType::F32 || gemm.bias || gemm.term_count == 0) return false;
  if (out.cols <= kChunkRows && out.rows > kChunkRows) return !gemm.term_list[0].a.row_major();
  return !out.row_major() && out.rows > kChunkRows;
}

Gemm transposed(const Gemm& gemm) {
  Gemm result = gemm;
  result.out = gemm.out.transposed();
  for (int i = 0; i < gemm.term_count; ++i) {
    result.term_list[i] = {gemm.term_list[i].b.transposed(), gemm.term_list[i].a.transposed()};
  }
  return result;
}

Index total_words(const Gemm& gemm, DType compute) {
  Index words = 0;
  for (const Term& term : gemm.terms()) words += word_count(compute, term.a.cols);
  return words;
}

// Ends a GEMM whose output is column-major. `epilogue` is for the transpose of `sums`.
void finish_transposed(const GemmKernels& kernels, const Matrix& sums, const Epilogue& epilogue) {
  constexpr Index kCols = 16;
  std::array<float, kCols * kChunkRows> turned;
  for (Index first = 0; first < sums.cols; first += kCols) {
    const Index cols = std::min(kCols, sums.cols - first);
    for (Index row = 0; row < sums.rows; ++row) {
      const float* from = sums.floats(row) + first;
      for (Index col = 0; col < cols; ++col) turned[col * sums.rows + row] = from[col];
    }
    Epilogue part = epilogue;
    part.out = epilogue.out.row_range(first, cols);
    if (part.addend) part.addend = part.out;
    kernels.finish(Matrix::dense(turned.data(), DType::F32, cols, sums.rows), part);
  }
}

Epilogue epilogue_of(const Gemm& gemm, const Matrix& out, Index col) {
  return {.out = out,
          .alpha = gemm.alpha,
          .addend = gemm.accumulate ? out : Matrix{},
          .bias = gemm.bias ? gemm.bias.floats() + col : nullptr};
}

}  // namespace

MatmulRunner::MatmulRunner(Workers& workers) : workers_(workers), held_(workers.pool.size()) {
  constexpr std::size_t kUsualGemms = 16;
  plans_.reserve(kUsualGemms);
}

MatmulRunner::Plan MatmulRunner::make_plan(const Gemm& gemm, Index all_cols) const {
  const DType compute = workers_.kernels.compute;
  const bool streamed = streams_weights(gemm, workers_.kernels);
  Plan plan{.gemm = streamed || better_transposed(gemm) ? transposed(gemm) : gemm,
            .streamed = streamed};
  const Matrix& out = plan.gemm.out;
  plan.chunks = ceil_div(out.rows, kChunkRows);
  plan.unpacked =
      out.rows <= kUnpackedRows && std::ranges::all_of(plan.gemm.terms(), [&](const Term& term) {
        return term.a.type == compute && term.a.row_major() && term.b.row_stride == 1;
      });

  const Index words = std::max<Index>(total_words(plan.gemm, compute), 1);
  const bool thin = plan.chunks == 1 && plan.gemm.term_list[0].b.row_major();
  const Index deepest = thin ? kThinSlabWords : kSlabWords;
  // Slabs of equal depth, cut where a packed square ends.
  const Index slabs = ceil_div(words, streamed ? kStreamedSlabWords : deepest);
  plan.slab_words = round_up(ceil_div(words, slabs), 16);
  plan.slabs = ceil_div(words, plan.slab_words);

  // Without chunks of rows to share out, each thread needs blocks of its own.
  const Index threads = workers_.pool.size();
  const Index column_bytes = plan.slab_words * kWordBytes;
  plan.block_cols = plan.chunks == 1
                        ? workers_.block_cols(out.cols, column_bytes, out.cols, 2 * threads)
                        : workers_.block_cols(out.cols, column_bytes, all_cols, threads);
  return plan;
}

void MatmulRunner::prepare_shared_memory() {
  const DType compute = workers_.kernels.compute;
  const auto for_each_awkward = [&](const auto& body) {
    for (Plan& plan : plans_) {
      for (int i = 0; i < plan.gemm.term_count && !plan.unpacked; ++i) {
        const Matrix& a = plan.gemm.term_list[i].a;
        if (!is_read_in_place(a, compute)) body(a, plan.prepared[i]);
      }
    }
  };
  const auto partial_bytes = [](const Plan& plan) {
    const Matrix& out = plan.gemm.out;
    const bool in_place = plan.rounds() == 1 || (out.type == DType::F32 && out.row_major());
    return in_place ? 0 : round_up(storage_bytes(DType::F32, out.size()), 64);
  };
  Index bytes = 0;
  for (const Plan& plan : plans_) bytes += partial_bytes(plan);
  for_each_awkward([&](const Matrix& a, Panels& panels) {
    panels.words = word_count(compute, a.cols);
    panels.width = std::min(kChunkRows, round_up(a.rows, workers_.kernels.gemm.lanes));
    bytes += panels.bytes(a.rows);
  });

  std::byte* memory = workers_.shared.reserve(bytes);
  for (Plan& plan : plans_) {
    const Matrix& out = plan.gemm.out;
    const Index own = partial_bytes(plan);
    plan.partial = own > 0 ? Matrix::dense(memory, DType::F32, out.rows, out.cols) : out;
    memory += own;
  }
  for_each_awkward([&](const Matrix& a, Panels& panels) {
    panels.data = memory;
    memory += panels.bytes(a.rows);
    workers_.for_ranges(a.rows, kChunkRows, [&](Index row, Index rows) {
      Panels chunk = panels;
      chunk.data += row / kChunkRows * panels.panel_bytes();
      pack_any(workers_, a.row_range(row, rows).transposed(), chunk);
    });
  });
}

void MatmulRunner::run(const Matmul& op) {
  plans_.clear();
  Index all_cols = 0;
  for (const Gemm& gemm : op.gemms) all_cols += gemm.out.cols;
  Index packed_words = 0;
  for (const Gemm& gemm : op.gemms) {
    if (gemm.out.size() == 0) continue;
    const Plan& plan = plans_.emplace_back(make_plan(gemm, all_cols));
    packed_words = std::max(packed_words, plan.slab_words * plan.block_cols);
  }
  prepare_shared_memory();
  workers_.reserve_own(kSumsBytes + packed_words * kWordBytes);
  for (Index round = 0; !plans_.empty();) {
    Index tasks = 0;
    for (Plan& plan : plans_) {
      plan.first_task = tasks;
      tasks += ceil_div(plan.gemm.out.cols, plan.block_cols) * plan.chunks;
    }
    std::ranges::fill(held_, PackedBlock{});
    // Weights that are used once arrive soonest in the order of their addresses.
    workers_.pool.run(
        tasks, [&](Index task, int worker) { run_task(round, task, worker); },
        plans_[0].chunks > 1 && !plans_[0].streamed ? ThreadPool::Order::Meeting
                                                    : ThreadPool::Order::Rising);
    ++round;
    std::erase_if(plans_, [round](const Plan& plan) { return plan.rounds() == round; });
  }
}

void MatmulRunner::run_task(Index round, Index task, int worker) {
  const Plan& plan = *(std::ranges::upper_bound(plans_, task, {}, &Plan::first_task) - 1);
  const Gemm& gemm = plan.gemm;
  const GemmKernels& kernels = workers_.kernels.gemm;
  const Index chunk = (task - plan.first_task) % plan.chunks;
  const Index row = chunk * kChunkRows;
  const Index col = (task - plan.first_task) / plan.chunks * plan.block_cols;
  const Matrix out = gemm.out.block(row, std::min(kChunkRows, gemm.out.rows - row), col,
                                    std::min(plan.block_cols, gemm.out.cols - col));
  const Matrix sums = plan.rounds() > 1
                          ? plan.partial.block(row, out.rows, col, out.cols)
                          : Matrix::dense(workers_.own(worker), DType::F32, out.rows, out.cols);
  const Epilogue whole = out.row_major() ? epilogue_of(gemm, out, col) : Epilogue{.out = sums};

  if (plan.unpacked) {
    std::memset(sums.data, 0, sums.size() * 4);
    for (const auto& [a, b, low_precision] : gemm.terms()) {
      add_dots_any(workers_, {a, b.col_range(col, out.cols)}, sums);
    }
    kernels.finish(sums, whole);
  } else {
    const Block block = {.chunk = chunk,
                         .col = col,
                         .memory = workers_.own(worker) + kSumsBytes,
                         .packed = std::exchange(held_[worker].task, task - chunk) == task - chunk};
    for (Index slab = round; slab < plan.slabs; slab += plan.rounds()) {
      Epilogue part = slab + 1 == plan.slabs ? whole : Epilogue{.out = sums, .alpha = whole.alpha};
      part.addend = slab == 0 ? whole.addend : sums;
      multiply_slab(plan, slab, block, part);
    }
  }
  if (!out.row_major() && round + 1 == plan.rounds()) {
    finish_transposed(kernels, sums, epilogue_of(gemm, out.transposed(), row));
  }
}

void MatmulRunner::multiply_slab(const Plan& plan, Index slab, const Block& block,
                                 const Epilogue& epilogue) const {
  const GemmKernels& kernels = workers_.kernels.gemm;
  const DType compute = workers_.kernels.compute;
  const Index word_depth = compute == DType::F32 ? 1 : 2;
  const Matrix& out = epilogue.out;
  std::array<PackedTerm, Gemm::kMaxTerms> terms;
  std::size_t count = 0;
  std::byte* memory = block.memory;

  // The slab's start, counted from the start of each term in turn.
  Index start = slab * plan.slab_words;
  for (int i = 0; i < plan.gemm.term_count; ++i) {
    const Term& term = plan.gemm.term_list[i];
    const Index words = word_count(compute, term.a.cols);
    const Index first = std::max<Index>(start, 0);
    const Panels b = {memory, std::min(start + plan.slab_words, words) - first,
                      kernels.panel_width(out.cols)};
    start -= words;
    if (b.words <= 0) continue;
    if (!block.packed) {
      const Index depth = std::min(b.words * word_depth, term.b.rows - first * word_depth);
      pack_any(workers_, term.b.block(first * word_depth, depth, block.col, out.cols), b);
    }
    const Words a = plan.prepared[i].data
                        ? plan.prepared[i].as_left(block.chunk)
                        : Words::rows_of(term.a.row_range(block.chunk * kChunkRows, out.rows));
    terms[count++] = {{a.data + first * a.word_stride, a.row_stride, a.word_stride}, b};
    memory += b.bytes(out.cols);
  }
  kernels.multiply(std::span(terms).first(count), epilogue);
}

}  // namespace graft::cpu

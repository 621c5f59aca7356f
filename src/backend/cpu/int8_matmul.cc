#include "backend/cpu/int8_matmul.h"

#include <cstring>

#include "tensor/blocks.h"

namespace graft::cpu {
namespace {

// Up to here, reading the weights as stored beats tiles or, where there are none, floats.
constexpr Index kRowsBeforeTiles = 2;
constexpr Index kRowsBeforeFloats = 8;
// This many rows are rounded at a time.
constexpr Index kRowsInHand = 512;
// Each chunk of rows unpacks the weights anew.
constexpr Index kMinChunkRows = 64;

bool suits_int8(const Term& term) {
  const auto& [a, b, low_precision] = term;
  if (!is_quantized(b.type) || !is_self_contained(b.type)) return false;
  const Index block = block_values(b.type);
  return a.row_major() && b.row_stride == 1 && b.rows > 0 && b.rows % block == 0 &&
         b.offset % block == 0 && b.col_stride % block == 0;
}

Index group_size(DType type) {
  return blocks::with_layout(type, []<class Block>(blocks::Tag<Block>) { return Block::kGroup; });
}

bool round_alike(const Term& one, const Term& other) {
  const auto key = [](const Term& term) {
    return std::tuple(term.a.data, term.a.rows, term.a.cols, term.a.row_stride, term.b.type);
  };
  return key(one) == key(other);
}

}  // namespace

Index Int8MatmulRunner::Job::rounded_bytes() const {
  const Index factors = storage_bytes(DType::F32, 2 * a.size() / group_size(term.b.type));
  return round_up(tiles ? strips.bytes(a.cols) : a.size() + factors, 64);
}

Matmul Int8MatmulRunner::take_from(const Matmul& op) {
  jobs_.clear();
  rest_.assign(op.gemms.begin(), op.gemms.end());
  for (Gemm& gemm : rest_) {
    if (take(gemm) && gemm.term_count == 0) gemm.out = {};
  }
  return {rest_};
}

bool Int8MatmulRunner::take(Gemm& gemm) {
  const Matrix& out = gemm.out;
  const std::span<Term> terms = std::span(gemm.term_list).first(gemm.term_count);
  const auto term = std::ranges::find_if(terms, suits_int8);
  if (term == terms.end() || !out.row_major() || out.size() == 0) return false;
  const Int8Tiles tiles =
      out.rows > kRowsBeforeTiles ? int8_tiles(isa_, term->b.type) : Int8Tiles{};
  if (!tiles && out.rows > kRowsBeforeFloats) return false;
  jobs_.push_back({.term = *term,
                   .epilogue = {.out = out,
                                .alpha = gemm.alpha,
                                .addend = gemm.accumulate || terms.size() > 1 ? out : Matrix{},
                                .bias = std::exchange(gemm.bias, {}).floats()},
                   .tiles = tiles});
  std::copy(term + 1, terms.end(), term);
  --gemm.term_count;
  return true;
}

void Int8MatmulRunner::run() {
  workers_.reserve_own(storage_bytes(DType::F32, kRowsInHand * kInt8PanelCols));
  for (Index first_row = 0; !jobs_.empty();) {
    round_rows(first_row);
    Index panels = 0;
    for (const Job& job : jobs_) panels += job.panels();
    Index chunk_rows = kRowsInHand;
    while (chunk_rows > kMinChunkRows &&
           panels * (kRowsInHand / chunk_rows) < 8 * Index{workers_.pool.size()}) {
      chunk_rows /= 2;
    }
    Index tasks = 0;
    for (Job& job : jobs_) {
      job.first_task = tasks;
      tasks += job.panels() * ceil_div(job.a.rows, chunk_rows);
    }
    workers_.pool.run(tasks, [&](Index task, int worker) {
      const Job& job = *(std::ranges::upper_bound(jobs_, task, {}, &Job::first_task) - 1);
      run_task(job, first_row, chunk_rows, task - job.first_task, workers_.own(worker));
    });
    first_row += kRowsInHand;
    std::erase_if(jobs_, [first_row](const Job& job) { return job.term.a.rows <= first_row; });
  }
}

void Int8MatmulRunner::round_rows(Index first_row) {
  Index bytes = 0;
  for (Job& job : jobs_) {
    job.a = job.term.a.row_range(first_row, std::min(kRowsInHand, job.term.a.rows - first_row));
    job.strips = {nullptr, ceil_div(job.a.rows, kInt8StripRows), job.tiles.cell_bytes};
    bytes += job.rounded_bytes();
  }
  std::byte* memory = workers_.shared.reserve(bytes);
  for (Job& job : jobs_) {
    // Queries, keys and values read the same rows.
    const Job& first = *std::ranges::find_if(
        jobs_, [&job](const Job& other) { return round_alike(job.term, other.term); });
    if (&first == &job) round_into(job, std::exchange(memory, memory + job.rounded_bytes()));
    job.rows = first.rows;
    job.strips = first.strips;
  }
}

void Int8MatmulRunner::round_into(Job& job, std::byte* memory) {
  const Matrix& a = job.a;
  if (job.tiles) {
    job.strips.data = memory;
    workers_.for_rows(job.strips.strips, 2 * kInt8StripRows * a.cols,
                      [&](Index strip) { job.tiles.round(a, strip, job.strips); });
    return;
  }
  const Index group = group_size(job.term.b.type);
  auto* scales = reinterpret_cast<float*>(memory + a.size());
  job.rows = {.rows = a.rows,
              .depth = a.cols,
              .codes = reinterpret_cast<std::int8_t*>(memory),
              .scales = scales,
              .sums = scales + a.size() / group};
  workers_.quantized.round_to_int8(a, group, job.rows);
}

void Int8MatmulRunner::run_task(const Job& job, Index first_row, Index chunk_rows, Index task,
                                std::byte* memory) {
  const Index row = task / job.panels() * chunk_rows;
  const Index col = task % job.panels() * kInt8PanelCols;
  const Index rows = std::min(chunk_rows, job.a.rows - row);
  const Matrix b = job.term.b.col_range(col, std::min(kInt8PanelCols, job.term.b.cols - col));
  const Matrix sums = Matrix::dense(memory, DType::F32, rows, kInt8PanelCols).col_range(0, b.cols);
  std::memset(memory, 0,
              storage_bytes(DType::F32, round_up(rows, kInt8StripRows) * kInt8PanelCols));
  if (job.tiles) {
    job.tiles.multiply(job.strips, row / kInt8StripRows, b, sums);
  } else {
    workers_.quantized.add_int8_dots(job.rows, b, sums);
  }
  Epilogue own = job.epilogue;
  own.out = own.out.block(first_row + row, rows, col, b.cols);
  if (own.addend) own.addend = own.out;
  if (own.bias != nullptr) own.bias += col;
  workers_.kernels.gemm.finish(sums, own);
}

}  // namespace graft::cpu

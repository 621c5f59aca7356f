#pragma once

#include <vector>

#include "backend/cpu/kernels/int8_tiles.h"
#include "backend/cpu/workers.h"

namespace graft::cpu {

/// Multiplies by the transposes of weights in GGUF's block types, with the activations rounded to
/// bytes. A few rows meet the weights as they are stored, and more meet them in tiles.
class Int8MatmulRunner {
 public:
  Int8MatmulRunner(Workers& workers, Isa isa) : workers_(workers), isa_(isa) {}

  /// Takes one term of each GEMM that has one to suit, and gives back the rest. Those must run
  /// first: an adapter's term is the small one, and loses least by being stored in between.
  Matmul take_from(const Matmul& op);
  void run();

 private:
  struct Job {
    Term term;
    Epilogue epilogue;
    /// Empty for a few rows.
    Int8Tiles tiles;

    // For the rows in hand.
    Matrix a;
    Int8Rows rows;
    Int8Strips strips;
    Index first_task = 0;

    Index panels() const { return ceil_div(term.b.cols, kInt8PanelCols); }
    Index rounded_bytes() const;
  };

  bool take(Gemm& gemm);
  void round_rows(Index first_row);
  void round_into(Job& job, std::byte* memory);
  void run_task(const Job& job, Index first_row, Index chunk_rows, Index task, std::byte* memory);

  Workers& workers_;
  Isa isa_;
  std::vector<Job> jobs_;
  std::vector<Gemm> rest_;
};

}  // namespace graft::cpu

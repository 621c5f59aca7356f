#pragma once

#include <vector>

#include "backend/cpu/kernels/byte_products.h"
#include "backend/cpu/workers.h"

namespace graft::cpu {

/// Runs the products that have terms in bytes. A worker rounds one panel of each `b` into its
/// second-level cache, and runs rows past it. The float terms, which are LoRA's, start the same
/// sums, so the output is written once.
class ByteMatmulRunner {
 public:
  ByteMatmulRunner(Workers& workers, Isa isa);

  /// Takes what it can, and gives back the rest, which must run first.
  Matmul take_from(const Matmul& op);
  void run();

 private:
  struct Job {
    Product product;
    /// The rounded `a` of each term in bytes.
    std::array<std::byte*, Product::kMaxTerms> strips{};
    Index first_task = 0;
  };

  struct alignas(64) HeldPanel {
    /// The first task of the panel that a worker holds.
    Index task = -1;
  };

  void take(Product& product);
  Index strip_bytes(const Matrix& a) const;
  Index panel_bytes(const Term& term) const;
  void round_rows();
  void pack(const Term& term, const Matrix& b, std::byte* floats, std::byte* panel) const;
  void run_task(Index task, int worker);

  Workers& workers_;
  const ByteKernels kernels_;
  const Index width_;
  std::vector<Job> jobs_;
  std::vector<Product> rest_;
  std::vector<HeldPanel> held_;
};

}  // namespace graft::cpu

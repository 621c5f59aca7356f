#pragma once

#include <deque>
#include <vector>

#include "backend/checks.h"
#include "backend/device_tensor.h"
#include "backend/experts.h"
#include "backend/recurrence.h"
#include "backend/selection.h"
#include "backend/streams.h"

namespace graft::self_test {

/// Gives a case its matrices on one backend, with the same values each time. Outputs start as
/// random as inputs, so that an operation which does nothing is found out.
class Bench {
 public:
  /// `size` is 1 for the quick cases.
  Bench(Backend& backend, Index size)
      : compute(backend.compute_type()), backend_(backend), size_(size) {}

  /// An awkward number that grows with the size.
  Index scaled(Index count) const { return count * size_; }

  /// Uniform in [-reach, reach).
  Matrix matrix(DType type, Index rows, Index cols, double reach = 1);
  Matrix values(Index rows, Index cols) { return matrix(compute, rows, cols); }
  Matrix f32(Index rows, Index cols, double reach = 1) {
    return matrix(DType::F32, rows, cols, reach);
  }
  Matrix like(const Matrix& m) { return matrix(m.type, m.rows, m.cols); }
  /// Each is 1 or -1.
  Matrix signs(Index rows, Index cols);
  /// Zeroed, and compared bit for bit.
  Matrix words(Index rows, Index cols);
  Integers integers(Index count);
  /// Of any type, for reading only. Rows are whole blocks.
  Matrix weight(DType type, Index rows, Index cols);

  /// Spans of these lengths, which last as long as the bench. With `pasts` they get pages, one run
  /// of them for each, and states.
  std::span<const Span> spans(const std::vector<Index>& lengths,
                              const std::vector<Index>& pasts = {});
  Index cache_rows() const { return pages_used_ * kPageTokens; }

  template <class Op>
  void run(const Op& op) {
    check(op, compute);
    backend_.run(op);
  }
  void run(const Gemm& gemm) { run(Matmul{{&gemm, 1}}); }

  void upload(std::span<const float> from, const Matrix& to) { backend_.upload(from, to); }

  /// See Finding::error. Both must have been through the same case.
  double error_against(Bench& reference);

  const DType compute;

 private:
  struct Held {
    Buffer memory;
    Matrix matrix;
    bool is_exact = false;
  };

  std::vector<float> draw(Index count, double reach);
  std::span<const std::byte> keep_encoded(DType type, std::span<const float> values);

  Backend& backend_;
  Index size_;
  Random random_{1};
  std::deque<std::vector<std::byte>> stored_;
  std::vector<DeviceTensor> weights_;
  std::vector<Held> held_;
  std::deque<std::vector<Span>> spans_;
  std::deque<std::vector<std::int32_t>> pages_;
  Index pages_used_ = 0;
};

struct Case {
  const char* operations;
  void (*run)(Bench&);
};

std::span<const Case> core_cases();
std::span<const Case> family_cases();
std::span<const Case> serving_cases();

}  // namespace graft::self_test

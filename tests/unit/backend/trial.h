#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/checks.h"
#include "base/function_ref.h"
#include "base/random.h"

namespace graft::testing {

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// The largest relative error of one rounding.
inline constexpr double kRoundF32 = 0x1p-24;
inline constexpr double kRoundBf16 = 0x1p-8;

/// How far an f32 result may be from the exact one before it is stored. The default is not at all.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

/// For memory that an operation may use as it likes.
inline constexpr Tolerance kAnyValue{.absolute = kInfinity};

/// For the sum of `count` terms of either sign, each within 1. The partial sums stay within about
/// sqrt(count) and their roundings add up like a random walk: 4 is over ten standard deviations.
inline Tolerance sum_of(Index count) { return {4 * kRoundF32 * static_cast<double>(count + 2)}; }

struct Output {
  const char* name = "";
  Matrix matrix;  // may be absent
  Tolerance tolerance;
};

struct Storage {
  bool column_major = false;
  /// Unused elements between one row, or column, and the next.
  Index gap = 3;
  /// At an odd address, as a tensor in a file may be.
  bool unaligned = false;
};

float get(const Matrix& m, Index row, Index col);
void set(const Matrix& m, Index row, Index col, float value);

/// The matrices of one test case. NaN lies before each and in its gaps, and after it comes a page
/// that cannot be touched, so a stray read shows as surely as a stray write.
class Trial {
 public:
  explicit Trial(DType compute);

  /// All NaN, so that a result cannot depend on what its memory held.
  Matrix blank(DType type, Index rows, Index cols, Storage storage = {});
  /// Uniform in [-1, 1).
  Matrix random(DType type, Index rows, Index cols, Storage storage = {});
  Matrix random_vector(Index size) { return random(DType::F32, 1, size); }
  void randomize(const Matrix& m, double low = -1, double high = 1);
  /// `count` different numbers below `limit`, in no order.
  std::vector<std::int32_t> distinct(Index count, Index limit);

  /// Runs `op` on the reference backend.
  template <class Op>
  void run(const Op& op) {
    check(op, compute_);
    reference_->run(op);
  }

  /// Expects each contender to give the reference's outputs and to
  /// change nothing else, and to give the same bits twice. Where the reference
  /// is not finite, any such value will do. Leaves the reference's results for the next operation.
  template <class Op>
  void compare(const Op& op, const std::vector<Output>& outputs) {
    check(op, compute_);
    compare_runs([&](Backend& backend) { backend.run(op); }, outputs);
  }

  /// The same for several operations in a row.
  void compare_runs(FunctionRef<void(Backend&)> action, const std::vector<Output>& outputs);

 private:
  struct Region {
    Buffer memory;
    std::span<std::byte> bytes;
    Buffer mapping;
  };
  using Snapshot = std::vector<std::vector<std::byte>>;

  Snapshot save() const;
  void restore(const Snapshot& snapshot);
  bool holds(const Snapshot& snapshot) const;

  DType compute_;
  std::unique_ptr<Backend> reference_;
  std::vector<Region> regions_;
  Random random_{1};
};

/// Tests of the contenders, run once for each compute type. Each reports its first failure only,
/// so cases go from small to large.
class BackendTest : public ::testing::TestWithParam<DType> {
 protected:
  static DType compute() { return GetParam(); }
};

}  // namespace graft::testing

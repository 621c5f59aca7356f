// Term::low_precision on Hopper, against the reference on factors that a scalar loop has rounded.

#include <fmt/core.h>

#include <cmath>

#include "backend/contenders.h"
#include "backend/gpu.h"
#include "backend/trial.h"

namespace graft::testing {
namespace {

constexpr DType kBf16 = DType::BF16;
constexpr Storage kAligned{.gap = 8};

/// E4M3 has three bits after its leading one, down to 2^-6.
float as_e4m3(float value, float largest) {
  if (!std::isfinite(largest)) return kNan;
  if (value == 0) return 0;
  const int last_bit = std::max(std::ilogb(value), std::ilogb(largest) - 7 - 6) - 3;
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_bit)), last_bit);
}

/// The same GEMM with its low-precision terms already rounded.
Gemm rounded(Trial& trial, Gemm gemm) {
  std::array<std::vector<std::pair<Matrix, Matrix>>, 2> sides;
  for (Term& term : std::span(gemm.term_list).first(gemm.term_count)) {
    if (!term.low_precision) continue;
    const Term copy{trial.blank(kBf16, term.a.rows, term.a.cols),
                    trial.blank(kBf16, term.b.rows, term.b.cols)};
    sides[0].emplace_back(term.a, copy.a);
    sides[1].emplace_back(term.b.transposed(), copy.b.transposed());
    term = copy;
  }
  for (const auto& side : sides) {
    for (Index line = 0; line < side.front().first.rows; ++line) {
      float largest = 0;
      for (const auto& [from, to] : side) {
        for (Index i = 0; i < from.cols; ++i) {
          const float value = get(from, line, i);
          largest = std::isnan(value) ? kInfinity : std::max(largest, std::abs(value));
        }
      }
      for (const auto& [from, to] : side) {
        for (Index i = 0; i < from.cols; ++i)
          set(to, line, i, as_e4m3(get(from, line, i), largest));
      }
    }
  }
  return gemm;
}

void compare_in_fp8(Trial& trial, const std::vector<Gemm>& gemms, Tolerance tolerance) {
  std::vector<Gemm> expected;
  std::vector<Output> outputs;
  for (const Gemm& gemm : gemms) {
    expected.push_back(rounded(trial, gemm));
    outputs.push_back({"out", gemm.out, tolerance});
  }
  trial.compare_runs(
      [&](Backend& backend) {
        backend.run(Matmul{backend.transfers() != nullptr ? gemms : expected});
      },
      outputs);
}

/// The tensor cores keep 13 bits after the leading one of a sum in FP8, where f32 has 23.
Tolerance fp8_sum_of(Index count) { return {0x1p-12 * static_cast<double>(count)}; }

bool has_fp8(DType compute) {
  return compute == kBf16 && tests_gpu() && find_gpus().front().has_hopper_kernels;
}

// The other factor is the identity, so that no sum rounds.
TEST_P(BackendTest, Fp8RoundsEachValueToTheBit) {
  if (!has_fp8(compute())) GTEST_SKIP();
  constexpr Index kSize = 136;
  for (const bool column_major : {false, true}) {
    Trial trial(kBf16);
    const Matrix one = trial.blank(kBf16, kSize, kSize, kAligned);
    const Matrix values = trial.random(kBf16, kSize, kSize, {column_major, 8});
    const Matrix left = column_major ? values.transposed() : values;
    for (Index row = 0; row < kSize; ++row) {
      for (Index col = 0; col < kSize; ++col) {
        set(one, row, col, row == col ? 1 : 0);
        const auto exponent = static_cast<int>(row % 7 * 3 - col % 21);
        set(values, row, col,
            row == 5 || col == 6 ? 0 : std::ldexp(get(values, row, col), exponent));
      }
    }
    const auto out = [&] { return Gemm{.out = trial.blank(DType::F32, kSize, kSize, kAligned)}; };
    compare_in_fp8(trial, {out().add(left, one, true), out().add(one, values, true)}, {});
  }
}

TEST_P(BackendTest, Fp8LayersWithLoraAndBias) {
  if (!has_fp8(compute())) GTEST_SKIP();
  for (const auto& [m, n, k] : {std::array<Index, 3>{17, 8, 8}, {261, 264, 200}, {20, 24, 1096}}) {
    SCOPED_TRACE(fmt::format("m {} n {} k {}", m, n, k));
    Trial trial(kBf16);
    const auto random = [&](Index rows, Index cols, Storage storage = kAligned) {
      return trial.random(kBf16, rows, cols, storage);
    };
    const Matrix x = random(m, k);
    const Matrix u = random(m, 5);
    const Matrix weight = random(n, k);
    const Matrix ragged = random(72, k, {});
    compare_in_fp8(trial,
                   {Gemm{.out = random(m, n), .alpha = 0.5F, .bias = trial.random_vector(n)}
                        .add(x, weight.transposed(), true)
                        .add(u, trial.random(DType::F32, n, 5).transposed()),
                    Gemm{.out = trial.random(DType::F32, m, 72, kAligned), .accumulate = true}.add(
                        x, ragged.transposed(), true)},
                   fp8_sum_of(k));

    const Matrix dy = random(m, n);
    trial.randomize(dy, -0.1, 0.1);
    compare_in_fp8(trial,
                   {Gemm{.out = random(m, k)}
                        .add(dy, weight, true)
                        .add(u, trial.random(DType::F32, 5, k))
                        .add(random(m, 72), ragged, true)},
                   fp8_sum_of(n + 72));
  }
}

TEST_P(BackendTest, Fp8KeepsNanAndInfinityInTheirRowAndColumn) {
  if (!has_fp8(compute())) GTEST_SKIP();
  for (const bool column_major : {false, true}) {
    Trial trial(kBf16);
    const Matrix a = trial.random(kBf16, 20, 40, kAligned);
    const Matrix b = trial.random(kBf16, 40, 24, {column_major, 8});
    set(a, 1, 39, kNan);
    set(a, 2, 0, -kInfinity);
    set(b, 0, 23, kNan);
    set(b, 39, 5, kInfinity);
    compare_in_fp8(trial, {Gemm{.out = trial.blank(kBf16, 20, 24, kAligned)}.add(a, b, true)},
                   fp8_sum_of(40));
  }
}

}  // namespace
}  // namespace graft::testing

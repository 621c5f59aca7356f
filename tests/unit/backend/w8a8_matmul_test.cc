#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/expert_cases.h"
#include "backend/trial.h"

namespace graft::testing {
namespace {

using Values = std::vector<double>;

// Row-major, as `Term` says that a left factor is read.
Values read_factor(const Matrix& m, DType compute, bool low_precision) {
  Trial trial(compute);
  const Matrix own = trial.blank(compute, m.rows, m.cols);
  Values values;
  for (Index row = 0; row < m.rows; ++row) {
    for (Index col = 0; col < m.cols; ++col) set(own, row, col, get(m, row, col));
    for (Index first = 0; first < m.cols; first += 64) {
      const Index end = std::min(first + 64, m.cols);
      float largest = 0;
      for (Index col = first; col < end; ++col)
        largest = std::max(largest, std::abs(get(own, row, col)));
      for (Index col = first; col < end; ++col) {
        const float value = get(own, row, col);
        const bool rounds = low_precision && largest > 0;
        values.push_back(rounds ? std::nearbyint(value * (127 / largest)) * (largest / 127.0)
                                : value);
      }
    }
  }
  return values;
}

Values expected_output(const Gemm& gemm, DType compute) {
  const Matrix& out = gemm.out;
  Values sums(out.size());
  for (const auto& [a, b, low_precision] : gemm.terms()) {
    const Values left = read_factor(a, compute, low_precision);
    const Values right = read_factor(b.transposed(), compute, low_precision);
    for (Index i = 0; i < out.size(); ++i) {
      for (Index k = 0; k < a.cols; ++k) {
        sums[i] += gemm.alpha * left[i / out.cols * a.cols + k] * right[i % out.cols * a.cols + k];
      }
    }
  }
  for (Index i = 0; i < out.size(); ++i) {
    if (gemm.bias) sums[i] += get(gemm.bias, 0, i % out.cols);
    if (gemm.accumulate) sums[i] += get(out, i / out.cols, i % out.cols);
  }
  return sums;
}

Values values_of(const Matrix& m) {
  Values values;
  for (Index i = 0; i < m.size(); ++i) values.push_back(get(m, i / m.cols, i % m.cols));
  return values;
}

// Each instruction set must be within `tolerance`, and give the same bits on any number of threads.
void expect_gemms(DType compute, const std::vector<Gemm>& gemms, double tolerance) {
  check(Matmul{gemms}, compute);
  std::vector<Values> before;
  std::vector<Values> expected;
  for (const Gemm& gemm : gemms) {
    before.push_back(values_of(gemm.out));
    expected.push_back(expected_output(gemm, compute));
  }
  const auto run = [&](Isa isa, int threads) {
    for (std::size_t p = 0; p < gemms.size(); ++p) {
      const Matrix& out = gemms[p].out;
      for (Index i = 0; i < out.size(); ++i)
        set(out, i / out.cols, i % out.cols, static_cast<float>(before[p][i]));
    }
    make_cpu_backend(compute, isa, threads)->run(Matmul{gemms});
    std::vector<Values> results;
    results.reserve(gemms.size());
    for (const Gemm& gemm : gemms) results.push_back(values_of(gemm.out));
    return results;
  };
  for (const Isa isa : supported_isas()) {
    const std::vector<Values> results = run(isa, 1);
    for (std::size_t p = 0; p < gemms.size(); ++p) {
      const double stored = gemms[p].out.type == DType::BF16 ? kRoundBf16 : 0;
      for (std::size_t i = 0; i < results[p].size(); ++i) {
        ASSERT_NEAR(results[p][i], expected[p][i], tolerance + stored * std::abs(expected[p][i]))
            << isa_name(isa) << ", GEMM " << p << " at " << i;
      }
    }
    ASSERT_TRUE(run(isa, 3) == results) << isa_name(isa);
  }
}

TEST_P(BackendTest, W8A8GemmsOfEveryShapeAndLayout) {
  for (const auto& [m, n, k] : {std::array<Index, 3>{1, 1, 1},
                                {7, 17, 63},
                                {48, 64, 64},
                                {101, 70, 131},
                                {5, 131, 1091},
                                {13, 1100, 200}}) {
    for (const DType type : {DType::F32, DType::F16, DType::BF16}) {
      for (const bool by_columns : {false, true}) {
        SCOPED_TRACE(fmt::format("{} x {} x {}, {}, {}", m, n, k, dtype_name(type), by_columns));
        Trial trial(compute());
        Gemm gemm{.out = trial.blank(by_columns ? compute() : DType::F32, m, n)};
        gemm.add(trial.random(compute(), m, k), trial.random(type, k, n, {by_columns, 3, true}),
                 true);
        expect_gemms(compute(), {gemm}, sum_of(k).absolute);
      }
    }
  }
}

TEST_P(BackendTest, W8A8GemmsJoinOtherTermsAndGemms) {
  constexpr Index kRows = 53;
  Trial trial(compute());
  const Matrix x = trial.random(compute(), kRows, 130);
  trial.randomize(x.block(2, 1, 64, 64), 0, 0);
  std::vector<Gemm> gemms;
  for (Index i = 0; i < 6; ++i) {
    const Index cols = 40 + 15 * i;
    Gemm& gemm = gemms.emplace_back(Gemm{.out = trial.random(DType::F32, kRows, cols),
                                         .alpha = 0.5F,
                                         .bias = i < 3 ? trial.random_vector(cols) : Matrix{},
                                         .accumulate = i % 2 == 1});
    const auto add = [&](const Matrix& a, bool low_precision) {
      gemm.add(a, trial.random(DType::BF16, a.cols, cols), low_precision);
    };
    add(x, i != 2);
    // Odd ranks and column-major factors run beside the others.
    add(trial.random(compute(), kRows, 3 + i, {.column_major = i == 3}), false);
    if (i > 3) add(trial.random(compute(), kRows, 70), true);
    if (i > 3) add(trial.random(compute(), kRows, 16), false);
  }
  expect_gemms(compute(), gemms, sum_of(256).absolute);
}

TEST_P(BackendTest, W8A8GemmsEndWithLoraInTheComputeType) {
  for (const DType type : {DType::F32, DType::F16, DType::BF16}) {
    for (const Index cols : {16, 64, 77}) {
      Trial trial(compute());
      Gemm gemm{.out = trial.random(compute(), 15, cols), .alpha = -0.5F, .accumulate = cols > 16};
      if (cols == 77) gemm.bias = trial.random_vector(cols);
      gemm.add(trial.random(compute(), 15, 128), trial.random(DType::BF16, 128, cols), true);
      gemm.add(trial.random(compute(), 15, 16),
               trial.random(type, 16, cols, {.column_major = true}));
      expect_gemms(compute(), {gemm}, sum_of(144).absolute);
    }
  }
}

// Every scale is 1 and every sum below 2^24, so the result is the integers' own.
TEST_P(BackendTest, W8A8GemmsAreExactAtTheExtremes) {
  constexpr Index kDepth = 1024;
  Trial trial(compute());
  const Matrix a = trial.blank(compute(), 4, kDepth);
  for (Index k = 0; k < kDepth; ++k) {
    const std::array<bool, 4> positive{true, false, k % 2 == 0, k % 4 < 2};
    for (Index row = 0; row < a.rows; ++row) set(a, row, k, positive[row] ? 127 : -127);
  }
  expect_gemms(compute(), {Gemm{.out = trial.blank(DType::F32, 4, 4)}.add(a, a.transposed(), true)},
               0);
}

TEST_P(BackendTest, W8A8GemmsKeepWhatIsNotFinite) {
  for (const float bad : {kNan, kInfinity, -kInfinity}) {
    Trial trial(compute());
    const Matrix out = trial.blank(DType::F32, 3, 5);
    const Gemm gemm = Gemm{.out = out}.add(trial.random(compute(), 3, 70),
                                           trial.random(DType::BF16, 70, 5), true);
    set(gemm.term_list[0].a, 1, 9, bad);
    set(gemm.term_list[0].b, 66, 2, bad);
    for (const Isa isa : supported_isas()) {
      make_cpu_backend(compute(), isa, 1)->run(Matmul{{&gemm, 1}});
      for (Index i = 0; i < out.size(); ++i) {
        EXPECT_EQ(std::isfinite(get(out, i / 5, i % 5)), i / 5 != 1 && i % 5 != 2) << isa_name(isa);
      }
    }
  }
}

// One expert, which every token takes, is its layers' GEMMs with the gate between them.
TEST_P(BackendTest, ExpertsMultiplyInInt8) {
  constexpr Index kTokens = 29;
  constexpr Index kHidden = 70;
  constexpr Index kWidth = 90;
  Trial trial(compute());
  const auto like = [&](Index cols) { return trial.blank(compute(), kTokens, cols); };
  const Route route = make_route(trial, {.experts = 1, .chosen = 1}, kTokens);
  const Dispatch dispatch = make_dispatch(trial, route);
  trial.run(route);
  trial.run(dispatch);
  const Parameter gate_up{trial.random(DType::BF16, 2 * kWidth, kHidden)};
  const Parameter down{trial.random(DType::BF16, kHidden, kWidth)};
  const ExpertsBackward op{{.x = trial.random(compute(), kTokens, kHidden),
                            .rows = dispatch.rows,
                            .gate_up = {.parts = {&gate_up, 1}, .low_precision = true},
                            .down = {.parts = {&down, 1}, .low_precision = true},
                            .wide = like(2 * kWidth),
                            .out = like(kHidden)},
                           trial.random(compute(), kTokens, kHidden),
                           like(kHidden)};
  const auto backend = make_cpu_backend(compute(), best_isa(), 2);
  backend->run(op.forward);
  backend->run(op);

  const auto times = [&](const Matrix& a, const Matrix& b) {
    const Gemm gemm = Gemm{.out = like(b.cols)}.add(a, b, true);
    backend->run(Matmul{{&gemm, 1}});
    return gemm.out;
  };
  const Matrix wide = times(op.forward.x, gate_up.value.transposed());
  const Activation gate{op.forward.gate.function, wide.col_range(0, kWidth),
                        wide.col_range(kWidth, kWidth), like(kWidth)};
  backend->run(gate);
  EXPECT_EQ(values_of(op.forward.out), values_of(times(gate.y, down.value.transposed())));
  const Matrix dwide = like(2 * kWidth);
  backend->run(ActivationBackward{gate.function, gate.x, gate.up, times(op.dy, down.value),
                                  dwide.col_range(0, kWidth), dwide.col_range(kWidth, kWidth)});
  EXPECT_EQ(values_of(op.drows), values_of(times(dwide, gate_up.value)));
}

}  // namespace
}  // namespace graft::testing

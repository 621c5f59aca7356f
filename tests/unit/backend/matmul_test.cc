#include <fmt/core.h>

#include <array>
#include <string>

#include "backend/trial.h"

namespace graft::testing {
namespace {

constexpr std::array kStoredTypes{DType::F32, DType::F16, DType::BF16};

struct TermCase {
  Index k = 0;
  DType b_type = DType::BF16;
  bool a_column_major = false;
  bool b_column_major = false;
};

enum class Target : std::uint8_t { Compute, F32, F32ColumnMajor };

struct GemmCase {
  Index m = 0;
  Index n = 0;
  std::vector<TermCase> terms;
  Target target = Target::F32;
  float alpha = 1;
  bool bias = false;
  bool accumulate = false;
  Index gap = 3;
};

std::string describe(const GemmCase& c) {
  std::string text =
      fmt::format("m {} n {} target {} alpha {} bias {} accumulate {} gap {}", c.m, c.n,
                  static_cast<int>(c.target), c.alpha, c.bias, c.accumulate, c.gap);
  for (const TermCase& term : c.terms) {
    text +=
        fmt::format("; k {}, a by {}, {} b by {}", term.k, term.a_column_major ? "columns" : "rows",
                    dtype_name(term.b_type), term.b_column_major ? "columns" : "rows");
  }
  return text + "\n";
}

Gemm make_gemm(Trial& trial, DType compute, const GemmCase& c) {
  const DType type = c.target == Target::Compute ? compute : DType::F32;
  Gemm gemm{
      .out = trial.blank(type, c.m, c.n, {c.target == Target::F32ColumnMajor, c.gap}),
      .alpha = c.alpha,
      .bias = c.bias ? trial.random_vector(c.n) : Matrix{},
      .accumulate = c.accumulate,
  };
  if (c.accumulate) trial.randomize(gemm.out);
  for (const TermCase& term : c.terms) {
    const Matrix a = trial.random(compute, c.m, term.k, {term.a_column_major, c.gap});
    gemm.add(a, trial.random(term.b_type, term.k, c.n, {term.b_column_major, c.gap, true}));
  }
  return gemm;
}

void compare_gemms(Trial& trial, const std::vector<Gemm>& gemms) {
  std::vector<Output> outputs;
  for (const Gemm& gemm : gemms) {
    Index depth = 0;
    for (const Term& term : gemm.terms()) depth += term.a.cols;
    outputs.push_back({"out", gemm.out, sum_of(depth)});
  }
  trial.compare(Matmul{gemms}, outputs);
}

void compare_cases(DType compute, const std::vector<GemmCase>& cases) {
  Trial trial(compute);
  std::string text;
  std::vector<Gemm> gemms;
  for (const GemmCase& c : cases) {
    text += describe(c);
    gemms.push_back(make_gemm(trial, compute, c));
  }
  SCOPED_TRACE(text);
  compare_gemms(trial, gemms);
}

/// Draws all that a case's sizes leave open.
class Dice {
 public:
  bool coin() { return random_.below(2) == 0; }

  template <class Choices>
  auto pick(const Choices& choices) {
    return choices[random_.below(choices.size())];
  }

  GemmCase gemm(Index m, Index n, const std::vector<Index>& depths) {
    GemmCase c{.m = m, .n = n};
    for (const Index k : depths) c.terms.push_back({k, pick(kStoredTypes), coin(), coin()});
    c.target = pick(std::array{Target::Compute, Target::F32, Target::F32ColumnMajor});
    c.alpha = coin() ? 1 : -0.7F;
    c.bias = c.target != Target::F32ColumnMajor && coin();
    c.accumulate = c.target != Target::Compute && coin();
    c.gap = pick(std::array{0, 3});
    return c;
  }

 private:
  Random random_{7};
};

/// Around the sizes of vectors, register tiles and cache blocks.
constexpr std::array<Index, 24> kEdges{1,  2,  3,  4,  5,  6,  7,  8,  9,  13, 15, 16,
                                       17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 95, 97};

TEST_P(BackendTest, MatmulTakesEveryTypeAndLayout) {
  for (const auto& [m, n, k] : {std::array<Index, 3>{1, 1, 1}, {3, 37, 71}, {19, 67, 35}}) {
    for (const DType type : kStoredTypes) {
      for (const Target target : {Target::Compute, Target::F32, Target::F32ColumnMajor}) {
        for (int layout = 0; layout < 4; ++layout) {
          const TermCase term{k, type, layout / 2 == 1, layout % 2 == 1};
          compare_cases(compute(), {{m, n, {term}, target}});
        }
      }
    }
  }
}

TEST_P(BackendTest, MatmulAroundTheEdgesOfTiles) {
  Dice dice;
  for (const Index m : kEdges) {
    for (int i = 0; i < 12; ++i) {
      const Index n = dice.pick(kEdges);
      compare_cases(compute(), {dice.gemm(m, n, {dice.pick(kEdges)})});
    }
  }
}

TEST_P(BackendTest, MatmulAroundTheEdgesOfBlocks) {
  Dice dice;
  for (const Index size : {255, 256, 257, 511, 513, 1025, 2049}) {
    compare_cases(compute(), {dice.gemm(size, 19, {21})});
    compare_cases(compute(), {dice.gemm(13, size, {21})});
    compare_cases(compute(), {dice.gemm(13, 67, {size})});
  }
  compare_cases(compute(), {dice.gemm(263, 259, {257})});
  compare_cases(compute(), {dice.gemm(50, 200, {1601, 16})});
}

TEST_P(BackendTest, MatmulOfAFewRowsByWeightsThatAreReadInPlace) {
  Dice dice;
  for (const Index m : {4, 8, 16, 27, 48}) {
    for (const Index k : {2, 70, 4200}) {
      GemmCase c = dice.gemm(m, k > 100 ? 49 : 131, {k, 5});
      c.terms[0] = {k, compute(), dice.coin(), true};
      compare_cases(compute(), {c, dice.gemm(m, 60, {9})});
    }
  }
}

TEST_P(BackendTest, MatmulKeepsLongSumsInF32) {
  for (const bool by_columns : {false, true}) {
    const TermCase weight{7000, DType::BF16, false, by_columns};
    compare_cases(compute(), {{7, 50, {weight, {16}}, Target::Compute, 0.5F, true}});
    compare_cases(compute(), {{2, 21, {weight}, Target::F32, 0.5F, true, true}});
  }
}

TEST_P(BackendTest, MatmulOfLongAndShortSumsOverSeveralChunksOfRows) {
  const std::vector<TermCase> terms{{1541}, {70, DType::F32, false, true}};
  compare_cases(compute(), {{50, 9, terms, Target::Compute, 0.5F, true},
                            {50, 5, {{21}}, Target::F32, 1, false, true},
                            {50, 17, terms, Target::F32, 0.5F, true, true},
                            {5, 50, terms, Target::F32ColumnMajor, 0.5F, false, true},
                            {50, 50, terms, Target::F32ColumnMajor, 0.5F, false, true}});
}

TEST_P(BackendTest, MatmulOfAFewTokens) {
  for (const DType type : kStoredTypes) {
    for (const bool by_columns : {false, true}) {
      for (Index m = 1; m <= 5; ++m) {
        const TermCase weight{150 + 27 * m, type, false, by_columns};
        const TermCase update{5, DType::F32, false, true};
        const Target target = m % 2 == 0 ? Target::F32 : Target::Compute;
        compare_cases(compute(), {{m, 200 - 17 * m, {weight, update}, target, 1, m > 2, m == 2}});
      }
    }
  }
}

TEST_P(BackendTest, MatmulInTheShapesOfLora) {
  for (const Index rank : {3, 16}) {
    const TermCase down{1537, DType::F32, false, true};
    compare_cases(compute(), {{50, rank, {down}, Target::Compute, 0.5F}});
    const TermCase over_tokens{530, compute(), true, false};
    compare_cases(compute(), {{101, rank, {over_tokens}, Target::F32, 0.5F, false, true},
                              {197, rank, {over_tokens}, Target::F32ColumnMajor, 1, false, true},
                              {rank, 197, {over_tokens}, Target::F32, 1, false, true}});
  }
}

TEST_P(BackendTest, MatmulOfSeveralTermsAndGemms) {
  Dice dice;
  for (int terms = 1; terms <= Gemm::kMaxTerms; ++terms) {
    std::vector<GemmCase> cases;
    for (int i = 0; i < 2 * terms; ++i) {
      std::vector<Index> depths(terms);
      for (Index& k : depths) k = dice.pick(kEdges);
      const Index m = dice.pick(kEdges);
      cases.push_back(dice.gemm(m, dice.pick(kEdges), depths));
    }
    compare_cases(compute(), cases);
  }
  compare_cases(compute(), {dice.gemm(29, 70, {301, 7, 600, 1, 255})});
}

TEST_P(BackendTest, MatmulOfGemmsThatShareAFactorAndAnOutputsRows) {
  for (const Index tokens : {2, 45}) {
    Trial trial(compute());
    const Matrix x = trial.random(compute(), tokens, 75);
    const Matrix out = trial.blank(compute(), tokens, 90);
    std::vector<Gemm> gemms;
    for (const auto& [first, width] : {std::array<Index, 2>{0, 54}, {54, 18}, {72, 17}}) {
      gemms.push_back({.out = out.col_range(first, width)});
      gemms.back().add(x, trial.random(DType::BF16, width, 75).transposed());
    }
    compare_gemms(trial, gemms);
  }
}

// Rows at multiples of 16 bytes, which Hopper's kernel needs, around the edges of its tiles.
TEST_P(BackendTest, MatmulOfAlignedLayersWithLora) {
  Dice dice;
  for (const auto& [m, n, k] :
       {std::array<Index, 3>{17, 8, 8}, {129, 264, 72}, {257, 40, 328}, {2100, 264, 24}}) {
    for (const bool by_columns : {false, true}) {
      std::vector<GemmCase> cases;
      for (const Index rank : {3, 16, 40}) {
        GemmCase& c = cases.emplace_back(dice.gemm(m, n, {k, rank}));
        c.terms = {{k, DType::BF16, false, by_columns}, {rank, DType::F32, false, dice.coin()}};
        c.target = c.target == Target::Compute ? c.target : Target::F32;
        c.gap = 8;
        if (m > 1000) break;
      }
      compare_cases(compute(), cases);
    }
  }
}

TEST_P(BackendTest, MatmulOfALargeLayerWithLora) {
  constexpr Index kSize = 1024;
  constexpr Index kRank = 4;
  constexpr double kSmall = 0x1p-6;
  static_assert(kSize * kSize >= Gemm::kLargeOutput);
  Trial trial(compute());
  const Gemm gemm =
      make_gemm(trial, compute(), {kSize, kSize, {{65}, {kRank}}, Target::Compute, 0.5F});
  trial.randomize(gemm.terms().back().b, -kSmall, kSmall);
  const double update_rounding = compute() == DType::BF16 ? kRoundBf16 * kRank * kSmall / 2 : 0;
  trial.compare(Matmul{{&gemm, 1}},
                {{"out", gemm.out, {sum_of(65 + kRank).absolute + update_rounding}}});
}

// A GPU splits these sums among its blocks, and takes eight in a launch.
TEST_P(BackendTest, MatmulOfManyThinGemms) {
  Dice dice;
  std::vector<GemmCase> cases;
  for (const Index n : {1, 8, 9, 16, 17, 24, 33, 48, 63, 64}) {
    cases.push_back(dice.gemm(dice.pick(std::array{17, 128, 150}), n, {n % 3 == 0 ? 120 : 696}));
    cases.back().bias = false;
    cases.back().gap = 8;
  }
  compare_cases(compute(), cases);
}

// A GPU with little memory cuts these: for their f32 sums, and for the copy of a factor.
TEST_P(BackendTest, MatmulWithLargeTemporaries) {
  compare_cases(compute(), {{20, 900, {{600, DType::F16}}}});
  compare_cases(compute(), {{20, 900, {{600, DType::F16}}, Target::F32ColumnMajor}});
  compare_cases(compute(), {{800, 700, {{65}, {2}}, Target::Compute, 1, true}});
}

TEST_P(BackendTest, MatmulOfNothing) {
  compare_cases(compute(), {});
  compare_cases(compute(), {{0, 9, {{5}}}, {9, 0, {{5}}}, {7, 9, {{5}}}});
  compare_cases(compute(), {{7, 9, {{0}, {5}}}});
  compare_cases(compute(), {{7, 9, {{0}}, Target::F32, 1, true, true}});
  compare_cases(compute(), {{7, 9, {{0}}, Target::Compute}});
}

TEST_P(BackendTest, MatmulSpreadsNanAndInfinityToTheirRowAndColumnOnly) {
  for (const Index m : {3, 20}) {
    for (const DType type : kStoredTypes) {
      for (const bool by_columns : {false, true}) {
        const GemmCase c{m, 37, {{45, type, false, by_columns}}, Target::Compute};
        SCOPED_TRACE(describe(c));
        Trial trial(compute());
        const Gemm gemm = make_gemm(trial, compute(), c);
        const auto& [a, b, low_precision] = gemm.terms().front();
        set(a, 1, 44, kNan);
        set(b, 0, 36, kNan);
        set(b, 44, 5, kInfinity);
        compare_gemms(trial, {gemm});
      }
    }
  }
}

}  // namespace
}  // namespace graft::testing

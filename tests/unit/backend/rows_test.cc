// The operations that work along one row at a time.

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/trial.h"

namespace graft::testing {
namespace {

struct Size {
  Index rows = 0;
  Index cols = 0;
};

/// Less than a vector, around one and several, and enough to be shared among threads.
constexpr std::array<Size, 10> kSizes{
    {{0, 5}, {1, 1}, {2, 7}, {3, 8}, {2, 15}, {5, 16}, {3, 17}, {9, 65}, {2, 2051}, {259, 131}}};

template <class Body>
void for_each_size(DType compute, const Body& body) {
  for (const auto& [rows, cols] : kSizes) {
    SCOPED_TRACE(fmt::format("{} by {}", rows, cols));
    Trial trial(compute);
    body(trial, rows, cols);
  }
}

TEST_P(BackendTest, CopyConvertsAndTransposes) {
  for (const DType from_type : {DType::F32, DType::F16, DType::BF16}) {
    for (const DType to_type : {DType::F32, compute()}) {
      for (int layout = 0; layout < 4; ++layout) {
        SCOPED_TRACE(
            fmt::format("{} to {}, layout {}", dtype_name(from_type), dtype_name(to_type), layout));
        for_each_size(compute(), [&](Trial& trial, Index rows, Index cols) {
          Copy op{trial.random(from_type, rows, cols, {layout / 2 == 1, 3, true}),
                  trial.blank(to_type, rows, cols, {layout % 2 == 1})};
          trial.compare(op, {{"to", op.to}});
          trial.randomize(op.to);
          op.accumulate = true;
          trial.compare(op, {{"added to", op.to}});
        });
      }
    }
  }
}

TEST_P(BackendTest, CopyScales) {
  for_each_size(compute(), [&](Trial& trial, Index rows, Index cols) {
    const Matrix from = trial.random(DType::BF16, rows, cols);
    const Matrix to = trial.blank(DType::F32, rows, cols);
    trial.compare(Copy{.from = from, .to = to, .scale = 0.7F}, {{"to", to}});
    trial.compare(Copy{.from = to, .to = to, .scale = -1.3F}, {{"in place", to}});
    trial.compare(Copy{.from = from, .to = to, .accumulate = true, .scale = 0.3F},
                  {{"added to", to, sum_of(2)}});
  });
}

TEST_P(BackendTest, CopyScalesEachRow) {
  for_each_size(compute(), [&](Trial& trial, Index rows, Index cols) {
    if (rows == 0) return;
    const std::vector<std::int32_t> places = trial.distinct(rows, rows + 4);
    const Matrix few = trial.random(compute(), rows, cols);
    const Matrix many = trial.random(DType::F32, rows + 4, cols);
    const Matrix scales = trial.random(DType::F32, rows, 1);
    trial.compare(Copy{many, few, places, {}, false, 0.7F, scales}, {{"gathered", few, sum_of(1)}});
    trial.compare(Copy{few, many, {}, places, true, -0.7F, scales},
                  {{"added to", many, sum_of(2)}});
  });
}

TEST_P(BackendTest, CopyReadsEveryHalfPrecisionValue) {
  for (const DType type : {DType::F16, DType::BF16}) {
    Trial trial(compute());
    const Copy op{trial.blank(type, 256, 256, {.gap = 0}), trial.blank(DType::F32, 256, 256)};
    std::iota(reinterpret_cast<std::uint16_t*>(op.from.data),
              reinterpret_cast<std::uint16_t*>(op.from.at(256)), 0);
    trial.compare(op, {{"to", op.to}});
  }
}

TEST_P(BackendTest, CopyRoundsTiesToEvenAndKeepsNan) {
  // Ties, their neighbours, the largest number, and NaNs that a careless carry would make finite.
  std::array<std::uint32_t, 9> bits{0x3f808000, 0x3f818000, 0x3f808001, 0xbf807fff, 0x7f7fffff,
                                    0x7f800001, 0x7fffffff, 0xffffffff, 0xff800000};
  Trial trial(compute());
  const Copy op{trial.blank(DType::F32, 1, 9), trial.blank(compute(), 1, 9)};
  std::memcpy(op.from.data, bits.data(), sizeof bits);
  trial.compare(op, {{"to", op.to}});
}

TEST_P(BackendTest, CopyGathersAndScattersRows) {
  for (const bool column_major : {false, true}) {
    for_each_size(compute(), [&](Trial& trial, Index rows, Index cols) {
      if (rows == 0) return;
      std::vector<std::int32_t> ids = trial.distinct(rows, 300);
      for (std::int32_t& id : ids) id %= 11;
      const std::vector<std::int32_t> places = trial.distinct(rows, rows + 4);
      const Matrix table = trial.random(DType::F16, 11, cols, {column_major, 0, true});
      const Matrix gathered = trial.blank(compute(), rows, cols);
      const Matrix cache = trial.random(compute(), rows + 4, cols);
      const Matrix gradient = trial.random(DType::F32, 11, cols, {column_major});
      trial.compare(Copy{table, gathered, ids}, {{"gathered", gathered}});
      trial.compare(Copy{gathered, cache, {}, places}, {{"scattered", cache}});
      trial.compare(Copy{table, cache, ids, trial.distinct(rows, rows + 4)}, {{"both", cache}});
      trial.randomize(gathered);
      trial.compare(Copy{gathered, gradient, {}, ids, true}, {{"summed in order", gradient}});
    });
  }
}

TEST_P(BackendTest, FillAndColumnSums) {
  for_each_size(compute(), [](Trial& trial, Index rows, Index cols) {
    const Fill fill{trial.blank(DType::F32, rows, cols), 0.3F};
    trial.compare(fill, {{"to", fill.to}});
    const ColumnSums op{trial.random(compute(), rows, cols), trial.random_vector(cols)};
    trial.compare(op, {{"sums", op.sums, sum_of(rows)}});
  });
}

/// Each result comes from a mean over the width, times numbers of a few units.
Tolerance norm_tolerance(Index width) { return {8 * kRoundF32 * (std::sqrt(width) + 4)}; }

Norm make_norm(Trial& trial, DType compute, const Matrix& x, Index width, bool centered) {
  return {.x = x,
          .weight = trial.random_vector(width),
          .bias = centered ? trial.random_vector(width) : Matrix{},
          .epsilon = 0.05F,
          .centered = centered,
          .y = trial.blank(compute, x.rows, x.cols),
          .normalized = trial.blank(compute, x.rows, x.cols, {.gap = 1}),
          .inverse_deviation = trial.blank(DType::F32, x.rows, x.cols / width)};
}

void compare_norm(Trial& trial, const Norm& op, Tolerance tolerance) {
  trial.compare(op, {{"y", op.y, tolerance},
                     {"normalized", op.normalized, tolerance},
                     {"inverse_deviation", op.inverse_deviation, tolerance}});
}

void compare_norm(Trial& trial, const NormBackward& op) {
  const Tolerance over_rows = sum_of(2 * op.dy.size() / op.weight.cols);
  trial.compare(op, {{"dx", op.dx, norm_tolerance(op.width())},
                     {"dweight", op.dweight, over_rows},
                     {"dbias", op.dbias, over_rows}});
}

TEST_P(BackendTest, NormOfRowsAndHeads) {
  for (const bool centered : {false, true}) {
    for (const Index groups : {1, 3}) {
      SCOPED_TRACE(fmt::format("centered {}, {} groups", centered, groups));
      for_each_size(compute(), [&](Trial& trial, Index rows, Index width) {
        const DType x_type = groups == 1 ? DType::F32 : compute();
        const Matrix x = trial.random(x_type, rows, groups * width);
        Norm op = make_norm(trial, compute(), x, width, centered);
        compare_norm(trial, op, norm_tolerance(width));

        NormBackward back{trial.random(compute(), rows, x.cols),
                          op.normalized,
                          op.inverse_deviation,
                          op.weight,
                          centered,
                          trial.blank(x_type, rows, x.cols)};
        compare_norm(trial, back);
        back.accumulate = true;
        back.dweight = trial.random_vector(width);
        if (centered) back.dbias = trial.random_vector(width);
        compare_norm(trial, back);
        back.dx = {};
        compare_norm(trial, back);

        op.normalized = op.inverse_deviation = {};
        op.y = trial.blank(compute(), rows, x.cols);
        compare_norm(trial, op, norm_tolerance(width));
      });
    }
  }
}

TEST_P(BackendTest, NormWithAnOffsetAddedToAStream) {
  for_each_size(compute(), [&](Trial& trial, Index rows, Index width) {
    Norm op = make_norm(trial, compute(), trial.random(compute(), rows, 2 * width), width, false);
    trial.randomize(op.weight, -2, 0);
    op.offset = 1;
    op.y = trial.random(DType::F32, rows, op.x.cols);
    op.accumulate = true;
    compare_norm(trial, op, norm_tolerance(width));
    compare_norm(trial, NormBackward{.dy = trial.random(DType::F32, rows, op.x.cols),
                                     .normalized = op.normalized,
                                     .inverse_deviation = op.inverse_deviation,
                                     .weight = op.weight,
                                     .dx = trial.blank(compute(), rows, op.x.cols),
                                     .dweight = trial.random_vector(width),
                                     .offset = 1});
  });
}

TEST_P(BackendTest, NormOfGroupsWithWeightsOfTheirOwn) {
  for (const bool centered : {false, true}) {
    for_each_size(compute(), [&](Trial& trial, Index rows, Index width) {
      const Matrix x = trial.random(DType::F32, rows, 3 * width);
      Norm op = make_norm(trial, compute(), x, x.cols, centered);
      op.group = width;
      op.inverse_deviation = trial.blank(DType::F32, rows, 3);
      compare_norm(trial, op, norm_tolerance(width));
      compare_norm(trial, NormBackward{.dy = trial.random(compute(), rows, x.cols),
                                       .normalized = op.normalized,
                                       .inverse_deviation = op.inverse_deviation,
                                       .weight = op.weight,
                                       .centered = centered,
                                       .dx = trial.blank(DType::F32, rows, x.cols),
                                       .dweight = trial.random_vector(x.cols),
                                       .dbias = trial.random_vector(x.cols),
                                       .group = width});
    });
  }
}

TEST_P(BackendTest, NormOfExtremeRows) {
  for (const bool centered : {false, true}) {
    Trial trial(compute());
    const Matrix x = trial.random(DType::F32, 5, 77);
    const Norm op = make_norm(trial, compute(), x, 77, centered);
    set(x, 0, 76, kNan);
    set(x, 1, 3, kInfinity);
    trial.randomize(x.row_range(2, 1), -1e15, 1e15);
    trial.randomize(x.row_range(3, 1), 0, 0);
    compare_norm(trial, op, norm_tolerance(77));
    // The mean's error grows with the mean. Taken from raw squares, the variance's would grow with
    // the mean's square.
    trial.randomize(x, 999, 1001);
    compare_norm(trial, op, {1000 * norm_tolerance(77).absolute});
  }
}

void compare_activation(Trial& trial, Nonlinearity function, const Matrix& x, bool gated) {
  const auto blank = [&] { return trial.blank(x.type, x.rows, x.cols); };
  const auto random = [&] { return trial.random(x.type, x.rows, x.cols, {.gap = 1}); };
  const Activation op{function, x, gated ? random() : Matrix{}, blank()};
  // Near 1 the sigmoid is off by a rounding, which x multiplies. In the slope x^3 / 4 does too.
  const Tolerance value{8 * kRoundF32, 16 * kRoundF32};
  const Tolerance slope{64 * kRoundF32};
  trial.compare(op, {{"y", op.y, value}});
  const ActivationBackward back{function, x, op.up, random(), blank(), gated ? blank() : Matrix{}};
  trial.compare(back, {{"dx", back.dx, slope}, {"dup", back.dup, value}});
}

TEST_P(BackendTest, ActivationWithAndWithoutAGate) {
  for (const Nonlinearity function :
       {Nonlinearity::Silu, Nonlinearity::GeluTanh, Nonlinearity::Sigmoid}) {
    for (const bool gated : {false, true}) {
      SCOPED_TRACE(fmt::format("function {}, gated {}", static_cast<int>(function), gated));
      for_each_size(compute(), [&](Trial& trial, Index rows, Index cols) {
        const Matrix x = trial.blank(compute(), rows, cols);
        trial.randomize(x, -6, 6);
        compare_activation(trial, function, x, gated);
      });
    }
  }
}

TEST_P(BackendTest, ActivationOfExtremeValues) {
  constexpr std::array kValues{0.0F, 1e-30F, 12.0F, 87.0F, 89.0F, 105.0F, 1e4F, 1e10F, kNan};
  for (const Nonlinearity function :
       {Nonlinearity::Silu, Nonlinearity::GeluTanh, Nonlinearity::Sigmoid}) {
    Trial trial(compute());
    const Matrix x = trial.blank(compute(), 2, kValues.size());
    for (Index i = 0; i < x.cols; ++i) {
      set(x, 0, i, kValues[i]);
      set(x, 1, i, -kValues[i]);
    }
    compare_activation(trial, function, x, true);
  }
}

TEST_P(BackendTest, SoftCapInPlaceKeepsTheDigitsOfSmallValues) {
  const Tolerance relative{0, 8 * kRoundF32};
  for (const double range : {1e-4, 15.0, 400.0}) {
    for_each_size(compute(), [&](Trial& trial, Index rows, Index cols) {
      const Matrix x = trial.blank(DType::F32, rows, cols);
      trial.randomize(x, -range, range);
      trial.compare(Activation{Nonlinearity::SoftCap, x, {}, x, 30}, {{"x", x, relative}});
    });
  }
  constexpr std::array kValues{0.0F, 1e-30F, 1e30F, -1e30F, kInfinity, -kInfinity, kNan};
  Trial trial(compute());
  const Matrix x = trial.blank(DType::F32, 1, kValues.size());
  for (Index i = 0; i < x.cols; ++i) set(x, 0, i, kValues[i]);
  trial.compare(Activation{Nonlinearity::SoftCap, x, {}, x, 30}, {{"extremes", x, relative}});
}

TEST_P(BackendTest, DropoutFollowsItsKeys) {
  for (const float rate : {0.0F, 0.3F}) {
    for_each_size(compute(), [&](Trial& trial, Index rows, Index cols) {
      std::vector<std::uint64_t> keys(rows);
      for (Index i = 0; i < rows; ++i) keys[i] = derive_key(5, i);
      Dropout op{trial.random(compute(), rows, cols), trial.blank(compute(), rows, cols), keys, 9,
                 rate};
      trial.compare(op, {{"to", op.to, {0, 4 * kRoundF32}}});
      trial.randomize(op.to);
      op.accumulate = true;
      trial.compare(op, {{"added to", op.to, sum_of(2)}});
    });
  }
}

/// Runs the head's three operations over `logits`, cut into slices of `slice` columns.
void compare_loss(Trial& trial, DType compute, const Matrix& logits, Indices labels, Index slice,
                  bool with_gradient, float soft_cap = 0) {
  constexpr Index kHidden = 21;
  const Index tokens = logits.rows;
  const Matrix state = trial.blank(DType::F32, tokens, SoftmaxState::kColumns);
  const Matrix mixture = with_gradient ? trial.blank(DType::F32, tokens, kHidden) : Matrix{};
  // Rounding an exponent of up to 20 moves the exponential by as many roundings. What lies further
  // below the largest logit is too small to matter.
  const Tolerance exponential{1e-9 * kRoundF32, (32 + std::sqrt(slice)) * kRoundF32};
  for (Index first = 0; first < logits.cols; first += slice) {
    const Matrix part = logits.col_range(first, std::min(slice, logits.cols - first));
    const Matrix weights = with_gradient ? trial.blank(compute, tokens, part.cols) : Matrix{};
    std::vector<Output> outputs{{"max", state.col_range(SoftmaxState::kMax, 1)},
                                {"others", state.col_range(SoftmaxState::kOthers, 1), exponential},
                                {"weights", weights, exponential},
                                {"mixture", mixture, exponential}};
    for (Index token = 0; token < tokens; ++token) {
      outputs.push_back({"label logit", state.block(token, 1, SoftmaxState::kLabelLogit, 1),
                         labels[token] < first + part.cols ? Tolerance{} : kAnyValue});
    }
    trial.compare(FoldLogits{part, first, labels, state, weights, mixture, soft_cap}, outputs);
    trial.randomize(mixture);
  }
  std::vector<float> dlogprobs(tokens);
  for (Index i = 0; i < tokens; ++i) dlogprobs[i] = 0.1F * static_cast<float>(i % 5 - 3);
  for (Index first = 0; with_gradient && first < logits.cols; first += slice) {
    const Matrix part = logits.col_range(first, std::min(slice, logits.cols - first));
    const LogitGradient op{
        part, first, labels, state, dlogprobs, trial.blank(compute, tokens, part.cols), soft_cap};
    trial.compare(op, {{"dlogits", op.dlogits, exponential}});
  }
  const FinishLogprobs op{
      state,     trial.blank(DType::F32, tokens, 1),
      mixture,   with_gradient ? trial.random(compute, tokens, kHidden) : Matrix{},
      dlogprobs, soft_cap};
  trial.compare(op, {{"logprobs", op.logprobs, {4 * kRoundF32, 4 * kRoundF32}},
                     {"mixture", op.mixture, sum_of(2)}});
}

TEST_P(BackendTest, LossOverSlicesOfTheVocabulary) {
  for (const bool with_gradient : {false, true}) {
    for_each_size(compute(), [&](Trial& trial, Index tokens, Index slice) {
      const Index vocabulary = 2 * slice + (slice + 1) / 2;
      const Matrix logits = trial.blank(DType::F32, tokens, vocabulary);
      trial.randomize(logits, -10, 10);
      const std::array<Index, 5> edges{slice, vocabulary - 1, 0, slice - 1, 2 * slice};
      std::vector<std::int32_t> labels(tokens);
      for (Index i = 0; i < tokens; ++i) labels[i] = i < 5 ? edges[i] : i * 37 % vocabulary;
      compare_loss(trial, compute(), logits, labels, slice, with_gradient);
      if (with_gradient) compare_loss(trial, compute(), logits, labels, slice, true, 13);
    });
  }
}

TEST_P(BackendTest, LossOfExtremeLogits) {
  Trial trial(compute());
  const std::vector<std::int32_t> labels{3, 50, 50, 3, 50, 50};
  const Matrix logits = trial.random(DType::F32, 6, 60);
  trial.randomize(logits.row_range(0, 1), -5010, -5000);
  trial.randomize(logits.row_range(1, 1), 1e4, 1e4 + 10);
  set(logits, 2, 50, 19);  // sure and right: 1 - p is below a rounding of 1
  set(logits, 3, 30, 1e30F);
  set(logits, 4, 7, -kInfinity);
  set(logits, 5, 50, -300);
  compare_loss(trial, compute(), logits, labels, 25, true);
}

TEST_P(BackendTest, LossOfALogitThatIsNotFiniteIsNotFinite) {
  for (const float bad : {kNan, kInfinity}) {
    Trial trial(compute());
    const std::vector<std::int32_t> labels{3, 3, 3, 3, 3};
    const Matrix logits = trial.random(DType::F32, 5, 60);
    const std::array<Index, 4> places{0, 3, 24, 59};
    for (Index token = 0; token < 4; ++token) set(logits, token, places[token], bad);
    const Matrix state = trial.blank(DType::F32, 5, SoftmaxState::kColumns);
    const Matrix logprobs = trial.blank(DType::F32, 5, 1);
    trial.compare_runs(
        [&](Backend& backend) {
          backend.run(FoldLogits{logits.col_range(0, 25), 0, labels, state});
          backend.run(FoldLogits{logits.col_range(25, 35), 25, labels, state});
          backend.run(FinishLogprobs{state, logprobs});
        },
        {{"logprobs", logprobs, {64 * kRoundF32}}, {"state", state, kAnyValue}});
    for (Index token = 0; token < 5; ++token) {
      EXPECT_EQ(std::isfinite(get(logprobs, token, 0)), token == 4);
    }
  }
}

constexpr std::array<Index, 7> kVectorSizes{0, 1, 7, 16, 33, 4099, 140001};

TEST_P(BackendTest, SumSquaresOfLongVectors) {
  for (const Index size : kVectorSizes) {
    SCOPED_TRACE(size);
    Trial trial(compute());
    const SumSquares op{trial.random_vector(size), trial.blank(DType::F32, 1, 1)};
    // Sums in blocks or in double reach this; one running f32 sum does not.
    const Tolerance tolerance{0, 32 * kRoundF32};
    trial.compare(op, {{"sum", op.sum, tolerance}});
    if (size == 0) continue;
    set(op.values, 0, size - 1, kNan);
    trial.compare(op, {{"sum with NaN", op.sum, tolerance}});
  }
}

TEST_P(BackendTest, UpdateByAdamWAndSgd) {
  for (const bool adam : {false, true}) {
    for (const Index size : kVectorSizes) {
      SCOPED_TRACE(fmt::format("adam {}, size {}", adam, size));
      Trial trial(compute());
      const auto moment = [&] { return adam ? trial.random_vector(size) : Matrix{}; };
      Update op{trial.random_vector(size), trial.random_vector(size), moment(), moment(), 0.6F};
      op.learning_rate = 0.1;
      op.weight_decay = 0.2;
      op.beta1 = 0.9;
      op.beta2 = 0.999;
      op.epsilon = 0.01;
      trial.randomize(op.first_moment, 0, 0);
      trial.randomize(op.second_moment, 0, 0);
      for (op.step = 1; op.step <= 2; ++op.step) {
        trial.randomize(op.gradient);
        trial.compare(op, {{"weights", op.weights, {4 * kRoundF32}},
                           {"gradient", op.gradient},
                           {"first_moment", op.first_moment, {kRoundF32}},
                           {"second_moment", op.second_moment, {0, 8 * kRoundF32}}});
      }
    }
  }
}

}  // namespace
}  // namespace graft::testing

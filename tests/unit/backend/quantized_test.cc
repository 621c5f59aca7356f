#include "backend/cpu/kernels/quantized.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>

#include "backend/cpu/cpu_backend.h"
#include "backend/trial.h"
#include "platform/arithmetic.h"
#include "tensor/blocks.h"
#include "tensor/decode.h"
#include "tensor/scales.h"

namespace graft::testing {
namespace {

std::vector<DType> types_up_to(DType last) {
  std::vector<DType> types;
  for (int type = static_cast<int>(DType::Q8_0); type <= static_cast<int>(last); ++type) {
    types.push_back(static_cast<DType>(type));
  }
  return types;
}

/// Makes quantised matrices that end where a page that cannot be read begins.
class QuantizedTrial : public Trial {
 public:
  using Trial::Trial;

  Index fp8_tile_cols = 45;

  /// Any bytes at all. Rows are at least `cols` long.
  Matrix noise(DType type, Index rows, Index cols) {
    if (is_self_contained(type)) cols = round_up(cols, block_values(type));
    if (type == DType::FP4) cols = round_up(cols, kFp4Tile);
    Matrix matrix = Matrix::dense(random_bytes(storage_bytes(type, rows * cols)), type, rows, cols);
    if (is_self_contained(type)) return matrix;
    if (type == DType::FP4) {
      // Like the second matrix of a tensor.
      matrix.scales =
          &scales_.emplace_back(Scales{.row_length = cols,
                                       .tile_cols = kFp4Tile,
                                       .exponents = random_bytes(2 * matrix.size() / kFp4Tile),
                                       .origin = matrix.size()});
      return matrix;
    }
    Scales scales = {.row_length = cols, .tile_rows = 5, .tile_cols = fp8_tile_cols};
    if (type == DType::NF4) scales = {.row_length = matrix.size(), .tile_cols = 64};
    const Index tiles = ceil_div(matrix.size() / scales.row_length, scales.tile_rows) *
                        ceil_div(scales.row_length, scales.tile_cols);
    const Matrix factors = random(DType::BF16, 1, tiles);
    if (type == DType::FP8) randomize(factors, 0, 1.0 / 448);
    scales.type = factors.type;
    scales.factors = factors.data;
    matrix.scales = &scales_.emplace_back(scales);
    return matrix;
  }

  /// Values within about 1.
  Matrix weight(DType type, Index rows, Index cols) {
    const Matrix matrix = noise(type, rows, cols);
    if (is_self_contained(type)) {
      // Quantising takes long, so a few blocks are dealt out at random.
      const Index size = block_values(type);
      const Index bytes = storage_bytes(type, size);
      const Matrix values = random_vector(13 * size);
      std::vector<std::byte> few(13 * bytes);
      encode_values(type, std::span(values.floats(), values.cols), few.data());
      for (Index i = 0; i < matrix.size() / size; ++i) {
        std::memcpy(matrix.data + i * bytes, &few[dice_.below(13) * bytes], bytes);
      }
    } else if (type == DType::FP4) {
      std::byte* exponents = random_bytes(2 * matrix.size() / kFp4Tile);
      for (std::byte& exponent : std::span(exponents, 2 * matrix.size() / kFp4Tile)) {
        exponent = static_cast<std::byte>(122 + dice_.below(3));
      }
      scales_.back().exponents = exponents;
    } else if (type == DType::FP8) {
      for (std::byte& code : std::span(matrix.data, matrix.size())) {
        if ((code & std::byte{0x7f}) == std::byte{0x7f}) code = {};
      }
    }
    return matrix;
  }

  /// A [rows, cols] slice that starts at (1, first_col) of a weight, and ends in its last row.
  Matrix slice(DType type, Index rows, Index cols, Index first_col) {
    return weight(type, rows + 1, first_col + cols).block(1, rows, first_col, cols);
  }

 private:
  std::byte* random_bytes(Index count) {
    std::byte* bytes = blank(DType::BF16, 1, ceil_div(count, 2)).data + count % 2;
    for (Index i = 0; i < count; ++i) bytes[i] = static_cast<std::byte>(dice_.below(256));
    return bytes;
  }

  std::deque<Scales> scales_;
  Random dice_{3};
};

void expect_decoded_as_by_plain_loops(const Matrix& from, Isa isa) {
  SCOPED_TRACE(fmt::format("{} on {}: {} values from {}", dtype_name(from.type), isa_name(isa),
                           from.cols, from.offset));
  const Index stride = from.cols + cpu::kPiece;
  std::vector<float> memory(cpu::kPiece + from.rows * stride);
  const Matrix to = Matrix::dense(&memory[cpu::kPiece], DType::F32, from.rows, stride);
  cpu::quantized_kernels(isa).decode(from, to.col_range(0, from.cols));
  std::vector<float> expected(from.cols);
  for (Index row = 0; row < from.rows; ++row) {
    decode_run(from, from.position(row), expected);
    for (Index col = 0; col < from.cols; ++col) {
      const float value = to.floats(row)[col];
      if (std::isnan(value) && std::isnan(expected[col])) continue;
      ASSERT_EQ(std::bit_cast<std::uint32_t>(value), std::bit_cast<std::uint32_t>(expected[col]))
          << "at " << row << ", " << col;
    }
  }
}

TEST(QuantizedKernels, DecodeAnyBytesToTheBitsOfThePlainLoops) {
  for (const DType type : types_up_to(DType::FP4)) {
    QuantizedTrial trial(DType::F32);
    const Matrix whole = trial.noise(type, 200, 511);
    for (const Isa isa : supported_isas()) {
      expect_decoded_as_by_plain_loops(whole, isa);
      for (const Index first : {0, 1, 31, 32, 45, 250, 256}) {
        for (const Index count : {1, 2, 33, 64, 255}) {
          expect_decoded_as_by_plain_loops(whole.block(193, 7, first, count), isa);
        }
      }
    }
  }
}

TEST_P(BackendTest, MatmulTakesSlicesOfEveryQuantizedTypeInBothLayouts) {
  for (const DType type : types_up_to(DType::FP4)) {
    for (const auto& [m, n, k, first] :
         {std::array<Index, 4>{1, 1, 1, 5}, {3, 37, 301, 0}, {7, 70, 271, 37}, {50, 19, 35, 250}}) {
      SCOPED_TRACE(fmt::format("{}: m {} n {} k {}", dtype_name(type), m, n, k));
      QuantizedTrial trial(compute());
      const Matrix weight = trial.slice(type, n, k, first);
      std::array<Gemm, 2> gemms = {Gemm{.out = trial.blank(compute(), m, n)},
                                   Gemm{.out = trial.blank(DType::F32, m, k)}};
      gemms[0].add(trial.random(compute(), m, k), weight.transposed());
      gemms[1].add(trial.random(compute(), m, n), weight);
      trial.compare(Matmul{gemms},
                    {{"y", gemms[0].out, sum_of(k)}, {"dx", gemms[1].out, sum_of(n)}});
    }
  }
}

TEST_P(BackendTest, MatmulOfQuantizedWeightsAcrossSlabsAndBlocksOfColumns) {
  for (const DType type : {DType::Q4_K, DType::NF4}) {
    for (const auto& [m, n, k] :
         {std::array<Index, 3>{2, 9, 2100}, {50, 17, 1700}, {5, 1100, 150}, {50, 600, 21}}) {
      for (const bool by_columns : {false, true}) {
        SCOPED_TRACE(fmt::format("{}: m {} n {} k {} {}", dtype_name(type), m, n, k, by_columns));
        QuantizedTrial trial(compute());
        // An output by columns makes the weight the left factor of the transposed GEMM.
        Gemm gemm{.out = trial.blank(DType::F32, m, n, {.column_major = n == 600})};
        gemm.add(trial.random(compute(), m, 3), trial.random(DType::F32, n, 3).transposed());
        gemm.add(trial.random(compute(), m, k),
                 by_columns ? trial.slice(type, n, k, 0).transposed() : trial.slice(type, k, n, 0));
        trial.compare(Matmul{{&gemm, 1}}, {{"out", gemm.out, sum_of(k + 3)}});
      }
    }
  }
}

// As models lay them out, which a GPU's kernels for decode need.
constexpr Storage kAligned{.gap = 8};

TEST_P(BackendTest, MatmulOfDecodeTakesEveryQuantizedType) {
  for (const DType type : types_up_to(DType::FP4)) {
    const bool has_long_blocks = block_values(type) > 32;
    for (const auto& [m, k] : {std::array<Index, 2>{1, has_long_blocks ? 2304 : 2368},
                               {11, has_long_blocks ? 768 : 576}}) {
      SCOPED_TRACE(fmt::format("{}: m {} k {}", dtype_name(type), m, k));
      QuantizedTrial trial(compute());
      trial.fp8_tile_cols = 128;
      Gemm gemm{.out = trial.blank(DType::F32, m, 16)};
      gemm.add(trial.random(compute(), m, k, kAligned),
               trial.weight(type, 32, k).row_range(16, 16).transposed());
      trial.compare(Matmul{{&gemm, 1}}, {{"y", gemm.out, sum_of(k)}});
    }
  }
}

// The left factor is by columns, so that a GPU first makes bf16 of the whole weight.
TEST_P(BackendTest, MatmulOfPrefillTakesEveryQuantizedType) {
  for (const DType type : types_up_to(DType::FP4)) {
    SCOPED_TRACE(dtype_name(type));
    const Index k = block_values(type) > 32 ? 2304 : 2368;
    QuantizedTrial trial(compute());
    trial.fp8_tile_cols = 128;
    Gemm gemm{.out = trial.blank(DType::F32, 2, 72)};
    gemm.add(trial.random(compute(), 2, k, {.column_major = true}),
             trial.weight(type, 88, k).row_range(16, 72).transposed());
    trial.compare(Matmul{{&gemm, 1}}, {{"y", gemm.out, sum_of(k)}});
  }
}

TEST_P(BackendTest, MatmulOfDecodeJoinsLayersWithLoraAndBias) {
  constexpr Index kInputs = 512;
  for (const Index m : {1, 8, 9, 33, 70}) {
    SCOPED_TRACE(m);
    QuantizedTrial trial(compute());
    trial.fp8_tile_cols = kInputs;
    const Matrix x = trial.random(compute(), m, kInputs, kAligned);
    const std::array weights{trial.weight(DType::Q4_K, 133, kInputs),
                             trial.weight(DType::Q6_K, 8, kInputs),
                             trial.weight(DType::FP8, 19, kInputs),
                             trial.weight(DType::NF4, 5, 2 * kInputs).col_range(kInputs, kInputs),
                             trial.random(DType::BF16, 21, kInputs, {.gap = 32})};
    std::vector<Gemm> gemms;
    std::vector<Output> outputs;
    for (const Matrix& weight : weights) {
      const std::size_t i = gemms.size();
      const Index n = weight.rows;
      Gemm& gemm =
          gemms.emplace_back(Gemm{.out = trial.random(i % 3 == 1 ? DType::F32 : compute(), m, n),
                                  .alpha = 0.5F,
                                  .bias = i < 2 ? trial.random_vector(n) : Matrix{},
                                  .accumulate = i % 2 == 1});
      gemm.add(x, weight.transposed());
      if (i % 2 == 0) {
        gemm.add(trial.random(compute(), m, 11), trial.random(DType::F32, n, 11).transposed());
      }
      outputs.push_back({"y", gemm.out, sum_of(kInputs)});
    }
    trial.compare(Matmul{gemms}, outputs);
  }
}

TEST_P(BackendTest, MatmulOfDecodeKeepsAnFp8NanInItsColumn) {
  QuantizedTrial trial(compute());
  trial.fp8_tile_cols = 32;
  const Matrix weight = trial.weight(DType::FP8, 3, 64);
  weight.data[64 + 37] = std::byte{0xff};
  Gemm gemm{.out = trial.blank(DType::F32, 1, 3)};
  gemm.add(trial.random(compute(), 1, 64, kAligned), weight.transposed());
  trial.compare(Matmul{{&gemm, 1}}, {{"y", gemm.out, sum_of(64)}});
}

TEST_P(BackendTest, CopyDecodesEveryQuantizedType) {
  const std::vector<std::int32_t> ids = {2, 0, 2};
  for (const DType type : types_up_to(DType::FP4)) {
    SCOPED_TRACE(dtype_name(type));
    QuantizedTrial trial(compute());
    const Matrix table = trial.slice(type, 3, type == DType::Q6_K ? 4200 : 300, 7);
    const Matrix rows = trial.blank(compute(), 3, table.cols);
    trial.compare(Copy{.from = table, .to = rows, .from_rows = ids, .scale = 2}, {{"rows", rows}});
    const Matrix sums = trial.random(DType::F32, 3, table.cols);
    trial.compare(Copy{.from = table, .to = sums, .to_rows = ids, .accumulate = true},
                  {{"sums", sums, sum_of(3)}});
    const Matrix columns = trial.blank(DType::F32, 3, 3);
    trial.compare(Copy{.from = table.transposed(), .to = columns, .from_rows = ids},
                  {{"columns", columns}});
  }
}

double value_at(const Matrix& matrix, Index row, Index col) {
  float value = 0;
  decode_run(matrix, matrix.position(row, col), std::span(&value, 1));
  return value;
}

std::vector<double> rounded_to_int8(const Matrix& x, Index row) {
  std::vector<double> values;
  for (Index first = 0; first < x.cols; first += 32) {
    float largest = 0;
    for (Index i = first; i < first + 32; ++i)
      largest = std::max(largest, std::abs(get(x, row, i)));
    for (Index i = first; i < first + 32; ++i) {
      const float code = largest == 0 ? 0 : std::nearbyint(get(x, row, i) * (127 / largest));
      values.push_back(double{code} * largest / 127);
    }
  }
  return values;
}

std::vector<float> gemm_with(Isa isa, int threads, QuantizedDots dots, const Gemm& gemm) {
  const Matmul op{{&gemm, 1}};
  const DType compute = gemm.terms()[0].a.type;
  check(op, compute);
  make_cpu_backend(compute, isa, threads, dots)->run(op);
  return {gemm.out.floats(), gemm.out.floats() + gemm.out.size()};
}

bool has_tiles(Isa isa, DType type) {
  const bool whole_bytes = type == DType::Q8_0 || type == DType::IQ4_NL || type == DType::IQ4_XS;
  return uses_any(isa, kAvx2) && (!whole_bytes || multiplies_int8(isa));
}

void expect_int8_gemm(QuantizedTrial& trial, const Matrix& x, const Matrix& weight) {
  Gemm gemm{.out = trial.blank(DType::F32, x.rows, weight.rows, {.gap = 0})};
  gemm.add(x, weight.transposed());
  std::vector<double> expected;
  double largest_term = 0;
  for (Index row = 0; row < x.rows; ++row) {
    const std::vector<double> rounded = rounded_to_int8(x, row);
    for (Index col = 0; col < weight.rows; ++col) {
      double& sum = expected.emplace_back();
      for (Index i = 0; i < x.cols; ++i) {
        const double term = rounded[i] * value_at(weight, col, i);
        sum += term;
        largest_term = std::max(largest_term, std::abs(term));
      }
    }
  }
  for (const Isa isa : supported_isas()) {
    const std::vector<float> actual = gemm_with(isa, 1, QuantizedDots::Int8, gemm);
    if (x.rows > 8 && !has_tiles(isa, weight.type)) {
      EXPECT_EQ(actual, gemm_with(isa, 1, QuantizedDots::Float, gemm));
      continue;
    }
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const double allowed = sum_of(x.cols).absolute * largest_term + 1e-6 * std::abs(expected[i]);
      ASSERT_NEAR(actual[i], expected[i], allowed) << isa_name(isa) << " at " << i;
    }
    EXPECT_EQ(gemm_with(isa, 3, QuantizedDots::Int8, gemm), actual);
  }
}

TEST_P(BackendTest, Int8DotsRoundOnlyTheActivations) {
  for (const DType type : types_up_to(DType::MXFP4)) {
    SCOPED_TRACE(dtype_name(type));
    QuantizedTrial trial(compute());
    const Index block = block_values(type);
    for (const auto& [m, n, k] : {std::array<Index, 3>{1, 131, block},
                                  {6, 3, 2 * block},
                                  {7, 5, 512 + block},
                                  {8, 1, block},
                                  {9, 67, 256 + block}}) {
      const Matrix x = trial.random(compute(), m, k);
      if (m > 1) trial.randomize(x.block(1, 1, 0, 32), 0, 0);
      expect_int8_gemm(trial, x, trial.slice(type, n, k, block));
    }
  }
}

TEST_P(BackendTest, Int8DotsTakeMoreRowsThanAreRoundedAtOnce) {
  QuantizedTrial trial(compute());
  for (const Index rows : {513, 590}) {
    expect_int8_gemm(trial, trial.random(compute(), rows, 64), trial.weight(DType::Q4_1, 3, 64));
  }
}

// These activations lose nothing by being rounded.
TEST_P(BackendTest, Int8DotsJoinOtherTermsAndGemms) {
  for (const Index rows : {2, 70}) {
    QuantizedTrial trial(compute());
    const Matrix x = trial.random(compute(), rows, 256);
    for (Index i = 0; i < x.size(); ++i) {
      const float whole = i % 32 == 5 ? 127 : std::round(100 * get(x, i / 256, i % 256));
      set(x, i / 256, i % 256, whole / 128);
    }
    const Matrix before = trial.random(DType::F32, rows, 4 * 70, {.gap = 0});
    const Matrix out = trial.blank(DType::F32, rows, before.cols, {.gap = 0});
    std::array<Gemm, 4> gemms;
    for (Index i = 0; i < 4; ++i) {
      Gemm& gemm = gemms[i] = {.out = out.col_range(70 * i, 70),
                               .alpha = 0.5F,
                               .bias = i < 3 ? trial.random_vector(70) : Matrix{},
                               .accumulate = i % 2 == 1};
      if (i < 2) gemm.add(trial.random(compute(), rows, 3), trial.random(compute(), 3, 70));
      gemm.add(x, trial.weight(i == 1 ? DType::Q6_K : DType::Q4_K, 70, 256).transposed());
    }
    const auto value = [&](Index row, Index col) {
      const Gemm& gemm = gemms[col / 70];
      double sum = 0;
      for (const auto& [a, b, low_precision] : gemm.terms()) {
        for (Index i = 0; i < a.cols; ++i) sum += get(a, row, i) * value_at(b, i, col % 70);
      }
      return sum / 2 + (gemm.bias ? get(gemm.bias, 0, col % 70) : 0) +
             (gemm.accumulate ? get(before, row, col) : 0);
    };
    for (const Isa isa : supported_isas()) {
      if (rows > 8 && !has_tiles(isa, DType::Q4_K)) continue;
      std::copy_n(before.floats(), before.size(), out.floats());
      make_cpu_backend(compute(), isa, 3, QuantizedDots::Int8)->run(Matmul{gemms});
      for (Index i = 0; i < out.size(); i += 3) {
        ASSERT_NEAR(out.floats()[i], value(i / out.cols, i % out.cols), sum_of(256).absolute)
            << isa_name(isa) << " at " << i;
      }
    }
  }
}

TEST_P(BackendTest, Int8DotsDoNotSaturate) {
  for (const DType type : types_up_to(DType::MXFP4)) {
    SCOPED_TRACE(dtype_name(type));
    QuantizedTrial trial(compute());
    const Matrix x = trial.blank(compute(), 4, 256);
    trial.randomize(x, 127, 127);
    trial.randomize(x.row_range(1, 2), -127, -127);
    // Between them, these bytes give each type's least and greatest codes.
    constexpr std::array kFills = {0x00, 0x77, 0x7f, 0x80, 0xff};
    const Matrix weight = trial.noise(type, kFills.size(), x.cols);
    blocks::with_layout(type, [&]<class Block>(blocks::Tag<Block> /*tag*/) {
      for (Index i = 0; i < weight.size() / Block::kValues; ++i) {
        std::byte* bytes = weight.data + i * sizeof(Block);
        std::memset(bytes, kFills[i * Block::kValues / x.cols], sizeof(Block));
        Block& block = *reinterpret_cast<Block*>(bytes);
        if constexpr (Block::kType == DType::MXFP4) {
          block.exponent = 128;
        } else {
          block.unit = blocks::Half::of(1);
        }
        if constexpr (Block::kShifted) block.shift_unit = blocks::Half::of(1);
      }
    });
    expect_int8_gemm(trial, x, weight);
    expect_int8_gemm(trial, x.row_range(0, 2), weight);
  }
}

TEST_P(BackendTest, Int8DotsKeepValuesThatAreNotFiniteInSightAndInTheirRow) {
  for (const DType type : {DType::Q8_0, DType::Q4_K}) {
    QuantizedTrial trial(compute());
    const Matrix x = trial.random(compute(), 3, 256);
    set(x, 0, 77, kNan);
    set(x, 2, 5, -kInfinity);
    Gemm gemm{.out = trial.blank(DType::F32, 3, 1, {.gap = 0})};
    gemm.add(x, trial.weight(type, 1, 256).transposed());
    for (const Isa isa : supported_isas()) {
      const std::vector<float> out = gemm_with(isa, 1, QuantizedDots::Int8, gemm);
      EXPECT_TRUE(!std::isfinite(out[0]) && std::isfinite(out[1]) && !std::isfinite(out[2]));
    }
  }
}

TEST_P(BackendTest, Int8DotsLeaveOtherGemmsAndTermsInFloats) {
  QuantizedTrial trial(compute());
  const Matrix blocks = trial.weight(DType::Q8_0, 64, 96);
  const Matrix whole = blocks.col_range(0, 64).transposed();
  const std::vector<Matrix> cases = {whole.transposed(), blocks.col_range(1, 64).transposed(),
                                     blocks.col_range(0, 63).transposed(),
                                     trial.weight(DType::NF4, 64, 64).transposed(),
                                     trial.random(DType::BF16, 64, 64).transposed()};
  const Index rows = 1;
  const Isa isa = supported_isas().back();
  for (const Matrix& b : cases) {
    Gemm gemm{.out = trial.blank(DType::F32, rows, b.cols, {.gap = 0})};
    gemm.add(trial.random(compute(), rows, b.rows), b);
    const std::vector<float> floats = gemm_with(isa, 1, QuantizedDots::Float, gemm);
    EXPECT_EQ(gemm_with(isa, 1, QuantizedDots::Int8, gemm), floats);
    if (b.row_major()) continue;
    const Matrix zeros = trial.blank(compute(), rows, whole.rows);
    trial.randomize(zeros, 0, 0);
    EXPECT_EQ(gemm_with(isa, 1, QuantizedDots::Int8, gemm.add(zeros, whole)), floats);
  }
}

}  // namespace
}  // namespace graft::testing

#include "backend/trial.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/contenders.h"
#include "backend/reference/reference_backend.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft::testing {
namespace {

constexpr Index kGuardBytes = 256;
constexpr int kNanInEveryType = 0xff;

/// `m` or its transpose: the one whose rows are consecutive in memory.
Matrix as_stored(const Matrix& m) { return m.row_major() ? m : m.transposed(); }

std::vector<float> values_of(const Matrix& m) {
  const Matrix lines = as_stored(m);
  std::vector<float> values(m.size());
  for (Index i = 0; i < lines.rows; ++i) {
    decode_values(m.type, lines.at(i), std::span(values).subspan(i * lines.cols, lines.cols));
  }
  return values;
}

void erase(const std::vector<Output>& outputs) {
  for (const Output& output : outputs) {
    const Matrix lines = as_stored(output.matrix);
    for (Index i = 0; i < lines.rows; ++i) {
      std::memset(lines.at(i), 0, storage_bytes(lines.type, lines.cols));
    }
  }
}

/// Two values within the tolerance can still be stored one step apart, but only when they straddle
/// a rounding boundary. Counting those tells rounding to nearest from truncation.
void expect_close(const Output& output, const std::vector<float>& expected) {
  const auto& [name, matrix, tolerance] = output;
  if (std::isinf(tolerance.absolute)) return;
  const bool exact = tolerance.absolute == 0 && tolerance.relative == 0;
  const double step = exact ? 0 : 2 * (matrix.type == DType::F32 ? kRoundF32 : kRoundBf16);
  const double underflow = exact ? 0 : std::numeric_limits<float>::min();
  const std::vector<float> actual = values_of(matrix);
  const Index line = as_stored(matrix).cols;
  Index straddles = 0;
  double likely_straddles = 0;
  for (Index i = 0, count = matrix.size(); i < count; ++i) {
    const double want = expected[i];
    const double got = actual[i];
    const double allowed = tolerance.absolute + tolerance.relative * std::abs(want) + underflow;
    const double spacing = step * std::abs(want);
    const double error = std::abs(got - want);
    if (std::isfinite(want) ? !(error <= allowed + spacing) : std::isfinite(got)) {
      FAIL() << fmt::format("{}{}[{}, {}] is {}, not {} within {}", name,
                            matrix.row_major() ? "" : " transposed", i / line, i % line, got, want,
                            allowed + spacing);
    }
    if (error > allowed) ++straddles;
    if (spacing > 0) likely_straddles += std::fmin(1.0, 4 * allowed / spacing);
  }
  EXPECT_LE(straddles, 3 + likely_straddles) << name << " is not rounded to nearest";
}

}  // namespace

float get(const Matrix& m, Index row, Index col) {
  float value = 0;
  decode_values(m.type, m.at(row, col), std::span(&value, 1));
  return value;
}

void set(const Matrix& m, Index row, Index col, float value) {
  encode_values(m.type, std::span(&value, 1), m.at(row, col));
}

Trial::Trial(DType compute) : compute_(compute), reference_(make_reference_backend(compute)) {}

Matrix Trial::blank(DType type, Index rows, Index cols, Storage storage) {
  if (storage.column_major) std::swap(rows, cols);
  const Index stride = cols + storage.gap;
  const Index elements = rows == 0 ? 0 : (rows - 1) * stride + cols;
  const Index size =
      kGuardBytes + storage_bytes(type, elements) + (storage.unaligned && !tests_gpu() ? 1 : 0);
  const Index page = ::sysconf(_SC_PAGESIZE);
  const Buffer memory = allocate_host(round_up(size, page) + page);
  std::byte* end = memory.get() + round_up(size, page);
  ensure(::mprotect(end, page, PROT_NONE) == 0, "a guard page");
  std::byte* begin = end - size;
  std::memset(begin, kNanInEveryType, size);
  regions_.push_back({memory, {begin, end}, open_to_contenders({memory.get(), end})});
  const Matrix lines{begin + kGuardBytes, type, rows, cols, stride, 1};
  return storage.column_major ? lines.transposed() : lines;
}

Matrix Trial::random(DType type, Index rows, Index cols, Storage storage) {
  const Matrix m = blank(type, rows, cols, storage);
  randomize(m);
  return m;
}

void Trial::randomize(const Matrix& m, double low, double high) {
  const Matrix lines = as_stored(m);
  std::vector<float> values(lines.cols);
  for (Index i = 0; i < lines.rows; ++i) {
    for (float& value : values) value = static_cast<float>(low + (high - low) * random_.uniform());
    encode_values(m.type, values, lines.at(i));
  }
}

std::vector<std::int32_t> Trial::distinct(Index count, Index limit) {
  std::vector<std::int32_t> numbers(limit);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (Index i = 0; i < count; ++i) std::swap(numbers[i], numbers[i + random_.below(limit - i)]);
  numbers.resize(count);
  return numbers;
}

void Trial::compare_runs(FunctionRef<void(Backend&)> action, const std::vector<Output>& outputs) {
  if (::testing::Test::HasFailure()) return;
  const Snapshot before = save();
  erase(outputs);
  const Snapshot all_but_outputs = save();

  restore(before);
  action(*reference_);
  const Snapshot after = save();
  std::vector<std::vector<float>> expected;
  expected.reserve(outputs.size());
  for (const Output& output : outputs) expected.push_back(values_of(output.matrix));

  for (const auto& [first, second] : contenders(compute_)) {
    SCOPED_TRACE(first->description());
    restore(before);
    action(*first);
    finish(*first);
    for (std::size_t i = 0; i < outputs.size(); ++i) expect_close(outputs[i], expected[i]);
    const Snapshot alone = save();
    erase(outputs);
    EXPECT_TRUE(holds(all_but_outputs)) << "memory outside the outputs changed";
    restore(before);
    action(*second);
    finish(*second);
    EXPECT_TRUE(holds(alone)) << "a second run gives other bits";
  }
  restore(after);
}

Trial::Snapshot Trial::save() const {
  Snapshot snapshot;
  for (const Region& region : regions_) {
    snapshot.emplace_back(region.bytes.data(), region.bytes.data() + region.bytes.size());
  }
  return snapshot;
}

void Trial::restore(const Snapshot& snapshot) {
  for (std::size_t i = 0; i < snapshot.size(); ++i) {
    std::memcpy(regions_[i].bytes.data(), snapshot[i].data(), snapshot[i].size());
  }
}

bool Trial::holds(const Snapshot& snapshot) const {
  for (std::size_t i = 0; i < snapshot.size(); ++i) {
    if (std::memcmp(regions_[i].bytes.data(), snapshot[i].data(), snapshot[i].size()) != 0) {
      return false;
    }
  }
  return true;
}

INSTANTIATE_TEST_SUITE_P(, BackendTest, ::testing::Values(DType::F32, DType::BF16),
                         [](const auto& test) { return std::string(dtype_name(test.param)); });

}  // namespace graft::testing

#include "backend/self_test/bench.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/transfers.h"
#include "platform/arithmetic.h"
#include "tensor/scales.h"

namespace graft::self_test {

std::vector<float> Bench::draw(Index count, double reach) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(reach * (2 * random_.uniform() - 1));
  return values;
}

std::span<const std::byte> Bench::keep_encoded(DType type, std::span<const float> values) {
  std::vector<std::byte>& bytes = stored_.emplace_back(storage_bytes(type, std::ssize(values)));
  encode_values(type, values, bytes.data());
  return bytes;
}

Matrix Bench::matrix(DType type, Index rows, Index cols, double reach) {
  const Buffer memory =
      backend_.allocate(float_bytes(type, rows * cols + LowRankUpdate::kReadableBeyond));
  write_bytes(backend_, keep_encoded(type, draw(rows * cols, reach)), memory.get());
  held_.push_back({memory, Matrix::dense(memory.get(), type, rows, cols)});
  return held_.back().matrix;
}

Matrix Bench::signs(Index rows, Index cols) {
  const Matrix result = values(rows, cols);
  std::vector<float> all = draw(rows * cols, 1);
  for (float& value : all) value = std::copysign(1.0F, value);
  write_bytes(backend_, keep_encoded(compute, all), result.data);
  return result;
}

Matrix Bench::words(Index rows, Index cols) {
  const Buffer memory = backend_.allocate(float_bytes(DType::F32, rows * cols));
  held_.push_back({memory, Matrix::dense(memory.get(), DType::F32, rows, cols), true});
  return held_.back().matrix;
}

Integers Bench::integers(Index count) {
  return {reinterpret_cast<std::int32_t*>(words(1, count).data), static_cast<std::size_t>(count)};
}

Matrix Bench::weight(DType type, Index rows, Index cols) {
  const Index count = rows * cols;
  StoredTensor tensor{type, {rows, cols}};
  if (is_self_contained(type)) {
    tensor.bytes = keep_encoded(type, draw(count, 1));
    return weights_.emplace_back(backend_, tensor).matrix;
  }
  const auto bytes = [this](Index size, unsigned min, unsigned mask) {
    std::vector<std::byte>& all = stored_.emplace_back(size);
    for (std::byte& value : all) value = static_cast<std::byte>(min + (random_.next() & mask));
    return std::span<const std::byte>(all);
  };
  // Without its second bit, an E4M3 code is below 2.
  tensor.bytes = bytes(storage_bytes(type, count), 0, type == DType::FP8 ? 0xbf : 0xff);
  Scales scales{.row_length = type == DType::NF4 ? count : cols, .tile_cols = kFp4Tile};
  const Index tiles = count / kFp4Tile;
  if (type == DType::FP4) {
    scales.exponents = bytes(tiles, 122, 3).data();
  } else {
    scales.factors = keep_encoded(DType::F32, draw(tiles, 1)).data();
  }
  if (type == DType::NF4) {
    scales.codes = bytes(tiles, 0, 0xff).data();
    scales.levels = keep_encoded(DType::F32, draw(256, 1)).data();
    scales.codes_per_factor = 4;
    scales.shift = 0.25F;
  }
  tensor.scales = std::make_shared<Scales>(scales);
  return weights_.emplace_back(backend_, tensor).matrix;
}

std::span<const Span> Bench::spans(const std::vector<Index>& lengths,
                                   const std::vector<Index>& pasts) {
  std::vector<Span>& all = spans_.emplace_back();
  Index begin = 0;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    Span& span = all.emplace_back(Span{std::exchange(begin, begin + lengths[i]), lengths[i]});
    if (pasts.empty()) continue;
    std::vector<std::int32_t>& pages =
        pages_.emplace_back(ceil_div(pasts[i] + lengths[i], kPageTokens));
    std::iota(pages.rbegin(), pages.rend(),
              std::exchange(pages_used_, pages_used_ + std::ssize(pages)));
    span = {span.begin, span.length, pasts[i], pages, static_cast<Index>(lengths.size() - 1 - i)};
  }
  return all;
}

double Bench::error_against(Bench& reference) {
  double worst = 0;
  for (std::size_t i = 0; i < held_.size(); ++i) {
    const Matrix& matrix = held_[i].matrix;
    const Buffer own = backend_.view(matrix);
    const Buffer right = reference.backend_.view(reference.held_.at(i).matrix);
    if (std::memcmp(own.get(), right.get(), float_bytes(matrix.type, matrix.size())) == 0) continue;
    if (held_[i].is_exact) return 1;
    std::vector<float> got(matrix.size());
    std::vector<float> wanted(matrix.size());
    decode_values(matrix.type, own.get(), got);
    decode_values(matrix.type, right.get(), wanted);
    double largest = 0;
    double difference = 0;
    for (std::size_t j = 0; j < got.size(); ++j) {
      if (std::isnan(got[j] - wanted[j])) return NAN;
      largest = std::max<double>(largest, std::abs(wanted[j]));
      difference = std::max<double>(difference, std::abs(got[j] - wanted[j]));
    }
    if (difference > 0) worst = std::max(worst, difference / largest);
  }
  return worst;
}

}  // namespace graft::self_test

#include "formats/lazy_tensor.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace graft {
namespace {

// Each column needs every row, so the values are kept until all columns have been read.
class DecodedOnce {
 public:
  explicit DecodedOnce(std::shared_ptr<const LazyTensor> source) : source_(std::move(source)) {}

  std::shared_ptr<const std::vector<float>> for_columns(Index count) {
    const std::lock_guard lock(mutex_);
    if (!values_) values_ = std::make_shared<const std::vector<float>>(source_->to_f32());
    served_ += count;
    if (served_ < source_->cols()) return values_;
    served_ = 0;
    return std::move(values_);
  }

 private:
  std::shared_ptr<const LazyTensor> source_;
  std::mutex mutex_;
  std::shared_ptr<const std::vector<float>> values_;
  Index served_ = 0;
};

}  // namespace

LazyTensor LazyTensor::of(StoredTensor tensor) {
  LazyTensor lazy{.type = tensor.type, .shape = tensor.shape};
  if (tensor.self_contained()) {
    const std::size_t size = storage_bytes(tensor.type, lazy.cols());
    lazy.stored_row = [bytes = tensor.bytes, size](Index row) {
      return bytes.subspan(row * size, size);
    };
  }
  lazy.decode = [stored = std::move(tensor)](Index first, std::span<float> values) {
    stored.decode_rows(first, values);
  };
  return lazy;
}

void LazyTensor::encode(Index first, Index count, DType to_type, std::byte* to) const {
  if (stored_row && to_type == type) {
    for (Index row = first; row < first + count; ++row) {
      to = std::ranges::copy(stored_row(row), to).out;
    }
    return;
  }
  std::vector<float> values(count * cols());
  decode(first, values);
  encode_values(to_type, values, to);
}

std::vector<float> LazyTensor::to_f32() const {
  std::vector<float> values(element_count(shape));
  decode(0, values);
  return values;
}

LazyTensor LazyTensor::with_rows(std::function<Index(Index)> source_row) const {
  LazyTensor result{.type = type, .shape = shape};
  if (stored_row) {
    result.stored_row = [stored = stored_row, source_row](Index row) {
      return stored(source_row(row));
    };
  }
  result.decode = [source = decode, row_of = std::move(source_row), width = cols()](
                      Index first, std::span<float> values) {
    for (Index row = 0; row * width < std::ssize(values); ++row) {
      source(row_of(first + row), values.subspan(row * width, width));
    }
  };
  return result;
}

LazyTensor LazyTensor::transposed() const {
  if (transpose) return *transpose;
  const auto source = std::make_shared<const LazyTensor>(*this);
  const auto gather = [whole = std::make_shared<DecodedOnce>(source), width = rows(),
                       height = cols()](Index first, std::span<float> values) {
    const Index count = std::ssize(values) / width;
    const auto all = whole->for_columns(count);
    for (Index col = 0; col < width; ++col) {
      for (Index row = 0; row < count; ++row) {
        values[row * width + col] = (*all)[col * height + first + row];
      }
    }
  };
  return {.type = type, .shape = {cols(), rows()}, .decode = gather, .transpose = source};
}

LazyTensor LazyTensor::changed(
    std::function<void(Index first, std::span<float> values)> change) const {
  const auto both = [source = decode, then = std::move(change)](Index first,
                                                                std::span<float> values) {
    source(first, values);
    then(first, values);
  };
  return {.type = type, .shape = shape, .decode = both};
}

}  // namespace graft

#include "formats/lazy_tensor.h"

#include <algorithm>
#include <utility>

namespace graft {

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
  const auto gather = [source = *this](Index first, std::span<float> values) {
    const Index width = source.rows();
    std::vector<float> source_row(source.cols());
    for (Index col = 0; col < width; ++col) {
      source.decode(col, source_row);
      for (Index row = 0; row * width < std::ssize(values); ++row) {
        values[row * width + col] = source_row[first + row];
      }
    }
  };
  return {.type = type, .shape = {cols(), rows()}, .decode = gather};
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

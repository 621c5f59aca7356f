#include "tensor/stored_tensor.h"

#include <functional>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "tensor/decode.h"

namespace graft {

std::int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::string format_shape(const Shape& shape) {
  std::string text = "[";
  for (const std::int64_t size : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(size);
  }
  return text + "]";
}

StoredTensor StoredTensor::of(std::span<const float> values, Shape shape) {
  return {DType::F32, std::move(shape), std::as_bytes(values)};
}

Index StoredTensor::row_count() const {
  if (shape.empty()) return 1;
  return std::accumulate(shape.begin(), shape.end() - 1, Index{1}, std::multiplies<>());
}

Matrix StoredTensor::matrix() const {
  Matrix view =
      Matrix::dense(const_cast<std::byte*>(bytes.data()), type, row_count(), row_length());
  view.scales = scales.get();
  return view;
}

void StoredTensor::decode_rows(Index first_row, std::span<float> whole_rows) const {
  if (whole_rows.empty()) return;
  const Matrix view = matrix();
  const Index count = std::ssize(whole_rows);
  ensure(
      first_row >= 0 && view.position(first_row) + count <= view.size() && count % view.cols == 0,
      "to decode whole rows that the tensor has");
  decode_run(view, view.position(first_row), whole_rows);
}

std::vector<float> StoredTensor::to_f32() const {
  std::vector<float> values(element_count(shape));
  decode_rows(0, values);
  return values;
}

}  // namespace graft

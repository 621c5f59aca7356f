#include "tensor/stored_tensor.h"

#include <functional>
#include <numeric>
#include <utility>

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

std::vector<float> StoredTensor::to_f32() const {
  std::vector<float> values(element_count(shape));
  decode_values(type, bytes.data(), values);
  return values;
}

}  // namespace graft

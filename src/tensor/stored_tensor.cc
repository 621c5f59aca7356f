#include "tensor/stored_tensor.h"

#include <fmt/format.h>

#include <functional>
#include <numeric>
#include <utility>

#include "platform/error.h"
#include "tensor/decode.h"
#include "tensor/scales.h"

namespace graft {

std::int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

StoredTensor StoredTensor::of(std::span<const float> values, Shape shape) {
  return {DType::F32, std::move(shape), std::as_bytes(values)};
}

Index StoredTensor::row_count() const {
  if (shape.empty()) return 1;
  return std::accumulate(shape.begin(), shape.end() - 1, Index{1}, std::multiplies<>());
}

StoredTensor StoredTensor::row_range(Index first, Index count) const {
  ensure(first >= 0 && count >= 0 && first + count <= row_count() && !bytes.empty(),
         "to take rows that the tensor has");
  const Index start = matrix().position(first);
  const Index lead = start % block_values(type);
  ensure(lead == 0 || scales != nullptr, "rows to be whole blocks");
  StoredTensor rows{type,
                    {count, row_length()},
                    bytes.subspan(storage_bytes(type, start - lead),
                                  storage_bytes(type, lead + count * row_length()))};
  if (scales == nullptr) return rows;
  Scales moved = *scales;
  moved.origin += start - lead;
  moved.lead = lead;
  rows.scales = std::make_shared<Scales>(moved);
  return rows;
}

Matrix StoredTensor::matrix() const {
  Matrix view =
      Matrix::dense(const_cast<std::byte*>(bytes.data()), type, row_count(), row_length());
  view.scales = scales.get();
  if (scales != nullptr) view.offset = scales->lead;
  return view;
}

void StoredTensor::decode_rows(Index first_row, std::span<float> whole_rows) const {
  if (whole_rows.empty()) return;
  const Matrix view = matrix();
  const Index count = std::ssize(whole_rows);
  ensure(first_row >= 0 && first_row * view.cols + count <= view.size() && count % view.cols == 0,
         "to decode whole rows that the tensor has");
  decode_run(view, view.position(first_row), whole_rows);
}

std::vector<float> StoredTensor::to_f32() const {
  std::vector<float> values(element_count(shape));
  decode_rows(0, values);
  return values;
}

}  // namespace graft

#include "formats/lazy_tensor.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "platform/error.h"

namespace graft {
namespace {

using Values = std::shared_ptr<const std::vector<float>>;

// Each column of a matrix needs every row, so its values are kept until all columns have been read,
// or until the reader has moved on to other matrices of the tensor.
class DecodedMatrices {
 public:
  explicit DecodedMatrices(std::shared_ptr<const LazyTensor> source)
      : source_(std::move(source)),
        rows_(source_->shape.end()[-2]),
        served_(source_->rows() / rows_) {}

  Values for_columns(Index matrix, Index count) {
    const std::lock_guard lock(mutex_);
    auto entry = std::ranges::find(held_, matrix, &Held::matrix);
    if (entry == held_.end()) {
      if (held_.size() == kMaxHeld) held_.erase(held_.begin());
      auto values = std::make_shared<std::vector<float>>(rows_ * source_->cols());
      source_->decode(matrix * rows_, *values);
      entry = held_.insert(held_.end(), {matrix, std::move(values)});
    }
    Values values = entry->values;
    served_[matrix] += count;
    if (served_[matrix] >= source_->cols()) {
      served_[matrix] -= source_->cols();
      held_.erase(entry);
    }
    return values;
  }

 private:
  static constexpr std::size_t kMaxHeld = 2;

  struct Held {
    Index matrix = 0;
    Values values;
  };

  std::shared_ptr<const LazyTensor> source_;
  Index rows_;
  std::mutex mutex_;
  std::vector<Index> served_;
  std::vector<Held> held_;
};

struct JoinedParts {
  std::vector<LazyTensor> parts;
  /// Each part's first row, and then the number of all rows.
  std::vector<Index> starts = {0};

  std::size_t part_of(Index row) const {
    return std::ranges::upper_bound(starts, row) - starts.begin() - 1;
  }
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
  lazy.stored = std::make_shared<const StoredTensor>(std::move(tensor));
  lazy.decode = [whole = lazy.stored](Index first, std::span<float> values) {
    whole->decode_rows(first, values);
  };
  return lazy;
}

LazyTensor LazyTensor::joined(std::vector<LazyTensor> parts, Shape shape) {
  LazyTensor result{.type = parts.at(0).type, .shape = std::move(shape)};
  const auto all = std::make_shared<JoinedParts>(JoinedParts{std::move(parts)});
  bool stored_alike = true;
  for (const LazyTensor& part : all->parts) {
    ensure(part.cols() == result.cols(), "parts to have rows of one length");
    all->starts.push_back(all->starts.back() + part.rows());
    stored_alike = stored_alike && part.stored_row && part.type == result.type;
  }
  ensure(all->starts.back() == result.rows(), "parts to fill their tensor");
  if (stored_alike) {
    result.stored_row = [all](Index row) {
      const std::size_t part = all->part_of(row);
      return all->parts[part].stored_row(row - all->starts[part]);
    };
  }
  result.decode = [all, width = result.cols()](Index first, std::span<float> values) {
    for (std::size_t part = all->part_of(first); !values.empty(); ++part) {
      const Index count = std::min(std::ssize(values) / width, all->starts[part + 1] - first);
      all->parts[part].decode(first - all->starts[part], values.first(count * width));
      values = values.subspan(count * width);
      first += count;
    }
  };
  return result;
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
  return with_rows(shape, std::move(source_row));
}

LazyTensor LazyTensor::with_rows(Shape new_shape, std::function<Index(Index)> source_row) const {
  LazyTensor result{.type = type, .shape = std::move(new_shape)};
  ensure(result.cols() == cols(), "rows to keep their length");
  if (stored_row) {
    result.stored_row = [bytes_of = stored_row, source_row](Index row) {
      return bytes_of(source_row(row));
    };
  }
  result.decode = [source = decode, row_of = std::move(source_row), width = cols()](
                      Index first, std::span<float> values) {
    // Rows that stay together are decoded together.
    for (Index run = 0; !values.empty(); first += run, values = values.subspan(run * width)) {
      const Index start = row_of(first);
      run = 1;
      while (run * width < std::ssize(values) && row_of(first + run) == start + run) ++run;
      source(start, values.first(run * width));
    }
  };
  return result;
}

LazyTensor LazyTensor::row_range(Index first, Index count) const {
  return with_rows({count, cols()}, [first](Index row) { return first + row; });
}

LazyTensor LazyTensor::with_columns(const std::function<Index(Index)>& source_column) const {
  const auto sources = std::make_shared<std::vector<Index>>(cols());
  for (Index col = 0; col < cols(); ++col) (*sources)[col] = source_column(col);
  return changed([sources, width = cols()](Index /*first*/, std::span<float> values) {
    std::vector<float> before(width);
    for (; !values.empty(); values = values.subspan(width)) {
      std::ranges::copy(values.first(width), before.begin());
      for (Index col = 0; col < width; ++col) values[col] = before[(*sources)[col]];
    }
  });
}

LazyTensor LazyTensor::transposed() const {
  if (transpose) return *transpose;
  ensure(shape.size() >= 2, "to transpose matrices");
  Shape swapped = shape;
  std::swap(swapped.end()[-2], swapped.back());
  const auto source = std::make_shared<const LazyTensor>(*this);
  const auto gather = [matrices = std::make_shared<DecodedMatrices>(source), width = swapped.back(),
                       height = cols()](Index first, std::span<float> values) {
    while (!values.empty()) {
      const Index top = first % height;
      const Index count = std::min(std::ssize(values) / width, height - top);
      const Values all = matrices->for_columns(first / height, count);
      for (Index col = 0; col < width; ++col) {
        for (Index row = 0; row < count; ++row) {
          values[row * width + col] = (*all)[col * height + top + row];
        }
      }
      values = values.subspan(count * width);
      first += count;
    }
  };
  return {.type = type, .shape = std::move(swapped), .decode = gather, .transpose = source};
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

#include "train/optim/parameter_group.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>

#include "adapters/token_rows.h"
#include "backend/profile.h"

namespace graft {
namespace {

// Pieces that follow one another make one range, with the zeros between them.
template <class Wanted>
std::vector<Range> ranges_of(std::span<const TensorPiece> pieces, const Wanted& wanted) {
  std::vector<Range> ranges;
  bool continues = false;
  for (const TensorPiece& piece : pieces) {
    if (wanted(piece) && !continues) ranges.push_back({piece.shard_offset});
    continues = wanted(piece);
    if (continues)
      ranges.back().count = piece.shard_offset + piece.values.count - ranges.back().first;
  }
  return ranges;
}

bool decays(const TensorPiece& piece) { return piece.tensor->whole->decays; }
bool holds_token_rows(const TensorPiece& piece) { return piece.tensor->whole->holds_token_rows; }
bool is_undecayed(const TensorPiece& piece) { return !decays(piece) && !holds_token_rows(piece); }

}  // namespace

ParameterGroup::ParameterGroup(RankWeights& weights, Optimizer optimizer, Backend& home)
    : weights_(weights),
      has_moments_(optimizer == Optimizer::AdamW),
      home_(home),
      owned_(ranges_of(pieces(), [](const TensorPiece& piece) { return piece.owned; })),
      decaying_(ranges_of(pieces(), decays)),
      not_decaying_(ranges_of(pieces(), is_undecayed)),
      token_rows_(ranges_of(pieces(), holds_token_rows)) {}

std::span<const Quantity> ParameterGroup::quantities() const {
  static constexpr std::array kAll = {Quantity::Value, Quantity::FirstMoment,
                                      Quantity::SecondMoment};
  return std::span(kAll).first(has_moments_ ? 3 : 1);
}

Index ParameterGroup::moment_bytes() const {
  return has_moments_ ? 2 * float_bytes(DType::F32, weights_.length()) : 0;
}

void ParameterGroup::allocate() {
  const auto vector = [this](Index length) {
    buffers_.push_back(home_.allocate(float_bytes(DType::F32, length)));
    return flat(buffers_.back().get(), DType::F32, length);
  };
  if (has_moments_) moments_ = {vector(weights_.length()), vector(weights_.length())};
  sums_ = vector(std::ssize(owned_));
  host_sums_.resize(owned_.size());
}

const Matrix& ParameterGroup::vector_of(Quantity quantity) const {
  if (quantity == Quantity::Value) return weights_.values();
  return moments_[quantity == Quantity::FirstMoment ? 0 : 1];
}

void ParameterGroup::read(Quantity quantity, const TensorSource& source) {
  weights_.read_pieces(source, vector_of(quantity));
}

TensorSource ParameterGroup::whole(Quantity quantity) const {
  std::map<const TrainedTensor*, Index> offsets;
  for (const TensorPiece& piece : pieces()) {
    ensure(piece.values.count == element_count(piece.tensor->whole->shape), "whole tensors");
    offsets[piece.tensor->whole] = piece.shard_offset;
  }
  return [offsets = std::move(offsets), reader = reader(quantity)](const TrainedTensor& tensor) {
    return reader(offsets.at(&tensor), tensor.shape);
  };
}

ParameterGroup::Reader ParameterGroup::reader(Quantity quantity) const {
  const Matrix& all = vector_of(quantity);
  if (are_on_host()) {
    return [first = all.floats()](Index offset, const Shape& shape) {
      return LazyTensor::of(
          StoredTensor::of({first + offset, first + offset + element_count(shape)}, shape));
    };
  }
  // The host may have far less memory than its GPUs together, so it holds one tensor at a time.
  struct Latest {
    std::mutex mutex;
    Index offset = -1;
    Buffer values;
  };
  return [&home = home_, all, latest = std::make_shared<Latest>()](Index offset,
                                                                   const Shape& shape) {
    const auto decode = [&home, latest, offset, own = slice(all, {offset, element_count(shape)}),
                         width = shape.back()](Index row, std::span<float> values) {
      const std::scoped_lock lock(latest->mutex);
      if (latest->offset != offset) latest->values = home.view(own);
      latest->offset = offset;
      std::copy_n(reinterpret_cast<const float*>(latest->values.get()) + row * width, values.size(),
                  values.begin());
    };
    return LazyTensor{.shape = shape, .decode = decode};
  };
}

double ParameterGroup::sum_squares(const Matrix& vector, std::span<const Range> ranges) {
  for (Index i = 0; i < std::ssize(ranges); ++i) {
    run_profiled(home_, SumSquares{slice(vector, ranges[i]), slice(sums_, {i, 1})});
  }
  home_.download(sums_, host_sums_);
  return std::accumulate(host_sums_.begin(), host_sums_.end(), 0.0);
}

double ParameterGroup::squared_gradient_norm() { return sum_squares(weights_.gradient(), owned_); }

bool ParameterGroup::values_are_finite() {
  return std::isfinite(sum_squares(weights_.values(), owned_));
}

bool ParameterGroup::host_values_are_finite() const {
  return std::ranges::all_of(owned_, [first = weights_.values().floats()](Range range) {
    return std::all_of(first + range.first, first + range.end(),
                       [](float value) { return std::isfinite(value); });
  });
}

void ParameterGroup::clear_gradient() { clear_values(home_, weights_.gradient()); }

void ParameterGroup::update(Update rule) {
  const auto update_range = [&](Range range) {
    rule.weights = slice(weights_.values(), range);
    rule.gradient = slice(weights_.gradient(), range);
    rule.first_moment = slice(moments_[0], range);
    rule.second_moment = slice(moments_[1], range);
    run_profiled(home_, rule);
  };
  std::ranges::for_each(decaying_, update_range);
  rule.weight_decay = 0;
  std::ranges::for_each(not_decaying_, update_range);
  rule.learning_rate *= kTokenRowRate;
  std::ranges::for_each(token_rows_, update_range);
}

}  // namespace graft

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

ParameterGroup::ParameterGroup(WeightSet& weights, Backend& home)
    : set_(weights),
      weights_(weights.on_rank()),
      home_(home),
      owned_(ranges_of(pieces(), [](const TensorPiece& piece) { return piece.owned; })),
      decaying_(ranges_of(pieces(), decays)),
      not_decaying_(ranges_of(pieces(), is_undecayed)),
      token_rows_(ranges_of(pieces(), holds_token_rows)),
      sums_(home.allocate(float_bytes(DType::F32, std::ssize(owned_)))),
      host_sums_(owned_.size()) {}

void ParameterGroup::prepare(Optimizer optimizer) {
  for (const std::string& name : update_rule(optimizer).state_names()) {
    if (!state_.contains(name))
      state_[name] = home_.allocate(float_bytes(DType::F32, weights_.length()));
  }
}

std::vector<std::string> ParameterGroup::names() const {
  std::vector<std::string> all{std::string(kValues)};
  for (const auto& entry : state_) all.push_back(entry.first);
  return all;
}

Matrix ParameterGroup::vector_of(std::string_view state) const {
  if (state == kValues) return weights_.values();
  return flat(state_.find(state)->second.get(), DType::F32, weights_.length());
}

void ParameterGroup::read(std::string_view state, const TensorSource& source) {
  weights_.read_pieces(source, vector_of(state));
  set_.mark_changed();
}

TensorSource ParameterGroup::whole(std::string_view state) const {
  std::map<const TrainedTensor*, Index> offsets;
  for (const TensorPiece& piece : pieces()) {
    ensure(piece.values.count == element_count(piece.tensor->whole->shape), "whole tensors");
    offsets[piece.tensor->whole] = piece.shard_offset;
  }
  return [offsets = std::move(offsets), reader = reader(state)](const TrainedTensor& tensor) {
    return reader(offsets.at(&tensor), tensor.shape);
  };
}

ParameterGroup::Reader ParameterGroup::reader(std::string_view state) const {
  const Matrix all = vector_of(state);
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
  const Matrix sums = flat(sums_.get(), DType::F32, std::ssize(ranges));
  for (Index i = 0; i < std::ssize(ranges); ++i) {
    run_profiled(home_, SumSquares{slice(vector, ranges[i]), slice(sums, {i, 1})});
  }
  home_.download(sums, host_sums_);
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

void ParameterGroup::update(const OptimizerOptions& options, double grad_norm) {
  // PyTorch's clip_grad_norm_ adds this much to the norm.
  constexpr double kNormPadding = 1e-6;
  const double clipping =
      options.clip > 0 ? std::min(options.clip / (grad_norm + kNormPadding), 1.0) : 1;
  prepare(options.optimizer);
  const UpdateRule& rule = update_rule(options.optimizer);
  const std::vector<std::string> state_names = rule.state_names();
  Update step{.gradient_scale = static_cast<float>(clipping),
              .learning_rate = options.learning_rate,
              .weight_decay = options.weight_decay,
              .beta1 = options.beta1,
              .beta2 = options.beta2,
              .epsilon = options.epsilon,
              .step = ++steps_[options.optimizer]};
  std::vector<Matrix> state;
  const auto update_range = [&](Range range) {
    step.weights = slice(weights_.values(), range);
    step.gradient = slice(weights_.gradient(), range);
    state.clear();
    for (const std::string& name : state_names) state.push_back(slice(vector_of(name), range));
    rule.apply(home_, step, state);
  };
  std::ranges::for_each(decaying_, update_range);
  step.weight_decay = 0;
  std::ranges::for_each(not_decaying_, update_range);
  step.learning_rate *= kTokenRowRate;
  std::ranges::for_each(token_rows_, update_range);
  set_.mark_changed();
}

}  // namespace graft

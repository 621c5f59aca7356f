#pragma once

#include <array>
#include <vector>

#include "graft/train_options.h"
#include "runtime/weight_set.h"
#include "train/optim/optimizer.h"

namespace graft {

/// The name of the trained values themselves, among those of the optimizer's state.
inline constexpr std::string_view kValues;

/// One rank's shard of what trains in an adapter or a model, with the optimizer's state for it.
class ParameterGroup {
 public:
  /// `weights` lie in the memory of `home`. Only `pieces` works before they are loaded.
  ParameterGroup(WeightSet& weights, Backend& home);

  /// Adds the optimizer's state, unless it is there.
  void prepare(Optimizer optimizer);
  void drop_state() { state_.clear(); }
  /// kValues, and then the state's.
  std::vector<std::string> names() const;
  std::span<const TensorPiece> pieces() const { return weights_.pieces(); }

  void read(std::string_view state, const TensorSource& source);
  /// In host memory, until the next update. The pieces say what lies where.
  Buffer view(std::string_view state) const { return home_.view(vector_of(state)); }
  /// The same for the values from an offset on, which a GPU gives only as they are read.
  using Reader = std::function<LazyTensor(Index offset, const Shape& shape)>;
  Reader reader(std::string_view state) const;
  /// The same as whole tensors, for a rank that is alone.
  TensorSource whole(std::string_view state) const;

  /// Over the pieces that this rank owns.
  double squared_gradient_norm();
  bool values_are_finite();
  void clear_gradient();

  /// Whether the values can be read without the backend, and so while a step runs.
  bool are_on_host() const { return !home_.caps().has_own_memory; }
  /// `values_are_finite` for such a reader.
  bool host_values_are_finite() const;

  /// `grad_norm` is that of all ranks.
  void update(const OptimizerOptions& options, double grad_norm);
  /// How many updates the state has seen, for a resumed run.
  void set_steps(Optimizer optimizer, Index steps) { steps_[optimizer] = steps; }

 private:
  Matrix vector_of(std::string_view state) const;
  double sum_squares(const Matrix& vector, std::span<const Range> ranges);

  WeightSet& set_;
  RankWeights& weights_;
  Backend& home_;
  std::vector<Range> owned_;
  std::vector<Range> decaying_;
  std::vector<Range> not_decaying_;
  std::vector<Range> token_rows_;
  std::map<std::string, Buffer, std::less<>> state_;
  std::map<Optimizer, Index> steps_;
  Buffer sums_;
  std::vector<float> host_sums_;
};

}  // namespace graft

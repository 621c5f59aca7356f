#pragma once

#include <array>
#include <vector>

#include "graft/train_options.h"
#include "parallel/rank_weights.h"

namespace graft {

/// What a run keeps for each trained value, beside its gradient.
enum class Quantity : std::uint8_t { Value, FirstMoment, SecondMoment };

/// The optimizer, over one rank's shard of the trained values.
class ParameterGroup {
 public:
  /// Takes no memory yet. `home` holds the shard.
  ParameterGroup(RankWeights& weights, Optimizer optimizer, Backend& home);

  /// SGD has no moments.
  std::span<const Quantity> quantities() const;
  Index moment_bytes() const;
  std::span<const TensorPiece> pieces() const { return weights_.pieces(); }

  /// After the weights have their memory. The moments start at zero.
  void allocate();
  void read(Quantity quantity, const TensorSource& source);
  /// In host memory, until the next update. The pieces say what lies where.
  Buffer view(Quantity quantity) const { return home_.view(vector_of(quantity)); }
  /// The same for the values from an offset on, which a GPU gives only as they are read.
  using Reader = std::function<LazyTensor(Index offset, const Shape& shape)>;
  Reader reader(Quantity quantity) const;
  /// The same as whole tensors, for a rank that is alone.
  TensorSource whole(Quantity quantity) const;

  /// Over the pieces that this rank owns.
  double squared_gradient_norm();
  bool values_are_finite();
  void clear_gradient();

  /// Whether the values can be read without the backend, and so beside a pass.
  bool are_on_host() const { return !home_.caps().has_own_memory; }
  /// `values_are_finite` for such a reader.
  bool host_values_are_finite() const;

  /// `rule` has the numbers of the step.
  void update(Update rule);

 private:
  const Matrix& vector_of(Quantity quantity) const;
  double sum_squares(const Matrix& vector, std::span<const Range> ranges);

  RankWeights& weights_;
  bool has_moments_;
  Backend& home_;
  std::vector<Range> owned_;
  std::vector<Range> decaying_;
  std::vector<Range> not_decaying_;
  std::vector<Range> token_rows_;
  std::vector<Buffer> buffers_;
  std::array<Matrix, 2> moments_;
  Matrix sums_;
  std::vector<float> host_sums_;
};

}  // namespace graft

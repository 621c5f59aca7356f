#pragma once

#include "backend/cuda/launcher.h"

namespace graft::cuda {

/// One linear layer of all experts. Each of its GEMMs is one launch, and the host never learns
/// how many rows an expert has.
class GroupedLayer {
 public:
  GroupedLayer(Launcher& gpu, const ExpertLayer& layer, Integers starts);

  void forward(const Matrix& x, const Matrix& y) const;
  /// `x` is read only if the layer `reads_input`. `dx` may be absent.
  void backward(const Matrix& x, const Matrix& dy, const Matrix& dx) const;

 private:
  using MatrixOf = FunctionRef<Matrix(Index expert)>;

  const Parameter& part(Index expert, Index number) const {
    return layer_.parts[expert * parts_each_ + number];
  }
  Parameter lora_a(Index expert) const;
  Parameter lora_b(Index expert) const;
  /// The columns of a layer's output that one part makes.
  Matrix of_part(const Matrix& all, Index number) const {
    return all.col_range(number * part_rows_, part_rows_);
  }
  void add_gradient(const Matrix& left, const Matrix& right, MatrixOf gradient_of) const;

  Launcher& gpu_;
  const ExpertLayer& layer_;
  Integers starts_;
  Index experts_;
  Index parts_each_;
  Index part_rows_;
};

}  // namespace graft::cuda

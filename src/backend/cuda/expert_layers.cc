#include "backend/cuda/expert_layers.h"

#include "backend/cuda/gemms.h"
#include "backend/cuda/grouped_gemms.h"

namespace graft::cuda {

GroupedLayer::GroupedLayer(Launcher& gpu, const ExpertLayer& layer, Integers starts)
    : gpu_(gpu),
      layer_(layer),
      starts_(starts),
      experts_(std::ssize(starts) - 1),
      parts_each_(std::ssize(layer.parts) / experts_),
      part_rows_(layer.parts.front().value.rows) {}

Parameter GroupedLayer::lora_a(Index expert) const {
  return layer_.a.row_range(expert * (layer_.a.value.rows / experts_), layer_.rank());
}

Parameter GroupedLayer::lora_b(Index expert) const {
  const Index rows = parts_each_ * part_rows_;
  return layer_.b.row_range(expert * rows, rows);
}

void GroupedLayer::forward(const Matrix& x, const Matrix& y) const {
  Matrix u = layer_.u;
  if (layer_.a.value) {
    if (!u) u = gpu_.take(x.type, x.rows, layer_.rank());
    GroupedSum(gpu_, starts_, u, layer_.scale)
        .add(x, [&](Index expert) { return lora_a(expert).value.transposed(); })
        .run();
  }
  for (Index number = 0; number < parts_each_; ++number) {
    GroupedSum sum(gpu_, starts_, of_part(y, number), 1, of_part(layer_.bias.value, number));
    sum.add(x, [&](Index expert) { return part(expert, number).value.transposed(); });
    if (layer_.a.value) {
      sum.add(u, [&](Index expert) { return of_part(lora_b(expert).value.transposed(), number); });
    }
    sum.run();
  }
}

void GroupedLayer::add_gradient(const Matrix& left, const Matrix& right,
                                MatrixOf gradient_of) const {
  if (!gradient_of(0).row_major()) {
    return add_gradient(right, left,
                        [&](Index expert) { return gradient_of(expert).transposed(); });
  }
  gpu_.launch(gpu_.compute_type() == DType::BF16 ? kernel::grouped_gradient_bf16
                                                 : kernel::grouped_gradient_f32,
              over_tiles(ceil_div(left.cols, kTile), right.cols).times(experts_),
              {starts_, left, right, gpu_.staged_matrices(experts_, gradient_of)});
}

void GroupedLayer::backward(const Matrix& x, const Matrix& dy, const Matrix& dx) const {
  GroupedSum dx_sum(gpu_, starts_, dx);
  for (Index number = 0; number < parts_each_; ++number) {
    if (dx)
      dx_sum.add(of_part(dy, number), [&](Index expert) { return part(expert, number).value; });
    if (!layer_.parts.front().trains()) continue;
    add_gradient(of_part(dy, number), x,
                 [&](Index expert) { return part(expert, number).gradient; });
  }
  if (layer_.bias.trains()) {
    gpu_.launch(kernel::grouped_sums, over_values(layer_.bias.gradient),
                {starts_, dy, layer_.bias.gradient});
  }
  if (layer_.a.value) {
    const Matrix du = gpu_.take(dy.type, dy.rows, layer_.rank());
    GroupedSum(gpu_, starts_, du, layer_.scale)
        .add(dy, [&](Index expert) { return lora_b(expert).value; })
        .run();
    if (layer_.a.trains()) {
      add_gradient(dy, layer_.u, [&](Index expert) { return lora_b(expert).gradient; });
      add_gradient(du, x, [&](Index expert) { return lora_a(expert).gradient; });
    }
    if (dx) dx_sum.add(du, [&](Index expert) { return lora_a(expert).value; });
  }
  if (dx) dx_sum.run();
}

}  // namespace graft::cuda

#include "backend/cuda/expert_layers.h"

#include "backend/cuda/products.h"
#include "backend/cuda/skinny_products.h"

namespace graft::cuda {

class GroupedLayer::Sum {
 public:
  Sum(const GroupedLayer& layer, const Matrix& out, float alpha = 1, const Matrix& bias = {})
      : gpu_(layer.gpu_),
        experts_(layer.experts_),
        product_{.starts = layer.starts_, .out = out, .alpha = alpha, .bias = bias} {}

  Sum& add(const Matrix& a, MatrixOf b) {
    const int index = product_.term_count++;
    const auto noted = [&](Index expert) {
      const Matrix own = b(expert);
      whole_columns_ &= has_whole_columns(own);
      quantized_ |= is_quantized(own.type);
      is_skinny_ = is_skinny_ && is_skinny_term({a, own}, index);
      if (is_skinny_ && index == 0) {
        warp_bytes_ = std::max(warp_bytes_, WeightStage::of(own.type).warp_bytes());
      }
      return own;
    };
    product_.terms.at(index) = {a, gpu_.staged_matrices(experts_, noted)};
    return *this;
  }

  void run() const {
    const Matrix& out = product_.out;
    if (is_skinny_) {
      const Index strips = ceil_div(out.cols, SkinnyWork::kWarpColumns);
      return gpu_.launch(kernel::grouped_skinny, over_strips(gpu_, strips, out.rows, warp_bytes_),
                         product_);
    }
    // With about one row each, an expert's weights would not be shared in a tile either.
    if (whole_columns_ && out.rows <= experts_) {
      return gpu_.launch(kernel::grouped_few_rows,
                         over_teams(out.cols, product_.terms[0].a.cols).times(out.rows), product_);
    }
    gpu_.launch(gpu_.compute_type() == DType::F32 ? kernel::grouped_tiles_f32
                : quantized_                      ? kernel::grouped_tiles_quantized
                                                  : kernel::grouped_tiles_bf16,
                over_tiles(first_tile(out.rows, experts_, kTile), out.cols), product_);
  }

 private:
  Launcher& gpu_;
  Index experts_;
  GroupedProduct product_;
  bool whole_columns_ = true;
  bool quantized_ = false;
  bool is_skinny_ = product_.out.rows <= SkinnyWork::kFewRows * experts_;
  int warp_bytes_ = 0;
};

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
    Sum(*this, u, layer_.scale)
        .add(x, [&](Index expert) { return lora_a(expert).value.transposed(); })
        .run();
  }
  for (Index number = 0; number < parts_each_; ++number) {
    Sum sum(*this, of_part(y, number), 1, of_part(layer_.bias.value, number));
    sum.add(x, [&](Index expert) { return part(expert, number).value.transposed(); });
    if (layer_.a.value) {
      sum.add(u, [&](Index expert) { return of_part(lora_b(expert).value.transposed(), number); });
    }
    sum.run();
  }
}

void GroupedLayer::add_gradient(const Matrix& left, const Matrix& right,
                                MatrixOf gradient_of) const {
  gpu_.launch(gpu_.compute_type() == DType::BF16 ? kernel::grouped_gradient_bf16
                                                 : kernel::grouped_gradient_f32,
              over_tiles(ceil_div(left.cols, kTile), right.cols).times(experts_),
              {starts_, left, right, gpu_.staged_matrices(experts_, gradient_of)});
}

void GroupedLayer::backward(const Matrix& x, const Matrix& dy, const Matrix& dx) const {
  Sum dx_sum(*this, dx);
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
    Sum(*this, du, layer_.scale).add(dy, [&](Index expert) { return lora_b(expert).value; }).run();
    if (layer_.a.trains()) {
      add_gradient(dy, layer_.u, [&](Index expert) { return lora_b(expert).gradient; });
      add_gradient(du, x, [&](Index expert) { return lora_a(expert).gradient; });
    }
    if (dx) dx_sum.add(du, [&](Index expert) { return lora_a(expert).value; });
  }
  if (dx) dx_sum.run();
}

}  // namespace graft::cuda

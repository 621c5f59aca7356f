#include <algorithm>

#include "ops/lora.h"
#include "ops/ops.h"

namespace graft {
namespace {

struct Layer {
  const Module* module = nullptr;
  Matrix u;
  Value y;
};

// Linear layers that read the same input.
struct Group {
  Value x;
  std::array<Layer, kMaxLinears> all;
  std::size_t count = 0;

  std::span<Layer> layers() { return std::span(all).first(count); }
  std::span<const Layer> layers() const { return std::span(all).first(count); }
};

void forward(Pass& pass, Group& group, bool accumulate) {
  Products products;
  for (Layer& layer : group.layers()) {
    layer.u = lora_down(pass, group.x.data, *layer.module, pass.batch.token_keys, products);
  }
  products.run(pass);
  for (const Layer& layer : group.layers()) {
    products.add(linear_product(group.x.data, layer.u, *layer.module, layer.y.data)).accumulate =
        accumulate;
  }
  products.run(pass);
}

void backward(Pass& pass, const Group& group) {
  const Matrix dx = pass.gradient_for(group.x);
  const ArenaScope temporaries(pass.scratch);
  const bool reads_x = std::ranges::any_of(group.layers(), [](const Layer& layer) {
    return layer.module->weight.trains() || layer.module->lora.trains();
  });
  const Matrix x = reads_x ? pass.recall(group.x) : Matrix{};
  const TokenKeys keys = pass.batch.token_keys;

  Products before_du;
  Products after_du;
  Product dx_sum{.out = dx};
  std::array<Matrix, kMaxLinears> du;
  for (std::size_t i = 0; i < group.count; ++i) {
    const auto& [module, u, y] = group.all[i];
    if (y.gradient == nullptr) continue;
    const Matrix dy = pass.in_compute_type(y.gradient->matrix);
    const Lora& lora = module->lora;
    dx_sum.add(dy, module->weight.value);
    if (module->weight.trains()) before_du.add(weight_gradient(module->weight.gradient, dy, x));
    if (module->bias.trains()) pass.run(ColumnSums{dy, module->bias.gradient});
    if (!lora) continue;
    du[i] = pass.scratch.take(pass.compute, u.rows, u.cols);
    before_du.add({.out = du[i], .alpha = lora.scale}).add(dy, lora.b.value);
    if (pass.batch.dropout == 0) dx_sum.add(du[i], lora.a.value);
    if (!lora.trains()) continue;
    before_du.add(weight_gradient(lora.b.gradient, dy, u));
    after_du.add(weight_gradient(lora.a.gradient, du[i], lora_input(pass, x, *module, keys)));
  }
  before_du.run(pass);
  after_du.run(pass);
  if (!dx) return;
  pass.run(dx_sum);
  for (std::size_t i = 0; i < group.count && pass.batch.dropout > 0; ++i) {
    if (du[i]) add_lora_input_gradient(pass, du[i], *group.all[i].module, keys, dx);
  }
}

void record(Pass& pass, const Group& group) {
  const auto has_gradient = [](const Layer& layer) { return layer.y.gradient != nullptr; };
  if (std::ranges::none_of(group.layers(), has_gradient)) return;
  pass.tape.record([group](Pass& back) { backward(back, group); });
}

}  // namespace

std::array<Value, kMaxLinears> linear(Pass& pass, const Value& x,
                                      std::initializer_list<const Module*> modules) {
  Group group{.x = x};
  std::array<Value, kMaxLinears> outputs;
  for (const Module* module : modules) {
    const Matrix y = pass.take(pass.compute, x.data.rows, module->weight.value.rows);
    outputs.at(group.count) = pass.value(y, x.gradient != nullptr || module->trains());
    group.all[group.count] = {.module = module, .y = outputs[group.count]};
    ++group.count;
  }
  forward(pass, group, false);
  record(pass, group);
  return outputs;
}

void add_linear(Pass& pass, const Value& x, const Module& module, Stream& stream) {
  const Value y = pass.value(stream.data, x.gradient != nullptr || module.trains());
  if (y.gradient != nullptr) {
    y.gradient->matrix = stream.gradient;
    stream.needs_gradient = true;
  }
  Group group{.x = x, .all = {Layer{.module = &module, .y = y}}, .count = 1};
  forward(pass, group, true);
  record(pass, group);
}

}  // namespace graft

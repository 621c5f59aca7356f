#include <algorithm>

#include "ops/lora.h"
#include "ops/mixed_lora.h"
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
  bool frozen_in_low_precision = false;

  bool low_precision(const Parameter& weight) const {
    return frozen_in_low_precision && !weight.trains();
  }
  std::span<Layer> layers() { return std::span(all).first(count); }
  std::span<const Layer> layers() const { return std::span(all).first(count); }
};

// A layer reads every token, or those that reach the head.
TokenKeys keys_of(const Batch& batch, const Value& x) {
  return x.data.rows == batch.size() ? batch.token_keys : batch.output_keys;
}

// Calls `body(part, its first output)`.
template <class Body>
void for_each_part(const Module& module, const Body& body) {
  Index first = 0;
  for (const Parameter& part : module.weights()) {
    body(part, first);
    first += part.value.rows;
  }
}

Index output_count(const Module& module) {
  Index count = 0;
  for (const Parameter& part : module.weights()) count += part.value.rows;
  return count;
}

void forward(Pass& pass, Group& group, bool accumulate) {
  Gemms gemms;
  for (Layer& layer : group.layers()) {
    layer.u = lora_down(pass, group.x.data, *layer.module, keys_of(pass.batch, group.x), gemms);
  }
  gemms.run(pass);
  for (const Layer& layer : group.layers()) {
    const Module& module = *layer.module;
    for_each_part(module, [&](const Parameter& part, Index first) {
      const Index count = part.value.rows;
      Gemm& gemm = gemms.add({.out = layer.y.data.col_range(first, count),
                              .bias = module.bias.value.col_range(first, count),
                              .accumulate = accumulate});
      gemm.add(group.x.data, part.value.transposed(), group.low_precision(part));
      if (module.lora) gemm.add(layer.u, module.lora.b.value.row_range(first, count).transposed());
    });
  }
  gemms.run(pass);
  std::array<AdaptedOutput, kMaxLinears> outputs;
  std::ranges::transform(group.layers(), outputs.begin(), [](const Layer& layer) {
    return AdaptedOutput{layer.module, layer.y.data};
  });
  add_run_updates(pass, group.x.data, std::span(outputs).first(group.count));
}

void backward(Pass& pass, const Group& group) {
  const Matrix dx = pass.gradient_for(group.x);
  const ArenaScope temporaries(pass.scratch);
  const bool reads_x = std::ranges::any_of(group.layers(), [](const Layer& layer) {
    return layer.module->weights().front().trains() || layer.module->lora.trains();
  });
  const Matrix x = reads_x ? pass.recall(group.x) : Matrix{};
  const TokenKeys keys = keys_of(pass.batch, group.x);

  Gemms before_du;
  Gemms after_du;
  // Layers in parts have more terms than one product takes.
  std::array<Gemm, 2> dx_sums{Gemm{.out = dx}, Gemm{.out = dx, .accumulate = true}};
  const auto add_to_dx = [&](const Matrix& left, const Matrix& right, bool low_precision) {
    dx_sums[dx_sums[0].term_count < Gemm::kMaxTerms ? 0 : 1].add(left, right, low_precision);
  };
  std::array<Matrix, kMaxLinears> du;
  for (std::size_t i = 0; i < group.count; ++i) {
    const auto& [module, u, y] = group.all[i];
    if (y.gradient == nullptr) continue;
    const Matrix dy = pass.in_compute_type(y.gradient->matrix);
    const Lora& lora = module->lora;
    for_each_part(*module, [&](const Parameter& part, Index first) {
      const Matrix dpart = dy.col_range(first, part.value.rows);
      add_to_dx(dpart, part.value, group.low_precision(part));
      if (part.trains()) before_du.add(weight_gradient(part.gradient, dpart, x));
    });
    if (module->bias.trains()) pass.run(ColumnSums{dy, module->bias.gradient});
    if (!lora) continue;
    du[i] = pass.scratch.take(pass.compute, u.rows, u.cols);
    before_du.add({.out = du[i], .alpha = lora.scale}).add(dy, lora.b.value);
    if (pass.batch.dropout == 0) add_to_dx(du[i], lora.a.value, false);
    if (!lora.trains()) continue;
    before_du.add(weight_gradient(lora.b.gradient, dy, u));
    after_du.add(weight_gradient(lora.a.gradient, du[i], lora_input(pass, x, *module, keys)));
  }
  before_du.run(pass);
  after_du.run(pass);
  if (!dx) return;
  for (const Gemm& sum : dx_sums) {
    if (sum.term_count > 0) pass.run(sum);
  }
  for (std::size_t i = 0; i < group.count && pass.batch.dropout > 0; ++i) {
    if (du[i]) add_lora_input_gradient(pass, du[i], *group.all[i].module, keys, dx);
  }
}

void record(Pass& pass, const Group& group) {
  const auto has_gradient = [](const Layer& layer) { return layer.y.gradient != nullptr; };
  if (std::ranges::none_of(group.layers(), has_gradient)) return;
  pass.tape.record([group](Pass& back) { backward(back, group); });
}

std::array<Value, kMaxLinears> linear_as(DType type, Pass& pass, Group group,
                                         std::initializer_list<const Module*> modules) {
  const Value& x = group.x;
  std::array<Value, kMaxLinears> outputs;
  for (const Module* module : modules) {
    const Matrix y = pass.take(type, x.data.rows, output_count(*module));
    outputs.at(group.count) = pass.value(y, x.gradient != nullptr || module->trains());
    group.all[group.count] = {.module = module, .y = outputs[group.count]};
    ++group.count;
  }
  forward(pass, group, false);
  record(pass, group);
  return outputs;
}

}  // namespace

std::array<Value, kMaxLinears> linear(Pass& pass, const Value& x,
                                      std::initializer_list<const Module*> modules) {
  return linear_as(pass.compute, pass,
                   {.x = x, .frozen_in_low_precision = pass.low_precision.linears}, modules);
}

Value linear_f32(Pass& pass, const Value& x, const Module& module) {
  return linear_as(DType::F32, pass, {.x = x}, {&module})[0];
}

void add_linear(Pass& pass, const Value& x, const Module& module, Residual& residual) {
  const Value y = pass.value(residual.data, x.gradient != nullptr || module.trains());
  if (y.gradient != nullptr) {
    y.gradient->matrix = residual.gradient;
    residual.needs_gradient = true;
  }
  Group group{.x = x,
              .all = {Layer{.module = &module, .y = y}},
              .count = 1,
              .frozen_in_low_precision = pass.low_precision.linears};
  forward(pass, group, true);
  record(pass, group);
}

}  // namespace graft

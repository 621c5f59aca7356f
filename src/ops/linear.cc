#include <algorithm>

#include "ops/lora.h"
#include "ops/ops.h"

namespace graft {
namespace {

struct Layer {
  const Module* module = nullptr;
  LoraUpdate lora;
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
  const Matrix& x = group.x.data;
  Gemms gemms(pass);
  std::array<LoraUpdate, kMaxLinears> updates;
  std::array<Matrix, kMaxLinears> ys;
  for (std::size_t i = 0; i < group.count; ++i) {
    Layer& layer = group.all[i];
    updates[i] = layer.lora = LoraUpdate(pass, *layer.module, x.rows);
    ys[i] = layer.y.data;
    layer.lora.find_u(pass, x, gemms);
  }
  gemms.run();
  for (const Layer& layer : group.layers()) {
    const Module& module = *layer.module;
    for_each_part(module, [&](const Parameter& part, Index first) {
      const Index count = part.value.rows;
      Gemm& gemm = gemms.add({.out = layer.y.data.col_range(first, count),
                              .bias = module.bias.value.col_range(first, count),
                              .accumulate = accumulate});
      gemm.add(x, part.value.transposed(), group.low_precision(part));
      layer.lora.add_if_fused(gemm, first);
    });
  }
  gemms.run();
  LoraUpdate::add_unfused(pass, x, updates, ys);
}

void backward(Pass& pass, const Group& group) {
  const Matrix dx = pass.gradient_for(group.x);
  const ArenaScope temporaries(pass.scratch);
  const bool reads_x = std::ranges::any_of(
      group.layers(), [&](const Layer& layer) { return pass.trains(*layer.module); });
  const Matrix x = reads_x ? pass.recall(group.x) : Matrix{};
  const auto joins_dx = [&](const LoraUpdate& lora) {
    return lora.fused() != nullptr && pass.batch.dropout == 0;
  };

  Gemms gemms(pass);
  // Layers in parts have more terms than one GEMM takes.
  std::array<Gemm, 2> dx_sums{Gemm{.out = dx}, Gemm{.out = dx, .accumulate = true}};
  const auto add_to_dx = [&](const Matrix& left, const Matrix& right, bool low_precision) {
    dx_sums[dx_sums[0].term_count < Gemm::kMaxTerms ? 0 : 1].add(left, right, low_precision);
  };
  std::array<Matrix, kMaxLinears> du;
  for (std::size_t i = 0; i < group.count; ++i) {
    const auto& [module, lora, y] = group.all[i];
    if (y.gradient == nullptr) continue;
    const Matrix dy = pass.in_compute_type(y.gradient->matrix);
    for_each_part(*module, [&](const Parameter& part, Index first) {
      const Matrix dpart = dy.col_range(first, part.value.rows);
      add_to_dx(dpart, part.value, group.low_precision(part));
      if (part.trains()) gemms.add(weight_gradient(part.gradient, dpart, x));
    });
    if (module->bias.trains()) pass.run(ColumnSums{dy, module->bias.gradient});
    if (!lora) continue;
    du[i] = pass.scratch.take(pass.compute, lora.u().rows, lora.u().cols);
    lora.backward_b(dy, 0, du[i], gemms);
    if (joins_dx(lora)) add_to_dx(du[i], lora.fused()->a.value, false);
  }
  gemms.run();
  for (std::size_t i = 0; i < group.count; ++i) {
    if (du[i]) group.all[i].lora.backward_a(pass, x, du[i], gemms);
  }
  gemms.run();
  if (!dx) return;

  for (const Gemm& sum : dx_sums) {
    if (sum.term_count > 0) pass.run(sum);
  }
  for (std::size_t i = 0; i < group.count; ++i) {
    const LoraUpdate& lora = group.all[i].lora;
    if (du[i] && !joins_dx(lora)) lora.add_input_gradient(pass, du[i], dx);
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
    outputs.at(group.count) = pass.value(y, x.gradient != nullptr || pass.trains(*module));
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
  const Value y = pass.value(residual.data, x.gradient != nullptr || pass.trains(module));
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

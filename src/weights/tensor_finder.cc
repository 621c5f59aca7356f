#include "weights/tensor_finder.h"

#include <algorithm>
#include <utility>

#include "platform/error.h"
#include "weights/lazy_module.h"

namespace graft {
namespace {

Shape stacked_shape(const std::vector<StoredTensor>& matrices) {
  return {std::ssize(matrices), matrices.front().shape[0], matrices.front().shape[1]};
}

// From parts that are [outputs, in], whatever transformers makes of them.
ModuleTensors with_output_rows(const ModuleSpec& module, std::vector<StoredTensor> parts) {
  const DType type = parts.front().type;
  return {.weight = {type, {module.experts, module.out, module.in}},
          .form = {.transposed = module.stored_transposed},
          .parts = std::move(parts)};
}

}  // namespace

TensorFinder::TensorFinder(const Safetensors& files, const QuantizedWeights& quantized,
                           const Path& folder)
    : files_(files), quantized_(quantized), folder_(folder) {
  for (const std::string& name : files.names()) {
    const auto [entry, fresh] = remaining_.emplace(tensor_key(name), name);
    if (!fresh) {
      fail_input("{}: tensors '{:.200}' and '{:.200}' are the same weight; keep one of them",
                 folder_.string(), entry->second, name);
    }
  }
}

std::optional<RawTensor> TensorFinder::take_if_present(const std::string& name) {
  const auto entry = remaining_.extract(tensor_key(name));
  if (entry.empty()) return std::nullopt;
  return files_.get_raw(entry.mapped());
}

RawTensor TensorFinder::take(const std::string& name) {
  std::optional<RawTensor> tensor = take_if_present(name);
  if (tensor) return *std::move(tensor);
  fail_input(
      "{} has no tensor '{}', which its config.json calls for; check that the config and the "
      "weights are of the same language model",
      folder_.string(), name);
}

StoredTensor TensorFinder::take_floats(const std::string& name, const Shape& shape) {
  const RawTensor raw = take(name);
  StoredTensor tensor = raw.as_floats();
  check_shape(raw.name, tensor.shape, shape);
  return tensor;
}

ModuleTensors TensorFinder::take_weight(const std::string& name, const ModuleSpec& module) {
  const RawTensor raw = take(name);
  const std::optional<StoredTensor> quantized = quantized_.read(
      raw, [&](std::string_view suffix) { return take_if_present(name + std::string(suffix)); });
  ModuleTensors tensors{quantized ? *quantized : raw.as_floats()};
  Shape shape = module.weight_shape();
  // bitsandbytes turns a Conv1D into a linear layer.
  if (tensors.weight.type == DType::NF4 && module.kind == ModuleKind::Linear) {
    tensors.form.transposed = module.stored_transposed;
    shape = {module.out, module.in};
  }
  check_shape(raw.name, tensors.weight.shape, shape);
  return tensors;
}

ModuleTensors TensorFinder::take_experts(const ModuleSpec& module, bool interleaved) {
  for (const std::string& name : {module.name, module.name + ".weight"}) {
    if (has(name)) return take_fused(name, module);
  }
  std::vector<StoredTensor> packed = quantized_.read_packed_experts(
      [&](std::string_view suffix) { return take_if_present(module.name + std::string(suffix)); });
  if (!packed.empty()) {
    check_shape(module.name + "_blocks", stacked_shape(packed),
                {module.experts, module.out, module.in});
    return with_output_rows(module, std::move(packed));
  }
  for (const ExpertLayout layout : {ExpertLayout::Separate, ExpertLayout::Numbered}) {
    const std::string_view part = expert_part_names(module, layout).front();
    for (Index expert = 0; expert < module.experts && !interleaved; ++expert) {
      if (has(expert_tensor_name(module, expert, part))) {
        return with_output_rows(module, take_one_by_one(module, layout));
      }
    }
  }
  if (has(module.name + "_blocks")) {
    fail_input(
        "{}: tensor '{}_blocks' is quantised, but config.json has no 'quantization_config' with "
        "the 'quant_method' mxfp4; use the config that came with the weights",
        folder_.string(), module.name);
  }
  return take_fused(module.name, module);
}

ModuleTensors TensorFinder::take_fused(const std::string& name, const ModuleSpec& module) {
  const RawTensor raw = take(name);
  std::vector<StoredTensor> parts = quantized_.read_experts(
      raw, [&](std::string_view suffix) { return take_if_present(name + std::string(suffix)); });
  check_shape(raw.name, raw.shape, module.weight_shape());
  if (parts.empty()) return split_experts(raw.as_floats());
  const DType type = parts.front().type;
  return {.weight = {type, raw.shape}, .parts = std::move(parts)};
}

std::vector<StoredTensor> TensorFinder::take_one_by_one(const ModuleSpec& module,
                                                        ExpertLayout layout) {
  const std::span<const std::string_view> names = expert_part_names(module, layout);
  const ModuleSpec linear = {.in = module.in, .out = module.out / std::ssize(names)};
  std::vector<StoredTensor> parts;
  for (Index expert = 0; expert < module.experts; ++expert) {
    for (const std::string_view part : names) {
      const std::string name = saved_name(expert_tensor_name(module, expert, part), layout);
      parts.push_back(take_weight(name, linear).weight);
    }
  }
  return parts;
}

std::vector<IntegerVector> ngram_constants(const ModuleSpec& table, const ModelSpec& spec) {
  const std::optional<NgramSpec>& ngrams = spec.blocks.at(table.block).ngrams;
  if (!ngrams) return {};
  const std::string owner = table.name.substr(0, table.name.rfind('.'));
  return {{owner + ".layer_multipliers", ngrams->multipliers},
          {owner + ".ngram_heads_offsets", ngrams->offsets},
          {owner + ".ngram_heads_vocab_sizes", ngrams->sizes}};
}

ModuleTensors TensorFinder::take_ngram_table(const ModuleSpec& table, const ModelSpec& spec) {
  for (const auto& [name, values] : ngram_constants(table, spec)) {
    if (!has(name)) continue;
    const RawTensor raw = take(name);
    if (raw.type == "I64" && std::ranges::equal(raw.bytes, std::as_bytes(std::span(values))))
      continue;
    fail_input(
        "{}: tensor '{}' does not hold the I64 values that config.json implies; check that the "
        "config and the weights are of the same model",
        raw.source, raw.name);
  }
  const std::string scale_name = table.name + ".weight_scale";
  std::optional<RawTensor> scale;
  if (has(scale_name)) scale = take(scale_name);
  const bool whole = has(table.weight_name());

  std::vector<StoredTensor> shards;
  for (Index left = table.in; left > 0; left -= shards.back().row_count()) {
    const RawTensor raw =
        take(whole ? table.weight_name() : ngram_shard_name(table, std::ssize(shards)));
    const Index rows = whole || raw.shape.empty() ? left : std::clamp<Index>(raw.shape[0], 1, left);
    check_shape(raw.name, raw.shape, {rows, table.out});
    shards.push_back(scale ? fp8_with_one_scale(raw, *scale) : raw.as_floats());
  }
  if (whole) return {shards.front()};
  const DType type = shards.front().type;
  return {.weight = {type, table.weight_shape()}, .parts = std::move(shards)};
}

std::vector<std::string> TensorFinder::remaining() const {
  std::vector<std::string> names;
  names.reserve(remaining_.size());
  for (const auto& entry : remaining_) names.push_back(entry.second);
  std::ranges::sort(names);
  return names;
}

void TensorFinder::check_shape(const std::string& name, const Shape& actual,
                               const Shape& expected) const {
  if (actual == expected) return;
  fail_input(
      "{}: tensor '{}' has shape {}, but config.json calls for {}; check that the config and "
      "the weights are of the same model",
      folder_.string(), name, format_shape(actual), format_shape(expected));
}

}  // namespace graft

#include "export/type_mix.h"

#include <algorithm>

#include "tensor/quantize.h"

namespace graft {
namespace {

// "general.file_type" and "general.quantization_version".
constexpr int kMostlyQ40 = 2;
constexpr int kMostlyQ4KMedium = 15;
constexpr int kBlockLayouts = 2;

bool gives_values(const ModuleSpec& module) {
  return module.role == Role::Value || module.role == Role::QueryKeyValue;
}

bool is_quantised(const ModuleSpec& module) {
  return module.is_matrix() && module.role != Role::PositionEmbedding &&
         module.role != Role::PerLayerProjection;
}

/// The first and the last eighth, and every third one between them.
bool gets_more_bits(Index place, Index count) {
  return place < count / 8 || place >= 7 * count / 8 || (place - count / 8) % 3 == 2;
}

/// llama.cpp knows the models of 70 billion parameters by their blocks, and spends more on their
/// few value heads.
bool counts_as_70b(const ModelSpec& spec) {
  const auto& attention = std::get<AttentionSpec>(spec.blocks.front().mixer);
  return spec.blocks.size() == 80 && attention.key_heads < attention.heads;
}

DType medium_type(const ModuleSpec& module, const Checkpoint& model) {
  if (module.role == Role::Down) {
    const bool more = gets_more_bits(module.block, std::ssize(model.spec().blocks));
    return more ? DType::Q6_K : DType::Q4_K;
  }
  if (!gives_values(module)) return DType::Q4_K;
  // Not every block has values of its own.
  const std::span<const ModuleSpec> all = model.modules();
  const Index place = std::count_if(all.data(), &module, gives_values);
  if (gets_more_bits(place, std::ranges::count_if(all, gives_values))) return DType::Q6_K;
  return counts_as_70b(model.spec()) ? DType::Q5_K : DType::Q4_K;
}

}  // namespace

void apply_type_mix(ExportType mix, const Checkpoint& model, std::span<ViewTensor> tensors,
                    GgufMetadata& metadata) {
  const bool has_head = std::ranges::any_of(tensors, [&](const ViewTensor& tensor) {
    return tensor.module && model.modules()[*tensor.module].role == Role::Head;
  });
  for (ViewTensor& tensor : tensors) {
    if (!tensor.module || tensor.values.rows() == 1) continue;
    const ModuleSpec& module = model.modules()[*tensor.module];
    if (!is_quantised(module)) continue;
    DType wanted = mix == ExportType::Q4_0 ? DType::Q4_0 : medium_type(module, model);
    if (has_head ? module.role == Role::Head : module.kind == ModuleKind::Embedding) {
      wanted = DType::Q6_K;
    }
    tensor.file_type = fitting_type(wanted, tensor.values.cols());
  }
  metadata["general.file_type"] =
      GgufValue::u32(mix == ExportType::Q4_0 ? kMostlyQ40 : kMostlyQ4KMedium);
  metadata["general.quantization_version"] = GgufValue::u32(kBlockLayouts);
}

}  // namespace graft

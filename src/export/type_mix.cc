#include "export/type_mix.h"

#include <algorithm>
#include <charconv>

#include "tensor/quantize.h"

namespace graft {
namespace {

// "general.file_type" and "general.quantization_version".
constexpr int kMostlyQ40 = 2;
constexpr int kMostlyQ4KMedium = 15;
constexpr int kBlockLayouts = 2;

// llama.cpp's quantiser goes by the tensors' names.
bool has_any(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return name.find(part) != std::string_view::npos; });
}

bool gives_values(std::string_view name) {
  return has_any(name,
                 {"attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"});
}

bool is_quantised(const ViewTensor& tensor) {
  return tensor.name.ends_with("weight") && tensor.values.rows() > 1 &&
         !has_any(tensor.name,
                  {"_norm.weight", "ffn_gate_inp.weight", "ssm_conv1d", "position_embd",
                   "per_layer_model_proj", "indexer.k_proj", "indexer.q_proj"});
}

/// kNoBlock for a tensor outside the blocks.
Index block_of(std::string_view name) {
  constexpr std::string_view kBlocks = "blk.";
  Index block = kNoBlock;
  if (name.starts_with(kBlocks)) {
    std::from_chars(name.data() + kBlocks.size(), name.data() + name.size(), block);
  }
  return block;
}

/// The first and the last eighth, and every third one between them.
bool gets_more_bits(Index place, Index count) {
  return place < count / 8 || place >= 7 * count / 8 || (place - count / 8) % 3 == 2;
}

/// llama.cpp knows the models of 70 billion parameters by their blocks, and spends more on their
/// few value heads.
bool counts_as_70b(const ModelSpec& spec) {
  const auto* attention = std::get_if<AttentionSpec>(&spec.blocks.front().mixer);
  return spec.blocks.size() == 80 && attention != nullptr &&
         attention->num_kv_heads < attention->heads;
}

class Mix {
 public:
  Mix(ExportType mix, const ModelWeights& model, std::span<const ViewTensor> tensors)
      : is_medium_(mix == ExportType::Q4_K_M), is_70b_(counts_as_70b(model.spec())) {
    for (const ViewTensor& tensor : tensors) {
      // A file may hold blocks that the model does not run.
      blocks_ = std::max(blocks_, block_of(tensor.name) + 1);
      if (gives_values(tensor.name)) value_blocks_.push_back(block_of(tensor.name));
      if (tensor.name == "output.weight") has_head_ = true;
    }
    std::ranges::sort(value_blocks_);
    has_eight_experts_ = std::ranges::any_of(
        model.modules(), [](const ModuleSpec& module) { return module.experts == 8; });
  }

  DType type_of(std::string_view name) const {
    if (has_head_ ? name == "output.weight" : name.ends_with("token_embd.weight")) {
      return DType::Q6_K;
    }
    if (has_eight_experts_ && (gives_values(name) || has_any(name, {"attn_k.weight"}))) {
      return DType::Q8_0;
    }
    if (!is_medium_) return DType::Q4_0;
    if (has_eight_experts_ && has_any(name, {"attn_output.weight"})) return DType::Q5_K;
    if (has_any(name, {"ffn_down"})) {
      return gets_more_bits(block_of(name), blocks_) ? DType::Q6_K : DType::Q4_K;
    }
    if (!gives_values(name)) return DType::Q4_K;
    // Not every block has values of its own.
    const Index place =
        std::ranges::lower_bound(value_blocks_, block_of(name)) - value_blocks_.begin();
    if (gets_more_bits(place, std::ssize(value_blocks_))) return DType::Q6_K;
    return is_70b_ ? DType::Q5_K : DType::Q4_K;
  }

 private:
  const bool is_medium_;
  const bool is_70b_;
  bool has_head_ = false;
  bool has_eight_experts_ = false;
  Index blocks_ = 0;
  std::vector<Index> value_blocks_;
};

}  // namespace

void apply_type_mix(ExportType mix, const ModelWeights& model, std::span<ViewTensor> tensors,
                    GgufMetadata& metadata) {
  const Mix types(mix, model, tensors);
  for (ViewTensor& tensor : tensors) {
    if (!is_quantised(tensor)) continue;
    tensor.file_type = fitting_type(types.type_of(tensor.name), tensor.values.cols());
  }
  metadata["general.file_type"] =
      GgufValue::u32(mix == ExportType::Q4_0 ? kMostlyQ40 : kMostlyQ4KMedium);
  metadata["general.quantization_version"] = GgufValue::u32(kBlockLayouts);
}

void name_main_type(DType type, std::span<const OutputTensor> tensors, GgufMetadata& metadata) {
  Index lead = 0;
  for (const OutputTensor& tensor : tensors) {
    lead += (tensor.file_type == type ? 1 : -1) * element_count(tensor.values.shape);
  }
  if (lead > 0) metadata["general.file_type"] = GgufValue::u32(gguf_file_type(type));
}

}  // namespace graft

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "families/architecture.h"

// transformers holds a block's experts in two tensors, and saves most families' in other ways.
namespace graft {

enum class ExpertLayout : std::uint8_t {
  Fused,
  /// "mlp.experts.7.gate_proj.weight", with "up_proj" and "down_proj".
  Separate,
  /// "block_sparse_moe.experts.7.w1.weight", with "w3" and "w2". The router moves with them.
  Numbered,
};

/// Whether this module of experts belongs to a layer whose gate and up columns take turns.
bool interleaves_gates(const ModelSpec& spec, const ModuleSpec& module);

/// Whether transformers' class for the experts has `is_transposed` set. PEFT lays out its factors
/// by that, and not every class whose weights are [experts, in, out] has it.
bool declares_transposed_experts(const Architecture& architecture);

/// Whether a tensor belongs to the layers that guess further tokens, which only speed up sampling.
bool predicts_further_tokens(std::string_view name, const Architecture& architecture);

/// Whether a file may hold this tensor although the model has no use for it: those of the layers
/// that guess further tokens, and the keys and values of a block that reuses another's.
bool is_spare_tensor(std::string_view name, const Architecture& architecture);

/// How `save_pretrained` writes a text model of this `model_type`.
ExpertLayout saved_expert_layout(std::string_view family);

/// What each expert's runs of a module's outputs are called, in a layout that is not fused.
std::span<const std::string_view> expert_part_names(const ModuleSpec& module, ExpertLayout layout);

/// The name of one such tensor, before `saved_name`.
std::string expert_tensor_name(const ModuleSpec& module, Index expert, std::string_view part);

/// A tensor's name in memory as `layout` saves it.
std::string saved_name(std::string name, ExpertLayout layout);

/// A module's name in the numbered layout as the separate one has it, and back.
std::string separate_name(std::string name);
std::string numbered_name(std::string name);

std::string ngram_shard_name(const ModuleSpec& table, Index shard);

/// How many rows transformers saves in each shard but the last.
Index ngram_shard_rows(const ModuleSpec& table, const Architecture& architecture);

/// What a tensor's names have in common in all containers and layouts.
std::string tensor_key(std::string_view name);

}  // namespace graft

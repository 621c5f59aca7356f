#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <string_view>
#include <utility>

#include "families/config.h"
#include "families/model_spec.h"
#include "families/module.h"

namespace graft {

inline constexpr Index kMaxBlocks = 4096;
inline constexpr Index kMaxHeadSize = 4096;
inline constexpr Index kMaxExperts = 4096;
inline constexpr Index kMaxChosenExperts = 256;

/// What transformers calls a family's modules. The head is always "lm_head", beside the body.
struct ModuleNames {
  using RoleNames = std::initializer_list<std::pair<Role, std::string_view>>;

  /// The module that holds all but the head, and its list of blocks.
  std::string_view body;
  std::string_view blocks;
  /// Linear layers in the blocks are stored [in, out].
  bool transposed = false;
  /// By role, within the block or the body.
  std::array<std::string_view, kRoleCount> roles;
  /// Fused experts are stored [experts, in, out].
  bool transposed_experts = false;
  /// The router is a `Linear`.
  bool linear_router = false;

  constexpr ModuleNames(std::string_view body_name, std::string_view blocks_name,
                        bool stored_transposed, RoleNames names)
      : body(body_name), blocks(blocks_name), transposed(stored_transposed) {
    rename(names);
  }

  /// These names, with more or others for some roles.
  constexpr ModuleNames with(RoleNames names) const {
    ModuleNames result = *this;
    result.rename(names);
    return result;
  }

 private:
  constexpr void rename(RoleNames names) {
    for (const auto& [role, name] : names) roles[static_cast<std::size_t>(role)] = name;
  }
};

struct GgufFamily;

struct Family {
  /// Applies transformers' defaults, and refuses any setting that the decoder cannot honour.
  ModelSpec (*read_spec)(const Config& config);
  const ModuleNames& names;
  const GgufFamily* gguf = nullptr;
};

/// Each `model_type` with its family.
std::span<const std::pair<std::string_view, const Family*>> all_families();

/// The activation function that `key` names.
Nonlinearity read_nonlinearity(const Config& config, std::string_view key,
                               std::string_view fallback);

/// For the families whose layers all have the config's own settings.
void refuse_per_layer_config(const Config& config);

/// The family of config.json's `model_type`, or `fallback` if it has none.
const Family& find_family(const Config& config, std::string_view fallback);

/// Whether the activations of the family's released models are known to fit F16.
bool runs_in_f16(std::string_view model_type);

}  // namespace graft

#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/name_pattern.h"
#include "families/config.h"
#include "graft/reporter.h"

namespace graft {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr std::string_view kAllLinear = "all-linear";

/// Whether `ending` is `name`, or its last parts: how PEFT matches a list of modules.
bool has_ending(std::string_view name, std::string_view ending);

/// The last part of a dotted name.
inline std::string_view last_part(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

inline std::string_view last_two_parts(std::string_view name) {
  return name.substr(name.substr(0, name.rfind('.')).rfind('.') + 1);
}

/// adapter_config.json, with PEFT's rules for which module gets what.
class PeftConfig {
 public:
  static constexpr std::size_t kMaxListed = 8192;

  /// One module's names: in this model, and in the one that the adapter was trained on. A rule
  /// holds if it holds for any of them.
  using Names = std::span<const std::string>;

  /// Throws InputError, naming the key, for a feature that is not implemented.
  PeftConfig(const Config& config, Reporter& reporter);

  /// Whether the module has a LoRA pair. `in_all_linear` says if "all-linear" would take it.
  bool targets(Names module, bool in_all_linear) const;
  /// Whether `target_parameters` gives a pair to the tensor of these names.
  bool targets_parameter(Names tensor) const;
  /// Whether the module, or one that holds it, is in `modules_to_save`.
  bool saves(Names module) const;
  /// The module's `trainable_token_indices`. A plain list is for the input embedding.
  std::span<const Index> trained_tokens(Names module, bool is_embedding) const;
  Index rank(Names module) const;
  double alpha(Names module) const;

  std::string base_model;
  /// Empty for releases before 0.18.
  std::string version;
  bool rslora = false;
  double dropout = 0;
  bool trains_biases = false;
  /// `ensure_weight_tying`: a tied head gets what the embedding gets.
  bool keeps_tie = false;

 private:
  // PEFT takes a list of names or one regular expression.
  struct Selection {
    std::vector<std::string> endings;
    std::optional<NamePattern> pattern;

    static Selection read(const Config& config, std::string_view key);
    bool has(std::string_view name) const;
  };

  // A value for all modules, and exceptions of which the first that matches wins.
  template <class Value>
  struct PerModule {
    Value usual{};
    std::vector<std::pair<NamePattern, Value>> exceptions;

    Value of(Names module) const;
  };

  bool in_chosen_layer(const std::string& name) const;

  bool all_linear_ = false;
  Selection targets_;
  Selection parameters_;
  Selection excluded_;
  std::vector<std::string> saved_;
  std::vector<Index> embedding_tokens_;
  std::vector<std::pair<std::string, std::vector<Index>>> tokens_by_module_;
  std::vector<Index> layers_;
  std::vector<NamePattern> layer_lists_;
  PerModule<Index> ranks_;
  PerModule<double> alphas_;
};

}  // namespace graft

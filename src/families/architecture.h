#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "families/config.h"
#include "families/model_spec.h"
#include "families/module.h"

namespace graft {

struct Family;
struct ModuleNames;

/// All that config.json says about a model.
struct Architecture {
  /// The text model's `model_type`.
  std::string family;
  /// The `model_type` of the vision model around it, or empty.
  std::string wrapper;
  ModelSpec spec;
  /// In the order of the forward pass.
  std::vector<ModuleSpec> modules;
  const Family* definition = nullptr;
  /// The text model's section of the config, or the whole where there is no wrapper.
  Config text_config;
};

/// Throws InputError, naming the key, for any setting that Graft cannot honour.
Architecture read_architecture(const Config& config);

/// The modules that a spec implies, in the order of the forward pass.
std::vector<ModuleSpec> list_modules(const ModelSpec& spec, const ModuleNames& names);

/// A module's or tensor's name without the containers that it was saved in, which vary with the
/// class and the release that saved it: "layers.0.mlp.up_proj", "lm_head".
std::string_view bare_name(std::string_view name);

/// Whether a tensor is a mask or table that old releases saved and every reader now computes.
bool is_derived_tensor(std::string_view name);

}  // namespace graft

#include "adapters/peft_folder.h"

#include <algorithm>
#include <array>

#include "base/paths.h"
#include "families/saved_layout.h"
#include "formats/safetensors.h"
#include "platform/error.h"

namespace graft {
namespace {

using Slot = std::optional<NamedTensor> PeftModule::*;

struct Ending {
  std::string_view text;
  Slot slot;
};

constexpr std::array kEndings = {
    Ending{".lora_A.weight", &PeftModule::a},
    Ending{".lora_B.weight", &PeftModule::b},
    Ending{".lora_embedding_A", &PeftModule::a},
    Ending{".lora_embedding_B", &PeftModule::b},
    Ending{".weight", &PeftModule::weight},
    Ending{".bias", &PeftModule::bias},
    Ending{".trainable_tokens_delta", &PeftModule::token_rows},
};

// In the order in which PEFT wraps them, so the first is the innermost `base_layer`.
constexpr std::array kExpertParameters = {".gate_up_proj", ".down_proj"};

// Takes one part out of a dotted name, if it is there.
bool remove_part(std::string& name, std::string_view part) {
  if (name.find(part) == std::string::npos) return false;
  const std::size_t place = (name + ".").find(fmt::format(".{}.", part));
  if (place != std::string::npos) name.erase(place, part.size() + 1);
  return place != std::string::npos;
}

struct Place {
  std::string module;
  Slot slot;
};

// The wrappers of one module's parameters are nested, and their names do not say which is which.
std::optional<std::string> wrapped(const std::string& module, std::size_t depth,
                                   const PeftConfig& config) {
  std::vector<std::string> parameters;
  for (const char* ending : kExpertParameters) {
    const std::string name = module + ending;
    if (last_part(module) == "experts" && config.targets_parameter({&name, 1})) {
      parameters.push_back(name);
    }
  }
  if (parameters.empty()) parameters.push_back(module);
  if (depth >= parameters.size()) return {};
  return parameters[parameters.size() - 1 - depth];
}

std::optional<Place> place_of(std::string name, const PeftConfig& config) {
  constexpr std::string_view kPeftPrefix = "base_model.model.";
  if (name.starts_with(kPeftPrefix)) name.erase(0, kPeftPrefix.size());
  // PEFT's wrappers, and the adapter's own name, which a raw state dict keeps.
  std::size_t depth = 0;
  while (depth <= kExpertParameters.size() && remove_part(name, "base_layer")) ++depth;
  for (const char* part : {"modules_to_save", "token_adapter", "default"}) remove_part(name, part);
  const bool original = remove_part(name, "original_module");
  const auto ending =
      std::ranges::find_if(kEndings, [&](const Ending& e) { return name.ends_with(e.text); });
  const Slot slot = ending == kEndings.end() ? &PeftModule::weight : ending->slot;
  if (ending != kEndings.end()) name.resize(name.size() - ending->text.size());
  if (name.find(".lora_") != std::string::npos) return {};
  if (slot == &PeftModule::weight) {
    return Place{name, original ? &PeftModule::original_weight : slot};
  }
  if (slot == &PeftModule::token_rows) return Place{name, slot};
  if (slot == &PeftModule::bias) return Place{name, original ? &PeftModule::original_bias : slot};
  const std::optional<std::string> module = wrapped(name, depth, config);
  if (!module) return {};
  return Place{*module, slot};
}

Safetensors open_weights(const Path& folder) {
  if (!is_file(folder / kAdapterWeightsFile) && is_file(folder / "adapter_model.bin")) {
    fail_input(
        "{} has its weights only as adapter_model.bin, a Python pickle, which Graft does not "
        "read; load it in PEFT and call save_pretrained to get safetensors",
        folder.string());
  }
  return Safetensors::open_file(folder / kAdapterWeightsFile, FileAccess::Copy);
}

void check_pair(const PeftModule& module, const std::string& source) {
  if (!module.a && !module.b) return;
  if (!module.a || !module.b) {
    fail_input("{}: tensor '{:.200}' lacks the other half of its LoRA pair; save the adapter again",
               source, module.example());
  }
  const Shape& a = module.a->tensor.shape;
  const Shape& b = module.b->tensor.shape;
  if (a.size() != 2 || b.size() != 2 || a[0] != b[1]) {
    fail_input(
        "{}: tensor '{:.200}' has shape {} and its partner {}, which make no LoRA pair; if it "
        "was trained sharded, gather the weights before saving",
        source, module.a->name, format_shape(a), format_shape(b));
  }
}

}  // namespace

std::vector<const NamedTensor*> PeftModule::tensors() const {
  std::vector<const NamedTensor*> present;
  for (const auto* slot : {&a, &b, &weight, &bias, &original_weight, &original_bias, &token_rows}) {
    if (*slot) present.push_back(&**slot);
  }
  return present;
}

const std::string& PeftModule::example() const {
  const std::vector<const NamedTensor*> present = tensors();
  return present.empty() ? name : present.front()->name;
}

std::string module_key(std::string_view name) {
  return separate_name(std::string(bare_name(name)));
}

std::string PeftFolder::trained_name(std::string_view key) const {
  if (const auto found = modules.find(key); found != modules.end()) return found->second.name;
  const std::string name = prefix + std::string(key);
  return has_old_names ? numbered_name(name) : name;
}

std::optional<PeftFolder::Settings> PeftFolder::settings(const PeftModule& module) const {
  const std::string target(last_part(module.name));
  for (const std::string& name : {module.name, module.name + ".weight"}) {
    const PeftConfig::Names names(&name, 1);
    if (!config.targets_parameter(names)) continue;
    return Settings{name == module.name ? std::string(last_two_parts(name)) : target,
                    config.rank(names), config.alpha(names)};
  }
  const PeftConfig::Names names(&module.name, 1);
  // PEFT lists an embedding's tied head by the embedding's name alone.
  if (!config.targets(names, true) && !config.keeps_tie) return {};
  return Settings{target, module.a->tensor.shape[0], config.alpha(names)};
}

void PeftFolder::refuse_unread() const {
  if (unread.empty()) return;
  fail_input("{}: tensor '{:.200}' would be left unused: it is not part of plain LoRA", source,
             unread.front());
}

bool is_adapter_folder(const Path& folder) { return is_file(folder / kAdapterConfigFile); }

PeftFolder PeftFolder::open(const Path& folder, Reporter& reporter) {
  if (!is_adapter_folder(folder)) {
    fail_input("{} is not an adapter: expected a folder with {} and {}, or a GGUF file",
               folder.string(), kAdapterConfigFile, kAdapterWeightsFile);
  }
  PeftConfig config(Config::read(folder / kAdapterConfigFile), reporter);
  const auto file = std::make_shared<const Safetensors>(open_weights(folder));
  const std::vector<std::string> names = file->names();
  return of(
      std::move(config), folder / kAdapterWeightsFile, names,
      [&](std::size_t index) { return file->get(names[index]); }, file);
}

PeftFolder PeftFolder::of(PeftConfig config, std::string source, std::span<const std::string> names,
                          FunctionRef<StoredTensor(std::size_t)> tensor,
                          std::shared_ptr<const void> storage) {
  PeftFolder result{std::move(config), std::move(source), std::move(storage)};
  for (std::size_t index = 0; index < names.size(); ++index) {
    const std::string& name = names[index];
    const std::optional<Place> place = place_of(name, result.config);
    if (!place) {
      result.unread.push_back(name);
      continue;
    }
    const std::string key = module_key(place->module);
    const std::string_view bare = bare_name(place->module);
    if (key != bare) result.has_old_names = true;
    if (key != "lm_head")
      result.prefix = place->module.substr(0, place->module.size() - bare.size());
    PeftModule& module = result.modules[key];
    module.name = place->module;
    std::optional<NamedTensor>& slot = module.*place->slot;
    StoredTensor values = tensor(index);
    // PEFT saves an embedding twice if it is both resized and in `modules_to_save`.
    if (slot && !same_values(slot->tensor, values)) {
      fail_input("{}: tensors '{:.200}' and '{:.200}' are the same weight; keep one of them",
                 result.source, slot->name, name);
    }
    slot = {name, std::move(values)};
  }
  for (const auto& entry : result.modules) check_pair(entry.second, result.source);
  return result;
}

}  // namespace graft

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "adapters/adapter.h"
#include "adapters/expert_layout.h"
#include "adapters/peft_folder.h"
#include "base/json.h"
#include "families/gguf/family.h"
#include "families/wrappers.h"
#include "formats/write_safetensors.h"
#include "weights/lazy_module.h"

namespace graft {
namespace {

using ModuleSet = std::set<ModuleId>;

// The model that PEFT will load, which for a GGUF file is the file's original.
struct PeftModel {
  explicit PeftModel(const ModelWeights& model)
      : files(model), modules(model.architecture().modules), in_full(!model.wrapper().empty()) {
    if (model.gguf() == nullptr || !may_come_from_wrapper(*model.gguf())) return;
    in_full = true;
    const Wrapper* wrapper = likely_wrapper(*model.gguf(), model.architecture());
    if (wrapper == nullptr) return;
    for (ModuleSpec& module : modules) {
      module.name = module.role == Role::Head
                        ? std::string(wrapper->head)
                        : fmt::format("{}.{}", wrapper->body, bare_name(module.name));
    }
  }

  const ModelWeights& files;
  std::vector<ModuleSpec> modules;
  /// Targets get their whole names. A vision tower has modules of the same short ones, and where
  /// the original is not as supposed, PEFT then fails and does not skip the tensors.
  bool in_full;
};

// What is listed in `modules_to_save`; the rest of AdapterData::saved is loaded into the base.
bool is_whole_module(const SavedModule& saved) { return saved.trained && saved.weight; }

// Whether PEFT would take the last part of its name to mean the experts' layer too.
bool is_named_like_experts(const ModuleSpec& module) {
  constexpr std::array kRoles = {Role::Gate,       Role::Up,       Role::GateUp,    Role::Down,
                                 Role::SharedGate, Role::SharedUp, Role::SharedDown};
  return is_parameter(module) || std::ranges::find(kRoles, module.role) != kRoles.end();
}

// Names that select exactly `chosen`: "q_proj" where every q_proj is meant, else each in full.
std::vector<std::string> name_exactly(const ModuleSet& chosen, const PeftModel& model,
                                      bool as_tensors = false) {
  std::set<std::string_view> ambiguous;
  for (ModuleId id = 0; id < model.modules.size(); ++id) {
    if (chosen.contains(id) && !model.in_full) continue;
    const std::string& full = model.modules[id].name;
    ambiguous.insert({last_part(full), last_two_parts(full)});
  }
  const bool beside_experts = has_experts(model.files.spec());
  std::vector<std::string> names;
  for (const ModuleId id : chosen) {
    const ModuleSpec& module = model.modules[id];
    const std::string_view brief = beside_experts && is_named_like_experts(module)
                                       ? last_two_parts(module.name)
                                       : last_part(module.name);
    std::string name(ambiguous.contains(brief) ? module.name : brief);
    if (as_tensors && !module.is_bare) name += ".weight";
    if (std::ranges::find(names, name) == names.end()) names.push_back(name);
  }
  return names;
}

// PEFT and vLLM declare alpha an integer.
Json as_number(double value) {
  const bool whole = value == std::floor(value) && std::abs(value) < 0x1p53;
  return whole ? Json(static_cast<Index>(value)) : Json(value);
}

// Writes the commonest value under `key`, and the exceptions under `pattern_key`.
void describe_values(const AdapterData& adapter, const PeftModel& model, const char* key,
                     const char* pattern_key, double (*value_of)(const LoraPair&), Json& config) {
  std::map<double, int> counts;
  double usual = 0;
  int max_count = 0;
  for (const LoraPair& pair : adapter.pairs) {
    if (const int count = ++counts[value_of(pair)]; count > max_count) {
      max_count = count;
      usual = value_of(pair);
    }
  }
  Json exceptions = Json::object();
  for (const LoraPair& pair : adapter.pairs) {
    if (value_of(pair) == usual) continue;
    const ModuleSpec& module = model.modules[pair.module];
    exceptions[is_parameter(module) ? module.weight_name() : module.name] =
        as_number(value_of(pair));
  }
  config[key] = as_number(usual);
  config[pattern_key] = std::move(exceptions);
}

const char* bias_mode(const AdapterData& adapter, const PeftModel& model,
                      const ModuleSet& adapted) {
  const char* mode = "none";
  for (const SavedModule& saved : adapter.saved) {
    if (!saved.trained || is_whole_module(saved)) continue;
    if (!adapted.contains(saved.module) || model.modules[saved.module].is_bare) return "all";
    mode = "lora_only";
  }
  return mode;
}

Json make_config(const AdapterData& adapter, const PeftModel& model, const ModuleSet& adapted,
                 const std::string& base_name) {
  Json config = Json::object();
  config["peft_type"] = "LORA";
  config["task_type"] = "CAUSAL_LM";
  config["base_model_name_or_path"] = base_name;
  ModuleSet modules;
  ModuleSet parameters;
  for (const ModuleId id : adapted) {
    (is_parameter(model.modules[id]) ? parameters : modules).insert(id);
  }
  config["target_modules"] = name_exactly(modules, model);
  if (!parameters.empty()) {
    config["target_parameters"] = name_exactly(parameters, model, true);
    config["peft_version"] = kWrittenPeftVersion;
  }
  describe_values(
      adapter, model, "r", "rank_pattern",
      [](const LoraPair& pair) { return static_cast<double>(pair.rank()); }, config);
  describe_values(
      adapter, model, "lora_alpha", "alpha_pattern",
      [](const LoraPair& pair) { return pair.alpha; }, config);
  config["use_rslora"] = adapter.rslora;
  // PEFT refuses dropout beside parameters. Only a converted adapter has both.
  config["lora_dropout"] = parameters.empty() ? adapter.dropout : 0.0;
  config["bias"] = bias_mode(adapter, model, adapted);

  ModuleSet whole;
  for (const SavedModule& saved : adapter.saved) {
    if (is_whole_module(saved)) whole.insert(saved.module);
  }
  config["modules_to_save"] = whole.empty() ? Json() : Json(name_exactly(whole, model));
  config["fan_in_fan_out"] = std::ranges::any_of(adapted, [&](ModuleId id) {
    return model.modules[id].kind == ModuleKind::Linear && model.modules[id].stored_transposed;
  });
  config["inference_mode"] = true;
  return config;
}

std::string_view holder_of(const ModuleSpec& module) {
  const std::string_view name = module.name;
  return module.is_bare ? name.substr(0, name.rfind('.')) : name;
}

// Gives tensors the names that they have once PEFT has wrapped the adapted modules.
class TensorList {
 public:
  TensorList(const AdapterData& adapter, const PeftModel& model) : model_(model) {
    // Of a module's nested wrappers the last is the outermost.
    for (auto pair = adapter.pairs.rbegin(); pair != adapter.pairs.rend(); ++pair) add(*pair);
    ModuleSet whole;
    ModuleSet replaced;
    for (const SavedModule& saved : adapter.saved) {
      const ModuleSpec& module = model.modules[saved.module];
      if (saved.weight) add(module, module.weight_name(), LazyTensor::of(*saved.weight));
      if (saved.bias) add(module, module.bias_name(), LazyTensor::of(*saved.bias));
      (is_whole_module(saved) ? whole : replaced).insert(saved.module);
    }
    // PEFT insists on a saved module's buffers.
    for (ModuleId id = 0; id < model.modules.size(); ++id) {
      const ModuleSpec& module = model.modules[id];
      if (!module.is_buffer || replaced.contains(id)) continue;
      const auto holds = [&](ModuleId other) {
        return model.modules[other].name == holder_of(module);
      };
      if (std::ranges::any_of(whole, holds)) {
        add(module, module.name, lazy_module(model.files.tensors(id)).weight);
      }
    }
  }

  std::vector<OutputTensor> tensors;

 private:
  void add(const LoraPair& pair) {
    const ModuleSpec& module = model_.modules[pair.module];
    std::pair factors(LazyTensor::of(pair.a), LazyTensor::of(pair.b));
    if (module.kind == ModuleKind::Experts) {
      const auto layout =
          layout_of_version(kWrittenPeftVersion, module, model_.files.architecture());
      factors = in_peft_layout(pair.a, pair.b, layout.value());
    }
    const bool embedding = module.kind == ModuleKind::Embedding;
    const std::string holder(holder_of(module));
    add(module, holder + (embedding ? ".lora_embedding_A" : ".lora_A.weight"), factors.first);
    add(module, holder + (embedding ? ".lora_embedding_B" : ".lora_B.weight"), factors.second);
    wrappers_[holder_of(module)] += ".base_layer";
  }

  void add(const ModuleSpec& module, std::string name, const LazyTensor& values) {
    name.insert(holder_of(module).size(), wrappers_[holder_of(module)]);
    tensors.push_back({"base_model.model." + name, values});
  }

  const PeftModel& model_;
  std::map<std::string_view, std::string> wrappers_;
};

}  // namespace

PeftContents peft_contents(const AdapterData& adapter, const ModelWeights& model,
                           const std::string& base_name) {
  const PeftModel named(model);
  ModuleSet adapted;
  for (const LoraPair& pair : adapter.pairs) adapted.insert(pair.module);
  return {dump_json(make_config(adapter, named, adapted, base_name), 2) + "\n",
          TensorList(adapter, named).tensors};
}

void write_adapter(const AdapterData& adapter, const ModelWeights& model,
                   const std::string& base_name, const Path& folder) {
  const PeftContents contents = peft_contents(adapter, model, base_name);
  make_folder(folder);
  write_safetensors(folder / kAdapterWeightsFile, contents.tensors);
  write_file_atomically(folder / kAdapterConfigFile, contents.config);
}

}  // namespace graft

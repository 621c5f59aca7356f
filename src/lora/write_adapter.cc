#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "base/json.h"
#include "lora/adapter.h"
#include "lora/peft_config.h"

namespace graft {
namespace {

using ModuleSet = std::set<ModuleId>;

// What is listed in `modules_to_save`; the rest of AdapterData::saved is loaded into the base.
bool is_whole_module(const SavedModule& saved) { return saved.trained && saved.weight; }

// Names that select exactly `chosen`: "q_proj" where every q_proj is meant, else each in full. A
// vision tower has modules of the same short names.
std::vector<std::string> name_exactly(const ModuleSet& chosen, const Checkpoint& model) {
  std::set<std::string_view> ambiguous;
  for (ModuleId id = 0; id < model.modules().size(); ++id) {
    if (!chosen.contains(id) || !model.wrapper().empty()) {
      ambiguous.insert(last_part(model.modules()[id].name));
    }
  }
  std::vector<std::string> names;
  for (const ModuleId id : chosen) {
    const std::string& full = model.modules()[id].name;
    const std::string name(ambiguous.contains(last_part(full)) ? full : last_part(full));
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
void describe_values(const AdapterData& adapter, const Checkpoint& model, const char* key,
                     const char* pattern_key, double (*value_of)(const LoraPair&), Json& config) {
  std::map<double, int> counts;
  double usual = 0;
  int most = 0;
  for (const LoraPair& pair : adapter.pairs) {
    if (const int count = ++counts[value_of(pair)]; count > most) {
      most = count;
      usual = value_of(pair);
    }
  }
  Json exceptions = Json::object();
  for (const LoraPair& pair : adapter.pairs) {
    if (value_of(pair) != usual) {
      exceptions[model.modules()[pair.module].name] = as_number(value_of(pair));
    }
  }
  config[key] = as_number(usual);
  config[pattern_key] = std::move(exceptions);
}

const char* bias_mode(const AdapterData& adapter, const ModuleSet& adapted) {
  const char* mode = "none";
  for (const SavedModule& saved : adapter.saved) {
    if (!saved.trained || is_whole_module(saved)) continue;
    if (!adapted.contains(saved.module)) return "all";
    mode = "lora_only";
  }
  return mode;
}

Json make_config(const AdapterData& adapter, const Checkpoint& model, const ModuleSet& adapted,
                 const std::string& base_name) {
  Json config = Json::object();
  config["peft_type"] = "LORA";
  config["task_type"] = "CAUSAL_LM";
  config["base_model_name_or_path"] = base_name;
  config["target_modules"] = name_exactly(adapted, model);
  describe_values(
      adapter, model, "r", "rank_pattern",
      [](const LoraPair& pair) { return static_cast<double>(pair.rank()); }, config);
  describe_values(
      adapter, model, "lora_alpha", "alpha_pattern",
      [](const LoraPair& pair) { return pair.alpha; }, config);
  config["use_rslora"] = adapter.rslora;
  config["lora_dropout"] = adapter.dropout;
  config["bias"] = bias_mode(adapter, adapted);

  ModuleSet whole;
  for (const SavedModule& saved : adapter.saved) {
    if (is_whole_module(saved)) whole.insert(saved.module);
  }
  config["modules_to_save"] = whole.empty() ? Json() : Json(name_exactly(whole, model));
  config["fan_in_fan_out"] = std::ranges::any_of(adapted, [&](ModuleId id) {
    return model.modules()[id].kind == ModuleKind::Linear && model.modules()[id].stored_transposed;
  });
  config["inference_mode"] = true;
  return config;
}

}  // namespace

void write_adapter(const AdapterData& adapter, const Checkpoint& model,
                   const std::string& base_name, const Path& folder) {
  std::vector<TensorToWrite> tensors;
  const auto add = [&](ModuleId id, const std::string& ending, const StoredTensor& tensor) {
    tensors.push_back({"base_model.model." + model.modules()[id].name + ending, tensor});
  };
  ModuleSet adapted;
  for (const LoraPair& pair : adapter.pairs) {
    const bool embedding = model.modules()[pair.module].kind == ModuleKind::Embedding;
    add(pair.module, embedding ? ".lora_embedding_A" : ".lora_A.weight", pair.a);
    add(pair.module, embedding ? ".lora_embedding_B" : ".lora_B.weight", pair.b);
    adapted.insert(pair.module);
  }
  for (const SavedModule& saved : adapter.saved) {
    const std::string layer = adapted.contains(saved.module) ? ".base_layer" : "";
    if (saved.weight) add(saved.module, layer + ".weight", *saved.weight);
    if (saved.bias) add(saved.module, layer + ".bias", *saved.bias);
  }
  make_folder(folder);
  write_safetensors(folder / kAdapterWeightsFile, tensors);
  write_file_atomically(folder / kAdapterConfigFile,
                        dump_json(make_config(adapter, model, adapted, base_name), 2) + "\n");
}

}  // namespace graft

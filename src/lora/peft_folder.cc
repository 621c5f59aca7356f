#include "lora/peft_folder.h"

#include <array>

#include "base/error.h"
#include "lora/adapter.h"

namespace graft {
namespace {

using Slot = std::optional<NamedTensor> PeftModule::*;

struct Ending {
  std::string_view text;
  Slot slot;
};

constexpr std::array kEndings = {
    Ending{".lora_A.weight", &PeftModule::a},    Ending{".lora_B.weight", &PeftModule::b},
    Ending{".lora_embedding_A", &PeftModule::a}, Ending{".lora_embedding_B", &PeftModule::b},
    Ending{".weight", &PeftModule::weight},      Ending{".bias", &PeftModule::bias},
};

// Takes one part out of a dotted name, if it is there.
bool remove_part(std::string& name, std::string_view part) {
  const std::size_t place = (name + ".").find(fmt::format(".{}.", part));
  if (place != std::string::npos) name.erase(place, part.size() + 1);
  return place != std::string::npos;
}

struct Place {
  std::string module;
  Slot slot;
};

std::optional<Place> place_of(std::string name) {
  constexpr std::string_view kPeftPrefix = "base_model.model.";
  if (name.starts_with(kPeftPrefix)) name.erase(0, kPeftPrefix.size());
  // PEFT's wrappers, and the adapter's own name, which a raw state dict keeps.
  for (const char* part : {"base_layer", "modules_to_save", "default"}) remove_part(name, part);
  const bool original = remove_part(name, "original_module");
  for (auto [text, slot] : kEndings) {
    if (!name.ends_with(text)) continue;
    name.resize(name.size() - text.size());
    if (name.find(".lora_") != std::string::npos) break;
    if (original && slot == &PeftModule::weight) slot = &PeftModule::original_weight;
    if (original && slot == &PeftModule::bias) slot = &PeftModule::original_bias;
    return Place{name, slot};
  }
  return {};
}

bool is_file(const Path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored);
}

Safetensors open_weights(const Path& folder) {
  if (!is_file(folder / kAdapterWeightsFile) && is_file(folder / "adapter_model.bin")) {
    fail_input(
        "{} has its weights only as adapter_model.bin, a Python pickle, which Graft does not "
        "read; load it in PEFT and call save_pretrained to get safetensors",
        folder.string());
  }
  return Safetensors::open_file(folder / kAdapterWeightsFile);
}

void check_pair(const PeftModule& module, const Path& file) {
  if (!module.a && !module.b) return;
  if (!module.a || !module.b) {
    fail_input("{}: tensor '{:.200}' lacks the other half of its LoRA pair; save the adapter again",
               file.string(), module.example());
  }
  const Shape& a = module.a->tensor.shape;
  const Shape& b = module.b->tensor.shape;
  if (a.size() != 2 || b.size() != 2 || a[0] != b[1]) {
    fail_input(
        "{}: tensor '{:.200}' has shape {} and its partner {}, which make no LoRA pair; if it "
        "was trained sharded, gather the weights before saving",
        file.string(), module.a->name, format_shape(a), format_shape(b));
  }
}

}  // namespace

const std::string& PeftModule::example() const {
  for (const auto* slot : {&a, &b, &weight, &bias, &original_weight, &original_bias}) {
    if (*slot) return (*slot)->name;
  }
  return name;
}

bool is_adapter_folder(const Path& folder) { return is_file(folder / kAdapterConfigFile); }

PeftFolder PeftFolder::open(const Path& folder, Reporter& reporter) {
  if (!is_adapter_folder(folder)) {
    fail_input("{} is not an adapter: expected a folder with {} and {}, or a GGUF file",
               folder.string(), kAdapterConfigFile, kAdapterWeightsFile);
  }
  const Path weights = folder / kAdapterWeightsFile;
  PeftFolder result{PeftConfig(Config::read(folder / kAdapterConfigFile), reporter),
                    open_weights(folder)};
  for (const std::string& name : result.file.names()) {
    const std::optional<Place> place = place_of(name);
    if (!place) {
      result.unread.push_back(name);
      continue;
    }
    PeftModule& module = result.modules[std::string(bare_name(place->module))];
    module.name = place->module;
    std::optional<NamedTensor>& slot = module.*place->slot;
    const StoredTensor tensor = result.file.get(name);
    // PEFT saves an embedding twice if it is both resized and in `modules_to_save`.
    if (slot && !same_values(slot->tensor, tensor)) {
      fail_input("{}: tensors '{:.200}' and '{:.200}' are the same weight; keep one of them",
                 weights.string(), slot->name, name);
    }
    slot = {name, tensor};
  }
  for (const auto& entry : result.modules) check_pair(entry.second, weights);
  return result;
}

}  // namespace graft
